"""The HTTP server: a core that knows no protocol, and a module for each. Only `app.py` loads the `serve` extra."""

from minillm.server import anthropic, cohere, llama_server, ollama, openai

# The first also words the errors of routes that belong to none.
PROTOCOLS = (openai.PROTOCOL, anthropic.PROTOCOL, ollama.PROTOCOL, llama_server.PROTOCOL, cohere.PROTOCOL)
