"""A fast, self-checking inference runtime for GGUF language models.

model = minillm.load("HuggingFaceTB/SmolLM2-135M-Instruct")
print("".join(model.chat([{"role": "user", "content": "Hi"}])))
"""

from importlib import import_module
from typing import TYPE_CHECKING

from minillm.errors import BackendError, ContextError, InputError, MinillmError, ModelError

__all__ = [
    "BackendError",
    "ContextError",
    "Generation",
    "InputError",
    "Logprob",
    "MinillmError",
    "Model",
    "ModelError",
    "Options",
    "Session",
    "Tokenizer",
    "load",
]

# Imported on first use, so that `minillm --help` does not wait for NumPy.
_HOMES = {
    "Generation": "generation",
    "Logprob": "sampling",
    "Model": "model",
    "Options": "settings",
    "Session": "session",
    "Tokenizer": "text.tokenizer",
    "load": "model",
}

if TYPE_CHECKING:
    from minillm.generation import Generation
    from minillm.model import Model, load
    from minillm.sampling import Logprob
    from minillm.session import Session
    from minillm.settings import Options
    from minillm.text.tokenizer import Tokenizer
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'minillm' has no attribute {name!r}")
        return getattr(import_module(f"minillm.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
