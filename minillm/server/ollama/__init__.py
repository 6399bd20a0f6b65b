"""Ollama's protocol."""

from minillm.server.ollama import answers, models
from minillm.server.protocol import Protocol, Route

_VERSION = "0.12.0"  # of Ollama, whose API this is. Clients compare it to decide what to send.

PROTOCOL = Protocol(
    pages={
        "/": lambda _: {"status": "minillm is running"},  # clients ask whether anything answers here
        "/api/version": lambda _: {"version": _VERSION},
        "/api/tags": models.tags,
        "/api/ps": models.running,
    },
    answers={
        "/api/chat": Route(answers.ChatBody, answers.chat),
        "/api/generate": Route(answers.GenerateBody, answers.generate),
        "/api/embed": Route(answers.EmbedBody, answers.embed),
        "/api/embeddings": Route(answers.OldEmbedBody, answers.old_embed),
        "/api/show": Route(models.ShowBody, models.show, loads=False),
    },
    error_body=answers.error_body,
)
