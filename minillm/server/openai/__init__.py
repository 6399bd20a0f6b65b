"""OpenAI's protocol."""

from minillm.server.openai.answers import chat, completion, error_body
from minillm.server.protocol import ApiError, Json, Protocol
from minillm.server.service import Service


def _model(service: Service, name: str) -> Json:
    if name != service.name:
        raise ApiError(404, f"there is no model {name[:200]!r}; /v1/models lists the one that is served")
    return {"id": name, "object": "model", "created": service.started, "owned_by": "minillm"}


PROTOCOL = Protocol(
    pages={
        "/v1/models": lambda service: {"object": "list", "data": [_model(service, service.name)]},
        "/v1/models/{name:path}": _model,
    },
    answers={"/v1/chat/completions": chat, "/v1/completions": completion},
    error_body=error_body,
)
