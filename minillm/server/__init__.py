"""An OpenAI-compatible HTTP server. It needs the `serve` extra."""
