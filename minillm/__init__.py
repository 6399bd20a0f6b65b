"""A fast, self-checking inference runtime for GGUF language models.

model = minillm.load("HuggingFaceTB/SmolLM2-135M-Instruct")
print(model.chat("Hi"))
"""

from importlib import import_module
from typing import TYPE_CHECKING

from minillm.errors import AnswerError, BackendError, ContextError, InputError, MinillmError, ModelError

__all__ = ["Generation", "Logprob", "Model", "Options", "Session", "Tokenizer", "load"]
__all__ += ["AnswerError", "BackendError", "ContextError", "InputError", "MinillmError", "ModelError"]

if TYPE_CHECKING:
    from minillm.api.generation import Generation
    from minillm.model import Model, Session, load
    from minillm.runtime.sampling import Logprob
    from minillm.runtime.settings import Options
    from minillm.text.tokenizer import Tokenizer
else:

    def __getattr__(name: str) -> object:
        """Imports on first use, so that `minillm --help` does not wait for NumPy."""
        if name not in __all__:
            raise AttributeError(f"module 'minillm' has no attribute {name!r}")
        from minillm.startup import rare_collections

        with rare_collections():
            return getattr(import_module("minillm.model"), name)

    def __dir__() -> list[str]:
        return __all__
