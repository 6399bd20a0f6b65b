"""All that a GGUF file says about a model, read without binding its weights. `run` and `inspect` both judge by it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Literal

from minillm.arch import ModelSpec, build_program, read_spec
from minillm.arch.adapters import Adapter
from minillm.backends.base import REWIND
from minillm.errors import ModelError
from minillm.files.gguf import GgufFile
from minillm.program import CacheType
from minillm.quant.packed import packed_type
from minillm.runtime.settings import suppressed_tokens
from minillm.text.tokenizer import Tokenizer

# The KV cache grows with use, so this costs nothing up front. It bounds what a model that never stops can take.
DEFAULT_CONTEXT = 16_384
Purpose = Literal["generation", "embedding", "reranking"]


class ModelFile:
    """Each part is read even if another fails, so that `problems` has every reason why the model cannot run."""

    def __init__(
        self,
        gguf: GgufFile,
        context: int | None,
        chat_template: str | None,
        cache_type: CacheType,
        adapters: Sequence[Adapter] = (),
        *,
        measuring: bool = False,
    ) -> None:
        """Answers decay past the trained context, so only one who is `measuring` may have a longer one."""
        self.gguf, self.adapters, self.problems = gguf, adapters, list[ModelError]()
        with self._noting_problems():
            self.spec = spec = read_spec(gguf)
            usual = min(spec.context, (spec.pooling and spec.pooling.longest) or DEFAULT_CONTEXT)
            self.context = usual if context is None else context or spec.context
            if not measuring:
                self.context = min(self.context, spec.context)
            self.build = partial(build_program, file=gguf, cache_type=cache_type, adapters=adapters)
            self.program = program = self.build(spec)
            self._check_head(spec)
        with self._noting_problems():
            self.tokenizer = tokenizer = Tokenizer(gguf.metadata)
            self.chat_template = chat_template or gguf.metadata.text("tokenizer.chat_template", "") or None
            self.tool_template = None if chat_template else gguf.metadata.text("tokenizer.chat_template.tool_use", "")
            self.suppressed = suppressed_tokens(gguf.metadata, len(tokenizer))
            if not self.problems and len(tokenizer) > (rows := program.vocabulary):
                raise ModelError(f"the model has {len(tokenizer)} tokens but weights for {rows}; the file is damaged")

    @property
    def purpose(self) -> Purpose:
        pooling = self.spec.pooling
        return "generation" if not pooling else "reranking" if pooling.labels else "embedding"

    def memory(self) -> dict[str, int]:
        """Bytes for the weights and for one sequence that fills the context."""
        program, file, context = self.program, self.gguf, self.context
        tensors = [*file.tensors.values(), *(tensor for each in self.adapters for tensor in each.whole.values())]
        weights = sum(packed_type(tensor.type.name).row_bytes(tensor.size) for tensor in tensors)
        # A sliding layer also holds a step's new positions, and what a rewind needs.
        held = {op: min(context, window + 3 * REWIND if window else context) for op, window in program.windows.items()}
        layers = [op.position_bytes * positions for op, positions in held.items()]
        cache = round(max(layers, default=0) if program.pooled else sum(layers))  # layers that keep nothing share one
        parts = {"weights": weights, "kv_cache": cache, "recurrent_state": 4 * program.memory_floats}
        return {"context": context, **parts, "total": sum(parts.values())}

    def _check_head(self, spec: ModelSpec) -> None:
        labels = spec.pooling.labels if spec.pooling else ()
        if len(labels) > 1 and labels != ("yes", "no"):
            raise ModelError(f"the model is a classifier with {len(labels)} labels; minillm runs only heads that rank")
        if labels and spec.architecture.endswith("bert") and "cls.weight" not in self.gguf.tensors:
            raise ModelError(
                "the reranker has no pooler (cls.weight), which llama.cpp's converter drops, so its scores would be "
                "wrong; run the original repository by its Hugging Face name, which minillm converts whole"
            )

    @contextmanager
    def _noting_problems(self) -> Iterator[None]:
        try:
            yield
        except ModelError as error:
            self.problems.append(error)
