"""One file a family. Each turns an architecture's metadata into a ModelSpec."""

from collections.abc import Callable

from minillm.arch.families import (
    gemma2,
    gemma3,
    gemma4,
    granite,
    lfm2,
    llama,
    mistral3,
    phi3,
    qwen2,
    qwen3,
    qwen35,
    smollm3,
)
from minillm.arch.keys import Keys
from minillm.arch.spec import ModelSpec

FAMILIES: dict[str, Callable[[Keys], ModelSpec]] = {
    "gemma2": gemma2.read,
    "gemma3": gemma3.read,
    "gemma4": gemma4.read,
    "granite": granite.read,
    "lfm2": lfm2.read,
    "llama": llama.read,
    "mistral3": mistral3.read,
    "phi3": phi3.read,
    "qwen2": qwen2.read,
    "qwen3": qwen3.read,
    "qwen35": qwen35.read,
    "smollm3": smollm3.read,
}
