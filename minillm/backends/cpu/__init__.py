"""The CPU backend: Python plans a step once, and a team of native threads runs it."""
