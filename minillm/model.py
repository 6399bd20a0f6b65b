"""The Python interface: thin classes over `runtime/`, which decide what is public."""

import json
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from collections.abc import Sequence as Items
from numbers import Real
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np
from typing_extensions import Unpack

from minillm.errors import InputError
from minillm.hub.sources import full_name
from minillm.program import CacheType
from minillm.quant.weights import Floats
from minillm.runtime.options import LoadOptions, Source
from minillm.runtime.request import FinishReason, Request
from minillm.runtime.runtime import Runtime
from minillm.runtime.sampling import Logprob
from minillm.runtime.sequence import Sequence
from minillm.runtime.settings import Options
from minillm.text.tokenizer import Tokenizer, require_unicode

if TYPE_CHECKING:
    from minillm.text.chat.replies import Reply

Prompt = str | Items[int]
Messages = Items[Mapping[str, Any]]
Tools = Items[Mapping[str, Any]] | None
Lora = Source | Items[Source | tuple[Source, float]] | None


def _inner(name: str) -> Any:
    """An attribute of the wrapped object."""
    return property(attrgetter(f"_inner.{name}"))


def load(
    source: Source,
    *,
    backend: str = "auto",
    threads: int | None = None,
    context: int | None = None,
    device: int | None = None,
    chat_template: str | None = None,
    cache_type: CacheType = "f16",
    lora: Lora = None,
    gpu_layers: int | None = None,
    draft: Source | None = None,
    prompt_cache: bool = False,
) -> "Model":
    """Load a GGUF file, a model folder, or a Hugging Face name (`user/repo[:QUANT]`).

    `context` is the most tokens in a sequence: by default the model's own up to 16,384, and with 0 all of it.
    `chat_template` is Jinja source that replaces the file's. `cache_type` "q8_0" halves the KV cache.
    `lora` lists adapters, each a GGUF file, a PEFT folder or a Hugging Face name, alone or paired with a scale.
    `gpu_layers` is how many layers run on the GPU: by default as many as fit, and with -1 all.
    `draft` is a smaller model with the same vocabulary, whose guesses speed up generation and never change its text.
    `prompt_cache` keeps long prompts on disk, so that a later process need not compute them again.
    """
    scaled = _scaled_adapters(lora)
    return Model(
        source, backend, threads, context, device, chat_template, cache_type, scaled, gpu_layers, draft, prompt_cache
    )


def _scaled_adapters(lora: Any) -> list[tuple[Source, float]]:
    match lora:
        case None:
            return []
        case [_, Real()]:
            return [_scaled_adapter(lora)]
        case [*each]:
            return [*map(_scaled_adapter, each)]
    return [_scaled_adapter(lora)]


def _scaled_adapter(item: Any) -> tuple[Source, float]:
    match item:
        case str() | os.PathLike():
            return item, 1.0
        case (str() | os.PathLike() as source, Real() as scale):
            return source, float(scale)
    raise InputError(f'lora must be a list such as ["a.gguf", ("b.gguf", 0.5)]; it cannot hold {item!r}')


class Session:
    """A sequence that grows with each `eval`. Made by `Model.session()`."""

    def __init__(self, sequence: Sequence) -> None:
        self._inner = sequence

    @property
    def tokens(self) -> tuple[int, ...]:
        return tuple(self._inner.tokens)

    def eval(self, ids: Iterable[int], all_logits: bool = False) -> Floats:
        """Append tokens. Returns float32 logits: (vocabulary,) after the last, or (len(ids), vocabulary) for all.

        A call that fails or is interrupted appends nothing.
        """
        return self._inner.eval(ids, all_logits)

    def rewind(self, length: int = 0) -> None:
        """Keep only the first `length` tokens."""
        self._inner.rewind(length)


class Generation(Iterator[str]):
    """Yields pieces of text, computing them as they are asked for. Made by `Model.generate` and `Model.chat`."""

    text: str = _inner("text")  # so far
    tokens: list[int] = _inner("tokens")  # with the one that ended the turn, if there was one
    finish_reason: FinishReason | None = _inner("finish_reason")
    logprobs: list[Logprob] = _inner("logprobs")  # one for each token, if asked for
    prompt_tokens: int = _inner("prompt_tokens")
    cached_tokens: int = _inner("cached_tokens")  # of the prompt, reused from earlier work
    prompt_seconds: float = _inner("prompt_seconds")  # until the first token
    generation_seconds: float = _inner("generation_seconds")  # from then on

    def __init__(self, request: Request, runtime: Runtime, reply: "Callable[[], Reply] | None" = None) -> None:
        self._inner, self._runtime, self._reply = request, runtime, reply

    def message(self) -> dict[str, Any]:
        """Finish the answer, and return it as an assistant's message that can be added to the conversation.

        It has `content` and, if there are any, `reasoning_content` and `tool_calls`, whose arguments are dictionaries.
        """
        deque(self, maxlen=0)
        reasoning, content, calls = self._reply().push(self.text, final=True) if self._reply else ("", self.text, [])
        functions = [{"name": name, "arguments": json.loads(arguments)} for name, arguments in calls]
        called = [{"id": f"call{at:05}", "type": "function", "function": each} for at, each in enumerate(functions)]
        parts = {"reasoning_content": reasoning, "tool_calls": called}
        return {"role": "assistant", "content": content} | {key: part for key, part in parts.items() if part}

    def __next__(self) -> str:
        return next(self._runtime.stream(self._inner))

    def close(self) -> None:
        """Stop generating. Any thread may call this."""
        self._inner.cancel()


class Model:
    """Made by `load`. Threads may share it, and it pickles as the arguments that loaded it."""

    context: int = _inner("context")
    tokenizer: Tokenizer = _inner("tokenizer")
    chat_template: str | None = _inner("chat_template")

    def __init__(self, source: Source, *fields: Any) -> None:
        """`fields` are those of LoadOptions, as a pickle holds them."""
        self._inner = Runtime(source, options := LoadOptions(*fields))
        lora = [(full_name(name), scale) for name, scale in options.lora]
        self._arguments = (
            full_name(source),
            *options._replace(lora=lora, draft=options.draft and full_name(options.draft)),
        )

    def session(self) -> Session:
        """An empty sequence, for those who want logits."""
        return Session(self._inner.runner.with_fallback(lambda: Sequence(self._inner.runner)))

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Generation:
        """Continue token ids, or text in which control tokens are parsed."""
        runtime = self._inner
        return Generation(runtime.request(runtime.encode(prompt), runtime.defaults.updated(options)), runtime)

    def chat(
        self,
        messages: Messages,
        *,
        tools: Tools = None,
        tool_choice: str | None = None,
        reasoning: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> Generation:
        """Answer a conversation. What it shares with recent prompts and answers is not computed again.

        `tool_choice` is "required" or a tool's name, to force a call that fits its schema; or "auto", which lets a
        call stand in place of structured output.
        """
        from minillm.runtime.chat import prepare_chat
        from minillm.text.chat.tools import ToolChoice

        runtime, only = self._inner, None if tool_choice in ("auto", "required") else tool_choice
        turn = prepare_chat(
            runtime,
            messages,
            runtime.defaults.updated(options),
            tools=None if tool_choice == "none" else tools,
            choice=None if tool_choice in (None, "none") else ToolChoice((), tool_choice != "auto", only),
            reasoning=reasoning,
            variables=chat_template_kwargs,
        )
        return Generation(runtime.request(turn.prompt, turn.settings), runtime, turn.reply)

    def generate_batch(
        self, prompts: Iterable[Prompt], *, parallel: int = 8, **options: Unpack[Options]
    ) -> list[Generation]:
        """Finish `generate` for each prompt, with `parallel` of them sharing each step."""
        if isinstance(prompts, str):
            raise InputError("generate_batch takes a list of prompts, not one string")
        runtime = self._inner
        requests = runtime.finish(list(map(runtime.encode, prompts)), runtime.defaults.updated(options), parallel)
        return [Generation(request, runtime) for request in requests]

    def chat_batch(
        self,
        conversations: Iterable[Messages],
        *,
        parallel: int = 8,
        reasoning: bool | None = None,
        **options: Unpack[Options],
    ) -> list[Generation]:
        """Finish `chat` for each conversation, with `parallel` of them sharing each step."""
        from minillm.runtime.chat import prepare_chat

        runtime, settings = self._inner, self._inner.defaults.updated(options)
        turns = [prepare_chat(runtime, each, settings, reasoning=reasoning) for each in conversations]
        requests = runtime.finish([turn.prompt for turn in turns], settings, parallel)
        return [Generation(each, runtime, turn.reply) for each, turn in zip(requests, turns, strict=True)]

    def embed(
        self, texts: Iterable[Prompt], normalize: bool = True, dimensions: int | None = None, truncate: bool = False
    ) -> Floats:
        """A float32 vector for each text, as (texts, width). A text's vector does not depend on the others.

        `dimensions` keeps the first so many, before normalising. A text over the model's limit is an error, unless
        `truncate` lets it be cut.
        """
        embedder = self._inner.embedder("embedding")
        batches = embedder.batches(texts, "text", truncate)
        return np.concatenate([embedder.embed(batch, normalize, dimensions) for batch in batches])

    def rerank(self, query: str, documents: Iterable[str], truncate: bool = False) -> Floats:
        """A float32 score for each document, in their order: the model's logit that it answers the query."""
        embedder = self._inner.embedder("reranking")
        require_unicode(query)
        return np.concatenate([*map(embedder.score, embedder.batches(documents, "document", truncate, query))])

    def close(self) -> None:
        """Free the weights, threads and caches now. Dropping the model does so too."""
        self._inner.close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, self._arguments

    def __repr__(self) -> str:
        return f"<minillm.Model {self._arguments[0]!r} on {self._inner.backend.name}>"
