"""The HTTP server, which needs the `serve` extra: a core that knows no protocol, and a module for each."""

from minillm.server import openai

PROTOCOLS = (openai.PROTOCOL,)  # the first also words the errors of routes that belong to none
