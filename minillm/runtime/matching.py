"""The process in which llguidance and the check of answers run. Nothing can interrupt them, but a process can end.

It is run as a script and at first imports nothing of minillm, so that it starts at once. `grammar.py` is the other end
of its pipes. Sets of tokens are whole numbers, with a bit for each.
"""

import faulthandler
import pickle
import signal
import sys
import threading
from typing import Any

import llguidance

SECONDS = 1.0  # of processor time, to compile a grammar or to follow one token
CLASS_IDS = 256  # ids after the vocabulary's. Each stands for a class of the tokens that a GBNF grammar names.
_READINGS = 32  # the most ways of reading one answer that are followed
_CANONICAL_BYTES = 4096  # of forced text. Only its first token is used, and the rest may be endless.
# llguidance recurses along a chain of rules or references. Pages that are never touched cost nothing.
_STACK_BYTES = 240 * 2**20
# Time is the limit on work, and these only keep memory in bounds.
_LIMITS: dict[str, Any] = {"max_items_in_row": 10**5, "step_max_items": 10**8}
_LIMITS |= {"initial_lexer_fuel": 10**7, "step_lexer_fuel": 10**7}


def _send(*message: Any) -> None:
    pickle.dump(message, sys.stdout.buffer)
    sys.stdout.buffer.flush()


def _receive() -> Any:
    return pickle.load(sys.stdin.buffer)


def _allow(seconds: float) -> None:
    """End the process after this long, or with 0 never."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, seconds)
    elif seconds:
        faulthandler.dump_traceback_later(seconds, exit=True)
    else:
        faulthandler.cancel_dump_traceback_later()


class _Pieces:
    """A tokenizer as llguidance sees it. The attributes and the call are those that its wrapper reads."""

    def __init__(self, pieces: list[bytes], silent: set[int], bos_id: int | None, end_ids: list[int]) -> None:
        self.size, self.end_ids, self.bos_token_id, self.eos_token_id = len(pieces), end_ids, bos_id, end_ids[0]
        self.tokens = pieces + [b"<class %d>" % number for number in range(CLASS_IDS)]
        self.special_token_ids = [*sorted(silent), *range(self.size, len(self.tokens))]
        self._silent = silent
        self._ids = {piece: token for token, piece in enumerate(pieces) if token not in silent}

    def __call__(self, data: bytes) -> list[int]:
        """Tokens that spell exactly the bytes that a grammar forces."""
        head = data[:_CANONICAL_BYTES].decode(errors="ignore")
        _send("encode", head)
        ids, done = _receive(), len(head.encode())
        if b"".join(self.tokens[token] for token in ids) != data[:done] or not self._silent.isdisjoint(ids):
            ids, done = [], 0  # SentencePiece put a space first. Longest match comes close to what it would have made.
        while done < len(data):
            sizes = range(32 if done < _CANONICAL_BYTES else 1, 1, -1)
            parts = (data[done : done + size] for size in sizes)
            piece = next(filter(self._ids.__contains__, parts), data[done : done + 1])
            ids += [self._ids[piece]] if piece in self._ids else []
            done += len(piece)
        return ids


class _Parse:
    """One answer's place in its grammar.

    `classes` has the tokens of each class id. Those of the first are named nowhere, so one of them may be text to one
    rule and a token to another. Then both readings are followed.
    """

    def __init__(self, guide: llguidance.LLTokenizer, pieces: _Pieces, lark: str, classes: list[int]) -> None:
        limits = llguidance.LLParserLimits(verbose_errors=False, **_LIMITS)
        matcher = llguidance.LLMatcher(guide, llguidance.LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits)
        self._readings, self._classes, self._size = [matcher], classes, pieces.size
        self._textual = ~sum(classes[1:])

    def take(self, token: int) -> None:
        if not self._classes:
            self._readings[0].consume_token(token)
            return
        number = next(number for number, tokens in enumerate(self._classes) if tokens >> token & 1)
        readings = []
        for matcher in self._readings:
            allowed = int.from_bytes(matcher.compute_bitmask(), "little") & self._textual
            ways = [way for way in (self._size + number, token) if allowed >> way & 1]
            for way in ways:
                readings.append(matcher if way == ways[-1] else matcher.deep_copy())
                readings[-1].consume_token(way)
        self._readings = readings[:_READINGS]

    def mask(self) -> bytes | None:
        """The tokens that may come next, or None once the answer is whole and nothing can follow."""
        ended = all(matcher.is_stopped() for matcher in self._readings)
        masks = [matcher.compute_bitmask() for matcher in self._readings]
        if failed := next((matcher for matcher in self._readings if matcher.is_error()), None):
            raise ValueError(failed.get_error())
        if ended or not self._classes:
            return None if ended else masks[0]
        allowed = 0
        for mask in masks:
            allowed |= int.from_bytes(mask, "little") & self._textual
        class_ids = allowed >> self._size
        for number, tokens in enumerate(self._classes):
            allowed |= tokens if class_ids >> number & 1 else 0
        return allowed.to_bytes(len(masks[0]), "little")


def _serve() -> None:
    pieces = _Pieces(*_receive())
    guide = llguidance.LLTokenizer(llguidance.TokenizerWrapper(pieces), eos_token=pieces.end_ids)
    parses: dict[int, _Parse] = {}
    _send("ready", None)
    while True:
        kind, *message = _receive()
        if kind == "check":
            _check(*message)
            continue
        key, grammar, tokens, forgotten = message
        for old in forgotten:
            parses.pop(old, None)
        try:
            _allow(SECONDS)
            if grammar:
                parses[key] = _Parse(guide, pieces, *grammar)
            for token in tokens:
                parses[key].take(token)
                _allow(SECONDS)
            _send("mask", parses[key].mask())
        except ValueError as error:
            _send("error", str(error))
        _allow(0)


def _check(values: list[tuple[str, str]]) -> None:
    from minillm.text.grammar.validation import first_miss

    _allow(SECONDS)
    _send("misses", [first_miss(*each) for each in values])
    _allow(0)


if __name__ == "__main__":
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()
