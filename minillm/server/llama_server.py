"""llama-server's own routes."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, BeforeValidator, Field

from minillm.server.bodies import EMBEDDING_OPTIONS, Body, Sampling
from minillm.server.errors import ApiError
from minillm.server.fields import Part
from minillm.server.protocol import EVENTS, Answer, Json, Protocol, Ready, Route, events
from minillm.server.service import Reader, Service

_ERRORS = {401: "authentication", 403: "permission", 404: "not_found", 429: "unavailable", 503: "unavailable"}


def error_body(error: ApiError) -> Json:
    kind = _ERRORS.get(error.status, "invalid_request" if error.status < 500 else "server")
    return {"error": {"code": error.status, "message": str(error), "type": f"{kind}_error"}}


class TokenizeBody(Body):
    TEXT = ("content",)

    content: str = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


def tokenize(service: Service, body: TokenizeBody) -> Answer:
    runtime = service.runtime
    ids = runtime.tokenizer.encode(body.content, bos=body.add_special, special=body.parse_special)
    if body.add_special and (runtime.purpose == "embedding" or not runtime.file.spec.causal):  # closed too
        ids = [*runtime.embedder(runtime.purpose).framer.text(body.content, None).tokens]
    if not body.with_pieces:
        return Ready({"tokens": ids})
    return Ready({"tokens": [{"id": token, "piece": _piece(runtime.tokenizer.piece(token, True))} for token in ids]})


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


class DetokenizeBody(Body):
    TEXT = ("tokens",)

    tokens: list[int] = Field([])


def detokenize(service: Service, body: DetokenizeBody) -> Answer:
    pieces = (service.runtime.tokenizer.piece(token, special=True) for token in body.tokens)
    return Ready({"content": b"".join(pieces).decode(errors="replace")})


class Snippet(Part):
    filename: str = "tmp"
    text: str


class InfillBody(Body, Sampling):
    HARMLESS = Body.HARMLESS | {"samplers", "n_indent", "t_max_predict_ms"}  # llama.vim always sends these hints

    input_prefix: str
    input_suffix: str
    input_extra: list[Snippet] = Field([])
    prompt: str = ""
    stream: bool = False


class Infill(Answer):
    def __init__(self, service: Service, body: InfillBody) -> None:
        snippets = [(each.filename, each.text) for each in body.input_extra]
        prompt = service.infill(body.input_prefix, body.input_suffix, body.prompt, snippets)
        self.requests = service.complete(prompt, service.settings(body.options()))
        self.stream_type = EVENTS if body.stream else None
        self._name, self._reader = service.name, Reader(self.requests[0])

    def _text(self) -> Json:
        delta = self._reader.read()
        return {"index": 0, "content": delta.content if delta else "", "stop": False}

    def whole(self) -> Json:
        request, text = self._reader.request, self._text()
        kind = "limit" if request.finish_reason == "length" else "word" if request.stop_string else "eos"
        timings = {"cache_n": request.cached_tokens}
        timings |= _timings("prompt", request.prompt_tokens - request.cached_tokens, request.prompt_seconds)
        timings |= _timings("predicted", len(request.tokens), request.generation_seconds)
        counts = {"tokens_evaluated": request.prompt_tokens, "tokens_predicted": len(request.tokens)}
        counts["tokens_cached"] = len(request.history) - 1
        ending = {"stop": True, "stop_type": kind, "stopping_word": request.stop_string or "", "truncated": False}
        return text | ending | counts | {"model": self._name, "timings": timings}

    def news(self) -> str:
        return events(text for text in [self._text()] if text["content"])

    def ending(self, error: ApiError | None) -> str:
        return events([error_body(error) if error else self.whole()])


def _timings(name: str, count: int, seconds: float) -> Json:
    return {f"{name}_n": count, f"{name}_ms": 1e3 * seconds, f"{name}_per_second": count / seconds if seconds else 0}


def _text_of(document: Any) -> Any:
    return document.get("text") if isinstance(document, dict) else document


class RerankBody(Body):
    NEUTRAL = EMBEDDING_OPTIONS

    query: str
    documents: list[Annotated[str, BeforeValidator(_text_of)]]
    top_n: int | None = Field(None, ge=0, validation_alias=AliasChoices("top_n", "top_k"))
    return_documents: bool = False
    truncate: bool = False

    def results(self, scores: NDArray[np.floating]) -> list[Json]:
        best = np.argsort(-scores, kind="stable")[: self.top_n].tolist()
        results: list[Json] = [{"index": index, "relevance_score": scores.item(index)} for index in best]
        if self.return_documents:
            return [result | {"document": {"text": self.documents[result["index"]]}} for result in results]
        return results


def rerank(service: Service, body: RerankBody) -> Answer:
    scores, tokens, cut = service.rerank(body.query, body.documents, body.truncate)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return Ready(
        {"model": service.name, "object": "list", "usage": usage, "results": body.results(scores)}, tokens, cut
    )


PROTOCOL = Protocol(
    answers={
        "/tokenize": Route(TokenizeBody, tokenize),
        "/detokenize": Route(DetokenizeBody, detokenize),
        "/infill": Route(InfillBody, Infill),
        **dict.fromkeys(
            ("/v1/rerank", "/rerank", "/v1/reranking", "/reranking"), Route(RerankBody, rerank, "reranking")
        ),
    },
    error_body=error_body,
)
