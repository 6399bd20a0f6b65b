"""Makes any model say a given text, a byte at a time. `python -m tests.commands.scripted TEXT ARGUMENT...` runs so."""

import sys

from minillm.commands import main
from minillm.commands.conversation import read
from minillm.commands.conversation_store import stored_paths
from minillm.runtime.request import Request


def saying(text):
    """A stand-in for `Request.choose`."""
    data = text.encode()

    def choose(request, _logits):
        tokenizer, at = request.tokenizer, len(request.tokens)
        spelling = (token for token in range(len(tokenizer)) if tokenizer.piece(token) == data[at : at + 1])
        request.take(token := next(spelling) if at < len(data) else min(tokenizer.end_ids))
        return token

    return choose


def stored():
    """The texts of each kept conversation, newest first."""
    return [[message["content"] for message in read(path)[0].turns] for path in stored_paths()]


if __name__ == "__main__":
    Request.choose = saying(sys.argv[1])
    main(sys.argv[2:])
