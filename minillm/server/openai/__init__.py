"""OpenAI's protocol."""

from minillm.server.catalogue import Catalogue, Offer
from minillm.server.errors import ApiError
from minillm.server.openai.answers import chat, completion, embeddings, error_body
from minillm.server.openai.bodies import ChatBody, CompletionBody, EmbeddingsBody
from minillm.server.openai.responses import Response, ResponsesBody
from minillm.server.protocol import Json, Protocol, Route


def _described(offer: Offer) -> Json:
    return {"id": offer.name, "object": "model", "created": int(offer.modified), "owned_by": "minillm"}


def _models(catalogue: Catalogue) -> Json:
    return {"object": "list", "data": [*map(_described, catalogue.offers())]}


def _model(catalogue: Catalogue, name: str) -> Json:
    offer = catalogue.find(name)
    if name.lower().removesuffix(":latest") not in offer.name.lower():  # the only model answers to any name
        raise ApiError(404, f"there is no model {name[:200]!r}; /v1/models lists those that are served")
    return _described(offer)


_PAGES = {"/models": _models, "/models/{name:path}": _model}
_ANSWERS = {
    "/chat/completions": Route(ChatBody, chat),
    "/completions": Route(CompletionBody, completion),
    "/embeddings": Route(EmbeddingsBody, embeddings),
    "/responses": Route(ResponsesBody, Response),
}
PROTOCOL = Protocol(
    pages={prefix + path: page for prefix in ("/v1", "") for path, page in _PAGES.items()},  # type: ignore[misc]
    answers={prefix + path: route for prefix in ("/v1", "") for path, route in _ANSWERS.items()},
    error_body=error_body,
)
