"""A served model, and how a call in any protocol becomes requests to it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

from minillm.errors import BackendError, InputError
from minillm.images.messages import read_images
from minillm.images.picture import Picture
from minillm.quant.weights import Floats
from minillm.runtime.chat import Turn, prepare_chat
from minillm.runtime.model_file import Purpose
from minillm.runtime.prompt import Chunk
from minillm.runtime.request import Request
from minillm.runtime.runtime import Runtime
from minillm.runtime.settings import Settings
from minillm.server.bodies import MAX_TEXTS, Function
from minillm.server.recent import Recent
from minillm.text.chat.replies import CallPiece, Delta, Reply
from minillm.text.chat.template import Objects
from minillm.text.chat.tools import ToolChoice
from minillm.text.framing import Framed
from minillm.text.infill import Snippets, infill_prompt

_EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}  # only gpt-oss has levels, and it has three
# Claude Code opens its system prompt with this. It changes with every request, and means nothing to a model.
_BILLING = re.compile(r"\A\s*x-anthropic-billing-header:(?:[ \t]*[\w-]+=[^;\s]*;?)*\s*", re.IGNORECASE)


class Pooled(NamedTuple):
    rows: Floats  # a vector or a score for each text
    tokens: int
    cut: str  # for the log


class Reader:
    """Follows one request, which another thread advances."""

    def __init__(self, request: Request, reply: Reply | None = None) -> None:
        self.request, self._reply = request, reply
        self.finished = self.called = False
        self.characters = 0  # read so far

    def read(self) -> Delta | None:
        """What is new since the last call."""
        request = self.request
        reason = request.finish_reason  # read first: by the time it is set, all the text is there
        if reason == "cancelled":
            raise request.error or BackendError("the answer was cancelled")
        text = "".join(request.unread.popleft() for _ in range(len(request.unread)))
        if self.finished or not (text or reason):
            return None
        self.finished, self.characters = reason is not None, self.characters + len(text)
        delta = self._reply.push(text, self.finished, reason == "length") if self._reply else Delta("", text, [])
        self.called = bool(delta.calls) and reason == "stop"
        return delta

    def call_pieces(self) -> list[CallPiece]:
        """What the calls' arguments have gained in the text that has been read."""
        return self._reply.call_pieces(checked_later=self.request.settings.constrained) if self._reply else []


@dataclass(frozen=True)
class Service:
    runtime: Runtime
    name: str
    reasoning: bool | None  # where a call does not say
    defaults: Mapping[str, Any]  # options, likewise
    recent: Recent | None = None  # the caller's own

    def settings(self, options: Mapping[str, Any]) -> Settings:
        given = {name: value for name, value in options.items() if value is not None}
        return self.runtime.defaults.updated({**self.defaults, **given})

    def complete(
        self, prompt: list[int], settings: Settings, count: int = 1, chunks: tuple[Chunk, ...] = ()
    ) -> list[Request]:
        seeds = [-1 if settings.seed == -1 else settings.seed % 2**64 + index for index in range(count)]
        return [self.runtime.request(list(prompt), replace(settings, seed=seed), chunks) for seed in seeds]

    def infill(self, prefix: str, suffix: str, middle: str = "", snippets: Snippets = ()) -> list[int]:
        runtime = self.runtime
        runtime.check_length(prefix, suffix, middle, *(text for _, text in snippets))
        return infill_prompt(runtime.tokenizer, runtime.file.gguf.metadata, prefix, suffix, middle, snippets)

    def turn(
        self,
        messages: Objects,
        options: Mapping[str, Any],
        functions: Sequence[Function] = (),
        choice: ToolChoice | None = None,
        reasoning: bool | None = None,
        usually: bool | None = None,
        effort: str | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> Turn:
        """`usually` is whether the protocol's clients expect reasoning, where neither they nor the server say."""
        source = (self.runtime.tool_template if functions else self.runtime.template).source
        level = {"reasoning_effort": _EFFORTS.get(effort, effort)} if effort else {}
        variables = {**level, **(variables or {})}
        if "think" not in source.lower():  # agents ask every model to think, and one that cannot still answers
            reasoning = None
            variables.pop("enable_thinking", None)
        for name, value in variables.items():
            # Clients send each family's switches for reasoning to every model, and `prepare_chat` judges them.
            if value and name not in source and "think" not in name and "reason" not in name:
                raise InputError(f"chat_template_kwargs.{name[:80]}: the chat template does not use it; leave it out")
        return prepare_chat(
            self.runtime,
            read_images(_without_billing(messages), Picture.from_base64),
            self.settings(options),
            tools=[function.for_template() for function in functions] or None,
            choice=(choice or ToolChoice())._replace(strict=[each.name for each in functions if each.strict]),
            reasoning=reasoning,
            default_reasoning=usually if self.reasoning is None else self.reasoning,
            variables=variables,
        )

    def readers(self, turn: Turn, count: int = 1) -> list[Reader]:
        requests = self.complete(turn.prompt, turn.settings, count, turn.chunks)
        return [Reader(request, turn.reply()) for request in requests]

    def embed(self, texts: Any, truncate: bool, dimensions: int | None) -> Pooled:
        """`texts` may also be one text, or one list of ids."""
        embedder = self.runtime.embedder("embedding")
        texts = [texts] if isinstance(texts, str) or (texts and type(texts[0]) is int) else texts
        for at, text in _counted(texts):
            if not (isinstance(text, str) or self._are_own_ids(text)):
                raise InputError(
                    f"input[{at}]: these token ids are not recognisably this model's, with the special tokens that it "
                    "puts around a text. Send the text; in LangChain, set check_embedding_ctx_length=False"
                )
        framed, tokens, cut = self._frame("embedding", texts, truncate)
        return Pooled(embedder.embed(framed, True, dimensions), tokens, cut)

    def _are_own_ids(self, ids: list[int]) -> bool:
        """Whether they have the model's frame, and are what its tokenizer makes of the text that they spell.

        Neither is enough alone. Another vocabulary's "#" may be this one's BOS, and any one word is spelled one way.
        """
        tokenizer, sample = self.runtime.tokenizer, self.runtime.embedder("embedding").framer.text("a").tokens
        start, end = sample[:1] * (sample[0] == tokenizer.bos_id), sample[-1:] * (sample[-1] == tokenizer.eos_id)
        inner = ids[len(start) : len(ids) - len(end)]
        if not (start or end) or ids != start + inner + end or not 0 <= min(ids) <= max(ids) < len(tokenizer):
            return False
        runs = (list(run) for control, run in groupby(inner, tokenizer.control_ids.__contains__) if not control)
        return all(tokenizer.encode(tokenizer.decode(run)) == run for run in runs)

    def rerank(self, query: str, documents: list[str], truncate: bool) -> Pooled:
        framed, tokens, cut = self._frame("reranking", documents, truncate, query)
        return Pooled(self.runtime.embedder("reranking").score(framed), tokens, cut)

    def _frame(
        self, purpose: Purpose, texts: list[Any], truncate: bool, query: str | None = None
    ) -> tuple[list[Framed], int, str]:
        embedder, noun = self.runtime.embedder(purpose), "input" if query is None else "documents"
        framer, limit = embedder.framer, embedder.limit
        framed = [embedder.frame(text, f"{noun}[{at}]", truncate, query) for at, text in _counted(texts)]

        def is_longer(text: Any) -> bool:
            if not isinstance(text, str):
                return len(text) > limit
            more = framer.text(text, limit + 1) if query is None else framer.pair(query, text, limit + 1)
            return len(more.tokens) > limit

        cut = sum(is_longer(text) for text, each in zip(texts, framed, strict=True) if len(each.tokens) == limit)
        note = f"cut {cut} of {len(texts)} texts to {limit} tokens" if cut else ""
        return framed, sum(len(each.tokens) for each in framed), note


def _without_billing(messages: Objects) -> Objects:
    kept = []
    for message in messages:
        text = message.get("content")
        if not (message["role"] == "system" and isinstance(text, str) and (header := _BILLING.match(text))):
            kept.append(message)
        elif rest := text[header.end() :]:
            kept.append({**message, "content": rest})
    return kept


def _counted(texts: list[Any]) -> list[tuple[int, Any]]:
    if not 1 <= len(texts) <= MAX_TEXTS:
        raise InputError(f"a request takes 1 to {MAX_TEXTS:,} texts, and this has {len(texts):,}")
    return list(enumerate(texts))
