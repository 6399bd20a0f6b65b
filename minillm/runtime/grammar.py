"""Structured output: llguidance, in a process of its own, says which tokens may come next."""

import os
import pickle
import subprocess
import sys
import threading
import time
import weakref
from collections import deque
from concurrent import futures
from contextlib import suppress
from functools import lru_cache, partial, reduce
from itertools import count
from operator import or_
from typing import Any, NamedTuple

import numpy as np
from llguidance.gbnf_to_lark import is_lark_syntax

from minillm.errors import BackendError, InputError, ModelError
from minillm.quant.weights import Floats
from minillm.runtime import matching
from minillm.runtime.settings import Settings
from minillm.text.gbnf import Node, read_gbnf
from minillm.text.lexemes import as_lark, nodes_under
from minillm.text.schemas import json_rule
from minillm.text.stream import is_tag
from minillm.text.tokenizer import Tokenizer, require_unicode

MAX_CHARACTERS = 100_000
_PATIENCE = 0.1  # seconds that one grammar may hold a process, before the others move to a new one
_MOST_RANGES = matching.STAND_INS // 2 - 1  # each can make two more classes
_keys = count()


class Grammar(NamedTuple):
    lark: str
    classes: list[int]  # the tokens that each stand-in id stands for, a bit for each


class _Process:
    """Runs matching.py for as long as anything refers to it."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: bytes) -> None:
        self._tokenizer = tokenizer
        self._child = child = subprocess.Popen(
            [sys.executable, matching.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,  # out of Ctrl-C's reach
        )
        weakref.finalize(self, _end, child)
        self.lock = threading.Lock()
        self.forgotten: deque[int] = deque()  # the keys of parses that are no longer wanted
        self._busy_since: float | None = None
        if self._exchange(vocabulary)[0] != "ready":
            raise BackendError(f"structured output needs a second process, and {sys.executable} did not start one")

    @property
    def usable(self) -> bool:
        since = self._busy_since
        return self._child.poll() is None and (since is None or time.monotonic() < since + _PATIENCE)

    def follow(self, key: int, grammar: Grammar | None, tokens: list[int]) -> bytes | None:
        """The mask after some more tokens. A grammar starts the parse anew."""
        forgotten = [self.forgotten.popleft() for _ in range(len(self.forgotten))]
        self._busy_since = time.monotonic()
        kind, value = self._exchange(pickle.dumps((key, grammar and tuple(grammar), tokens, forgotten)))
        self._busy_since = None
        if kind == "mask":
            return value
        slow = f"it takes over {matching.SECONDS:g} s to compile, or to find the tokens that may come next; simplify it"
        reason = value.splitlines()[0].rpartition("failed to compile JSON schema: ")[2] if value else slow
        raise InputError(f"the schema or grammar cannot be used: {reason[:300]}")

    def _exchange(self, message: bytes) -> tuple[str, Any]:
        assert self._child.stdin and self._child.stdout
        try:
            while True:
                self._child.stdin.write(message)
                self._child.stdin.flush()
                kind, value = pickle.load(self._child.stdout)
                if kind != "encode":
                    return kind, value
                message = pickle.dumps(self._tokenizer.encode(value, special=True))
        except (OSError, EOFError, pickle.UnpicklingError):
            _end(self._child)
            return "ended", None


def _end(child: "subprocess.Popen[bytes]") -> None:
    with suppress(OSError), child:
        child.kill()


class Guide:
    """What every constraint on one model shares."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.end_ids:
            raise ModelError("structured output needs a token that ends the text, and this model has none")
        pieces = [tokenizer.piece(token, special=True) for token in range(len(tokenizer))]
        silent = tokenizer.end_ids.union(token for token in tokenizer.control_ids if not is_tag(tokenizer, token))
        vocabulary = pickle.dumps((pieces, silent, tokenizer.bos_id, sorted(tokenizer.end_ids)))
        self._start = partial(_Process, tokenizer, vocabulary)
        self._process, self._starting = self._start(), threading.Lock()
        self.from_gbnf = lru_cache(8)(partial(_from_gbnf, tokenizer))
        self.threads = futures.ThreadPoolExecutor(64, "minillm-grammar")  # they only wait

    def acquire(self, process: _Process | None) -> _Process:
        """Lock this process, or the newest if a slow grammar holds this one or has ended it."""
        while True:
            if process is None or not process.usable:
                with self._starting:
                    process = self._process = self._process if self._process.usable else self._start()
            if process.lock.acquire(timeout=_PATIENCE / 4):
                if process.usable:
                    return process
                process.lock.release()


class Constraint:
    """One answer's place in its grammar."""

    def __init__(self, guide: Guide, settings: Settings) -> None:
        self._guide, self._key, self._grammar = guide, next(_keys), _grammar_of(settings, guide)
        self._process: _Process | None = None
        self._tokens: list[int] = []
        self._mask: futures.Future[bytes | None] = guide.threads.submit(self._follow)
        self._mask.result()

    def mask(self, logits: Floats) -> Floats:
        bits = np.frombuffer(self._mask.result() or b"", np.uint8)
        return np.where(np.unpackbits(bits, count=len(logits), bitorder="little").view(bool), logits, -np.inf)

    def take(self, token: int) -> None:
        """Start on the mask that follows a token."""
        self._mask.result()
        self._tokens.append(token)
        self._mask = self._guide.threads.submit(self._follow)

    def ended(self, seconds: float) -> bool | None:
        """Whether nothing can follow the last token; None if that is not known after so long."""
        try:
            return self._mask.result(seconds) is None
        except futures.TimeoutError:
            return None

    def _follow(self) -> bytes | None:
        process = self._guide.acquire(self._process)
        try:
            if process is self._process:
                return process.follow(self._key, None, self._tokens[-1:])
            self._process = process
            weakref.finalize(self, process.forgotten.append, self._key)
            return process.follow(self._key, self._grammar, self._tokens)
        finally:
            process.lock.release()


def _grammar_of(settings: Settings, guide: Guide) -> Grammar:
    source = (settings.grammar or "").removeprefix("\ufeff")
    if settings.json_schema is not None:
        source = f"start: {json_rule(settings.json_schema)}"
    if len(source) > MAX_CHARACTERS:
        raise InputError(f"the schema or grammar is over the limit of {MAX_CHARACTERS:,} characters")
    require_unicode(source)
    return Grammar(source, []) if is_lark_syntax(source) else guide.from_gbnf(source)


def _from_gbnf(tokenizer: Tokenizer, source: str) -> Grammar:
    """A token that GBNF names is text to no rule, and may match several. llguidance has neither, but for stand-ins."""
    nodes = nodes_under(read_gbnf(source, tokenizer))
    references = [node for node in nodes if node.kind == "tokens"]
    if not references:
        return Grammar(as_lark(nodes, {}), [])
    size = len(tokenizer)
    # Only a whole answer may end, whatever names the tokens that end it.
    classes = [(1 << size) - 1 - sum(1 << token for token in tokenizer.end_ids)]
    named = dict.fromkeys(tuple(node.ranges) for node in references)
    if sum(map(len, named)) > _MOST_RANGES:
        raise InputError(f"the grammar names over {_MOST_RANGES} tokens or ranges of them, which is the limit")
    sets = {ranges: reduce(or_, ((2 << min(high, size)) - (1 << low) for low, high in ranges)) for ranges in named}
    for tokens in sets.values():
        unnamed, *others = (part for each in classes for part in (each & ~tokens, each & tokens))
        classes = [unnamed, *filter(None, others)]

    def stand_ins(node: Node) -> list[int]:
        tokens = sets[tuple(node.ranges)]
        if ids := [size + number for number, each in enumerate(classes) if bool(each & tokens) != node.negated]:
            return ids
        raise InputError("the grammar names a token that ends the text; leave it out, since one follows a whole answer")

    # Forced text could be spelled with a named token.
    lark = '%llguidance {"no_forcing": true}\n' + as_lark(nodes, {node: stand_ins(node) for node in references})
    return Grammar(lark, classes)
