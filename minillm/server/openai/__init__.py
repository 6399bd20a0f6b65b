"""OpenAI's protocol."""

from minillm.server.catalogue import Catalogue
from minillm.server.offers import Offer
from minillm.server.openai.answers import chat, completion, embeddings, error_body
from minillm.server.openai.bodies import ChatBody, CompletionBody, EmbeddingsBody
from minillm.server.openai.response_bodies import ResponsesBody
from minillm.server.openai.responses import Response
from minillm.server.protocol import Json, Protocol, Route


def _described(offer: Offer) -> Json:
    return {"id": offer.name, "object": "model", "created": int(offer.modified), "owned_by": "minillm"}


def _models(catalogue: Catalogue) -> Json:
    return {"object": "list", "data": [*map(_described, catalogue.offers())]}


def _model(catalogue: Catalogue, name: str) -> Json:
    return _described(catalogue.find(name, strictly=True))


_PAGES = {"/models": _models, "/models/{name:path}": _model}
_ANSWERS = {
    "/chat/completions": Route(ChatBody, chat),
    "/completions": Route(CompletionBody, completion),
    "/embeddings": Route(EmbeddingsBody, embeddings, "embedding"),
    "/responses": Route(ResponsesBody, Response),
}
PROTOCOL = Protocol(
    pages={prefix + path: page for prefix in ("/v1", "") for path, page in _PAGES.items()},  # type: ignore[misc]
    answers={prefix + path: route for prefix in ("/v1", "") for path, route in _ANSWERS.items()},
    error_body=error_body,
)
