"""Cohere's reranking."""

from typing import Any

import numpy as np
from pydantic import Field

from minillm.server.errors import ApiError
from minillm.server.llama_server import RerankBody
from minillm.server.protocol import Answer, Json, Protocol, Ready, Route, new_id
from minillm.server.service import Service

_CHARACTERS_A_TOKEN = 32  # at most, in any text that is worth ranking


def error_body(error: ApiError) -> Json:
    return {"message": str(error)}


class CohereBody(RerankBody):
    NEUTRAL = {**RerankBody.NEUTRAL, "relevant_spans": ({"enabled": False},)}  # noqa: RUF012

    max_tokens_per_doc: int | None = Field(None, ge=1)


def _head(tokenizer: Any, text: str, most: int) -> str:
    ids = tokenizer.encode(text := text[: _CHARACTERS_A_TOKEN * most])
    return tokenizer.decode(ids[:most]).lstrip() if len(ids) > most else text


def rerank(service: Service, body: CohereBody) -> Answer:
    documents, most = body.documents, body.max_tokens_per_doc
    if most and most < service.runtime.context:
        documents = [_head(service.runtime.tokenizer, text, most) for text in documents]
    logits, tokens, cut = service.rerank(body.query, documents, body.truncate or bool(most))
    chances = np.exp(-np.logaddexp(0, -logits.astype(np.float64)))
    meta = {"api_version": {"version": "2"}, "billed_units": {"search_units": 1}, "tokens": {"input_tokens": tokens}}
    return Ready({"id": new_id(""), "results": body.results(chances), "meta": meta}, tokens, cut)


PROTOCOL = Protocol(answers={"/v2/rerank": Route(CohereBody, rerank, "reranking")}, error_body=error_body)
