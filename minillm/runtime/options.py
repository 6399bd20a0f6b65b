"""How a model is loaded."""

import os
from collections.abc import Sequence
from typing import NamedTuple, get_args

from minillm.errors import InputError
from minillm.program import CacheType

Source = str | os.PathLike[str]
_LEAST = {"threads": 1, "context": 0, "device": 0, "gpu_layers": -1}


class LoadOptions(NamedTuple):
    """As `minillm.load` describes them. A pickled model holds them in this order, so a new one goes last."""

    backend: str = "auto"
    threads: int | None = None
    context: int | None = None
    device: int | None = None
    chat_template: str | None = None
    cache_type: CacheType = "f16"
    lora: Sequence[tuple[Source, float]] = ()
    gpu_layers: int | None = None
    draft: Source | None = None
    prompt_cache: bool = False
    mmproj: Source | None = None

    def check(self) -> None:
        for name, least in _LEAST.items():
            if (value := getattr(self, name)) is not None and not (isinstance(value, int) and least <= value < 2**31):
                raise InputError(f"{name} must be a whole number from {least} to {2**31 - 1}, not {value!r}")
        if self.chat_template is not None and not self.chat_template.strip():
            raise InputError("the chat template is empty")
        if self.cache_type not in get_args(CacheType):
            raise InputError(f"cache_type must be {' or '.join(get_args(CacheType))}, not {self.cache_type!r}")
