"""The Python interface: thin classes over `api/` and `runtime/`, which decide what is public."""

import os
from collections.abc import Callable, Iterable, Mapping
from collections.abc import Sequence as Items
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeVar, overload

import numpy as np
from typing_extensions import Unpack

from minillm.api.batches import finished
from minillm.api.generation import Generation, Prepared, inner
from minillm.errors import InputError
from minillm.hub.sources import full_name
from minillm.program import CacheType
from minillm.quant.weights import Floats
from minillm.runtime.options import LoadOptions, Source
from minillm.runtime.runtime import Runtime
from minillm.runtime.sampling import Logprob  # noqa: F401  # the package takes its public names from here
from minillm.runtime.sequence import Sequence
from minillm.runtime.settings import Options, Settings
from minillm.startup import rare_collections
from minillm.text.tokenizer import Tokenizer, require_unicode

if TYPE_CHECKING:
    from typing_extensions import TypeForm

    from minillm.api.turns import Chat

T = TypeVar("T")
Prompt = str | Items[int]
Messages = str | Items[Mapping[str, Any]]
Function = Callable[..., Any]
Tools = Items[Mapping[str, Any] | Function] | None
ToolChoice = str | Mapping[str, Any] | Function | None
Lora = Source | Items[Source | tuple[Source, float]] | None


class _ActOptions(Options, total=False):
    tool_choice: ToolChoice
    reasoning: bool | None
    chat_template_kwargs: Mapping[str, Any] | None


class _ChatOptions(_ActOptions, total=False):
    tools: Tools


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
    mmproj: Source | None = None,
) -> "Model":
    """Load a GGUF file, a model folder, or a Hugging Face name (`user/repo[:QUANT]`).

    `context` is the most tokens in a sequence: by default the model's own up to 16,384, and with 0 all of it.
    `chat_template` is Jinja source that replaces the file's. `cache_type` "q8_0" halves the KV cache.
    `lora` lists adapters, each a GGUF file, a PEFT folder or a Hugging Face name, alone or paired with a scale.
    `gpu_layers` is how many layers run on the GPU: by default as many as fit, and with -1 all.
    `draft` is a smaller model with the same vocabulary, whose guesses speed up generation and never change its text.
    `prompt_cache` keeps long prompts on disk, so that a later process need not compute them again.
    `mmproj` is the projector file that lets the model see images, in place of the one that came with it.
    """
    options = backend, threads, context, device, chat_template, cache_type, _scaled_adapters(lora), gpu_layers
    return Model(source, *options, draft, prompt_cache, mmproj)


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


def _conversation(messages: Any) -> Any:
    """A string is one message of the user's. A list is copied, as the caller may change it before it is rendered."""
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    if isinstance(messages, Items):
        return [dict(each) if isinstance(each, Mapping) else each for each in messages]
    return messages  # which the template refuses


def _chat(*arguments: Any) -> "Chat":
    """Jinja is imported only by those who chat, and not on an event loop's thread."""
    from minillm.api.turns import Chat

    return Chat(*arguments)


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


class Model:
    """Made by `load`. Threads may share it, and it pickles as the arguments that loaded it."""

    context: int = inner("context")
    tokenizer: Tokenizer = inner("tokenizer")
    chat_template: str | None = inner("chat_template")

    def __init__(self, source: Source, *fields: Any) -> None:
        """`fields` are those of LoadOptions, as a pickle holds them."""
        with rare_collections():
            self._inner = Runtime(source, options := LoadOptions(*fields))
        lora = [(full_name(name), scale) for name, scale in options.lora]
        draft, mmproj = options.draft and full_name(options.draft), options.mmproj and self._inner.projector
        self._arguments = full_name(source), *options._replace(lora=lora, draft=draft, mmproj=mmproj and str(mmproj))

    def session(self) -> Session:
        """An empty sequence, for those who want logits."""
        return Session(self._inner.runner.with_fallback(lambda: Sequence(self._inner.runner)))

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Generation[Any]:
        """Continue token ids, or text in which control tokens are parsed."""
        settings, held = self._inner.defaults.updated(options), prompt.copy() if isinstance(prompt, list) else prompt
        return Generation(self._inner, lambda: self._completion(held, settings))

    def _completion(self, prompt: Prompt, settings: Settings) -> Prepared:
        return Prepared(self._inner.encode(prompt), settings, None, Prepared.parser(settings))

    @overload
    def chat(
        self, messages: Messages, *, response_format: None = None, **options: Unpack[_ChatOptions]
    ) -> Generation[Any]: ...
    @overload
    def chat(
        self, messages: Messages, *, response_format: type[T], **options: Unpack[_ChatOptions]
    ) -> Generation[T]: ...
    @overload
    def chat(
        self, messages: Messages, *, response_format: "TypeForm[T]", **options: Unpack[_ChatOptions]
    ) -> Generation[T]: ...
    def chat(
        self,
        messages: Messages,
        *,
        tools: Tools = None,
        tool_choice: ToolChoice = None,
        response_format: Any = None,
        reasoning: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> Generation[Any]:
        """Answer a question or a conversation. What it shares with recent prompts and answers is not computed again.

        `response_format` is a type, such as a pydantic model or a dataclass, which the answer's `parsed` will have.
        `tools` are functions, or their descriptions as OpenAI takes them. `tool_choice` is "required" or one tool, to
        force a call that fits its schema; or "auto", which lets a call stand in place of structured output.
        """
        runtime, held = self._inner, _conversation(messages)
        settings = runtime.defaults.updated(options)
        chosen = tools, tool_choice, response_format, reasoning, chat_template_kwargs
        return Generation(runtime, lambda: _chat(runtime, settings, *chosen).prepare(held))

    def act(
        self, messages: Messages, tools: Items[Function], max_rounds: int = 8, **options: Unpack[_ActOptions]
    ) -> list[dict[str, Any]]:
        """Let the model call the functions until it answers, and return the conversation with every new message.

        A round is one answer and its calls. Invalid arguments and a function's exception go back to the model as the
        call's result. `tool_choice` holds for the first round.
        """
        from minillm.api.acting import act
        from minillm.api.turns import function_tools

        functions, history = function_tools(tools), _conversation(messages)
        described, first_choice = [each.tool for each in functions.values()], options.pop("tool_choice", None)

        def answer(number: int) -> Generation[Any]:
            chosen: Any = {"tool_choice": "auto" if number else first_choice or "auto"}
            return self.chat(history, tools=described, **chosen | options)

        return act(self._inner, history, functions, max_rounds, answer)

    def choose(self, messages: Messages, labels: Iterable[str]) -> dict[str, float]:
        """The probability that each label is the whole answer, given that one of them is. They are in the same order.

        The labels are not added to the prompt, so name them there.
        """
        from minillm.images.messages import read_images
        from minillm.runtime.chooser import Chooser

        choice = Chooser(self._inner, labels).request(read_images(_conversation(messages)))
        if error := next(self._inner.completed([choice], 1)).error:
            raise error
        return choice.probabilities

    def generate_batch(
        self, prompts: Iterable[Prompt], *, parallel: int = 8, **options: Unpack[Options]
    ) -> list[Generation[Any]]:
        """Finish `generate` for each prompt, with `parallel` of them sharing each step."""
        settings = self._inner.defaults.updated(options)
        return finished(self._inner, prompts, "prompts", lambda each: self._completion(each, settings), parallel)

    @overload
    def chat_batch(
        self,
        conversations: Iterable[Messages],
        *,
        parallel: int = 8,
        response_format: None = None,
        **options: Unpack[_ChatOptions],
    ) -> list[Generation[Any]]: ...
    @overload
    def chat_batch(
        self,
        conversations: Iterable[Messages],
        *,
        parallel: int = 8,
        response_format: type[T],
        **options: Unpack[_ChatOptions],
    ) -> list[Generation[T]]: ...
    @overload
    def chat_batch(
        self,
        conversations: Iterable[Messages],
        *,
        parallel: int = 8,
        response_format: "TypeForm[T]",
        **options: Unpack[_ChatOptions],
    ) -> list[Generation[T]]: ...
    def chat_batch(
        self,
        conversations: Iterable[Messages],
        *,
        parallel: int = 8,
        tools: Tools = None,
        tool_choice: ToolChoice = None,
        response_format: Any = None,
        reasoning: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> list[Generation[Any]]:
        """Finish `chat` for each question or conversation, with `parallel` of them sharing each step."""
        runtime, settings = self._inner, self._inner.defaults.updated(options)
        chat = _chat(runtime, settings, tools, tool_choice, response_format, reasoning, chat_template_kwargs)
        return finished(
            runtime, conversations, "conversations", lambda each: chat.prepare(_conversation(each)), parallel
        )

    def embed(
        self,
        texts: str | Iterable[Prompt],
        normalize: bool = True,
        dimensions: int | None = None,
        truncate: bool = False,
        *,
        prompt: str | None = None,
    ) -> Floats:
        """A float32 vector for each text, as (texts, width), or for one string as (width,).

        A text's vector does not depend on the others. `dimensions` keeps the first so many, before normalising. A text
        over the model's limit is an error, unless `truncate` lets it be cut. `prompt` is the name of one that the
        model's repository has, such as "query".
        """
        if isinstance(texts, str):
            return self.embed([texts], normalize, dimensions, truncate, prompt=prompt)[0]
        embedder = self._inner.embedder("embedding")
        batches = embedder.batches(texts, "text", truncate, prompt=prompt)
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
