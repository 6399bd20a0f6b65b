"""Errors that a user can act on. Each message names the cause and, where there is one, the remedy."""


class MinillmError(Exception):
    """The base of every error that the command line prints without a traceback."""


class ModelError(MinillmError):
    """A model cannot be found, is damaged, or needs something that minillm lacks."""


class InputError(MinillmError, ValueError):
    """A prompt, a message or an option cannot be used."""


class ContextError(InputError):
    """The tokens do not fit in the context."""


class AnswerError(MinillmError):
    """The model's answer does not fit its schema, or its tool call cannot be read. Another try may do better."""


class BackendError(MinillmError):
    """The CPU or GPU cannot do the work."""
