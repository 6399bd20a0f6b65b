"""How a publisher wants its model sampled: generation_config.json as GGUF's keys."""

from pathlib import Path
from typing import Any

from minillm.convert.checkpoint import read_json
from minillm.files.metadata import Metadata

# GGUF's name and transformers' default for each. minillm's own defaults would cut tokens that these leave.
_SAMPLERS = {"temperature": ("temp", 1.0), "top_k": ("top_k", 50), "top_p": ("top_p", 1.0), "min_p": ("min_p", 0.0)}
_LACKING = {"num_beams": 1, "no_repeat_ngram_size": 0, "typical_p": 1}  # with the value that turns each off


def sampling_keys(folder: Path, context: int) -> dict[str, Any]:
    """A file that says nothing of sampling, as one that transformers made by itself, leaves minillm's defaults."""
    stated = Metadata(read_json(folder / "generation_config.json"))
    keys: dict[str, Any] = {}
    if any(stated.get(name) is not None for name in ("do_sample", *_SAMPLERS)):
        keys = {key: float(stated.number(name, default)) for name, (key, default) in _SAMPLERS.items()}
        keys["top_k"] = max(0, int(keys["top_k"]))
    # Publishers who state a temperature often omit do_sample, which other servers do not read.
    if not stated.flag("do_sample", True):
        keys["temp"] = 0.0
    if (penalty := stated.number("repetition_penalty", 1.0)) != 1:
        keys |= {"penalty_repeat": penalty, "penalty_last_n": context}  # transformers looks back on every token
    keys |= {name: value for name, off in _LACKING.items() if (value := stated.number(name, off)) != off}
    keys = {f"general.sampling.{key}": value for key, value in keys.items()}
    if suppressed := stated.get("suppress_tokens"):
        keys["tokenizer.ggml.suppress_tokens"] = [int(token) for token in suppressed]
    return keys
