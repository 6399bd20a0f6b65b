"""Ollama's protocol."""

from minillm.server.ollama import answers, bodies, models
from minillm.server.protocol import Protocol, Route

_VERSION = "0.12.11"  # of Ollama, whose API this is. Clients compare it to decide what to send.

PROTOCOL = Protocol(
    pages={
        "/": lambda _: {"status": "minillm is running"},  # clients ask whether anything answers here
        "/api/version": lambda _: {"version": _VERSION},
        "/api/tags": models.tags,
        "/api/ps": models.running,
    },
    answers={
        "/api/chat": Route(bodies.ChatBody, answers.chat),
        "/api/generate": Route(bodies.GenerateBody, answers.generate),
        "/api/embed": Route(bodies.EmbedBody, answers.embed, "embedding"),
        "/api/embeddings": Route(bodies.OldEmbedBody, answers.old_embed, "embedding"),
        "/api/show": Route(models.NameBody, models.show, loads=False),
        "/api/pull": Route(models.NameBody, models.pull, loads=False),
    },
    error_body=answers.error_body,
)
