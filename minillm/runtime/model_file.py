"""All that a GGUF file says about a model, read without binding its weights. `run` and `inspect` both judge by it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from minillm.arch import build_program, read_spec
from minillm.arch.adapters import Adapter
from minillm.errors import ModelError
from minillm.files.gguf import GgufFile
from minillm.program import CacheType
from minillm.runtime.settings import suppressed_tokens
from minillm.text.tokenizer import Tokenizer

# The KV cache grows with use, so this costs nothing up front. It bounds what a model that never stops can take.
DEFAULT_CONTEXT = 16_384


class ModelFile:
    """Each part is read even if another fails, so that `problems` has every reason why the model cannot run."""

    def __init__(
        self,
        gguf: GgufFile,
        context: int | None,
        chat_template: str | None,
        cache_type: CacheType,
        adapters: Sequence[Adapter] = (),
    ) -> None:
        self.gguf, self.problems = gguf, list[ModelError]()
        with self._noting_problems():
            self.spec = spec = read_spec(gguf)
            self.context = min(spec.context, DEFAULT_CONTEXT) if context is None else context or spec.context
            self.program = program = build_program(spec, gguf, self.context, cache_type, adapters)
        with self._noting_problems():
            self.tokenizer = tokenizer = Tokenizer(gguf.metadata)
            self.chat_template = chat_template or gguf.metadata.text("tokenizer.chat_template", "") or None
            self.suppressed = suppressed_tokens(gguf.metadata, len(tokenizer))
            if not self.problems and len(tokenizer) > (rows := min(program.vocabulary, program.output.width)):
                raise ModelError(f"the model has {len(tokenizer)} tokens but weights for {rows}; the file is damaged")

    @contextmanager
    def _noting_problems(self) -> Iterator[None]:
        try:
            yield
        except ModelError as error:
            self.problems.append(error)
