"""Cost models on disk: the ones that ship, and the ones that `minillm tune` saves."""

import json
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from minillm.picker.cost import TERMS, CostModel
from minillm.storage import atomic, data_folder

VERSION = 1
SHIPPED = Path(__file__).with_name("profiles")
Costs = dict[str, list[float]]


def user_profile(hardware: str) -> Path:
    return data_folder() / "profiles" / (re.sub(r"[^\w.-]+", "-", hardware) + ".json")


def shipped_cost_model(family: str) -> CostModel:
    return CostModel(_read(SHIPPED / f"{family}.json"))


def load_cost_model(family: str, hardware: str) -> CostModel:
    """The user's profile for this hardware, over the one that ships for its family."""
    return CostModel(_read(user_profile(hardware)), shipped_cost_model(family))


def save_profile(path: Path, costs: Mapping[str, Sequence[float]], provenance: Mapping[str, Any]) -> None:
    """Replace the types that `costs` has, and keep the file's others."""
    types = {key.partition("/")[0] for key in costs}
    kept = {key: value for key, value in _read(path).items() if key.partition("/")[0] not in types}
    rounded = {key: [float(f"{cost:.4g}") for cost in value] for key, value in costs.items()}
    head = json.dumps({"version": VERSION, **provenance, "terms": TERMS})
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in sorted((kept | rounded).items()))
    with atomic(path) as temporary:
        temporary.write_text(f'{head[:-1]}, "costs": {{\n{lines}\n}}}}\n', encoding="utf-8")


def _read(path: Path) -> Costs:
    try:
        profile = json.loads(path.read_bytes())
        if profile["version"] != VERSION:
            raise ValueError("it has another version")
        costs = {key: [float(cost) for cost in value] for key, value in profile["costs"].items()}
        for value in costs.values():
            if len(value) != len(TERMS) or not all(0 <= cost < math.inf for cost in value):
                raise ValueError("its costs are not valid")
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        warnings.warn(f"ignoring the tuning profile {path} ({error}); `minillm tune` makes a new one", stacklevel=1)
        return {}
    return costs
