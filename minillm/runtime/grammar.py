"""Structured output: llguidance, in a process of its own, says which tokens may come next."""

import json
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import suppress
from functools import lru_cache, partial, reduce
from itertools import count
from operator import or_
from typing import Any, NamedTuple

import numpy as np
from llguidance.gbnf_to_lark import is_lark_syntax

from minillm.errors import AnswerError, BackendError, InputError, ModelError
from minillm.quant.weights import Floats
from minillm.runtime import matching
from minillm.runtime.settings import Settings
from minillm.text.chat.stream import is_tag
from minillm.text.chat.structure import Structure, Value
from minillm.text.grammar.gbnf import Node, read_gbnf
from minillm.text.grammar.lexemes import as_lark, nodes_under
from minillm.text.grammar.schemas import ESCAPED_LETTERS, PLAIN_LETTERS
from minillm.text.tokenizer import Tokenizer, require_unicode

MAX_CHARACTERS = 100_000
_PATIENCE = 0.1  # seconds that one grammar may hold a process, before the others move to a new one
_MOST_RANGES = matching.CLASS_IDS // 2 - 1  # each can make two more classes
_BEGUN_ESCAPE = re.compile(r"(?<!\\)\\u0{0,2}[017]?\|[0-9a-fA-F]\Z")  # with a bar before the digit that would follow
_OUT_OF_TIME = 1 if sys.platform == "win32" else -signal.SIGPROF  # the status of a process that its timer ended
_keys = count()


class Grammar(NamedTuple):
    lark: str
    classes: list[int]  # the tokens that each class id stands for, a bit for each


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
        self._has_checked = False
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
        kind, value = self._exchange(pickle.dumps(("follow", key, grammar and tuple(grammar), tokens, forgotten)))
        self._busy_since = None
        if kind == "mask":
            return value
        self._require_no_crash()
        slow = f"it takes over {matching.SECONDS:g} s to compile, or to find the tokens that may come next; simplify it"
        reason = value.splitlines()[0].rpartition("failed to compile JSON schema: ")[2] if value else slow
        raise InputError(f"the schema or grammar cannot be used: {reason[:300]}")

    def check(self, values: list[Value]) -> None:
        # The first imports a library, which a new process would have to do as well.
        self._busy_since, self._has_checked = time.monotonic() + matching.SECONDS * (not self._has_checked), True
        kind, misses = self._exchange(
            pickle.dumps(("check", [(json.dumps(each.schema), each.text) for each in values]))
        )
        self._busy_since = None
        if kind != "misses":
            self._require_no_crash()
            raise AnswerError(f"the answer cannot be checked against its schema in {matching.SECONDS:g} s; simplify it")
        for value, miss in zip(values, misses, strict=True):
            if miss:
                raise AnswerError(f"{value.what} does not fit its schema: {miss}")

    def _require_no_crash(self) -> None:
        """A process that was killed or failed says nothing about how slow the schema is."""
        if (status := self._child.returncode) not in (None, _OUT_OF_TIME):
            raise BackendError(f"the process that follows schemas and grammars ended unexpectedly (status {status})")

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
        self._owner, self.tokenizer = os.getpid(), tokenizer
        self._escape = pieces.index(rb"\u") if rb"\u" in pieces else None
        # The tokens that start a character beyond ASCII, but for those that models learn from wrongly decoded text.
        garbled = ("\ufffd".encode()[:2], "Ã".encode())
        self._letters = np.flatnonzero([piece >= b"\xc2" and not piece.startswith(garbled) for piece in pieces])

    def needs_escapes(self, prompt: Sequence[int]) -> bool:
        r"""Whether JSON must let the model spell é as \u00e9.

        Small models misspell the escapes that they make up, so they do better without. But they copy a prompt's well.
        And where the backslash is a token of its own, it is written before anything shows what it is to escape.
        """
        return self._escape is None or bool(re.search(r"\\u[0-9a-fA-F]{4}", self.tokenizer.decode(prompt)))

    def favour_letters(self, masked: Floats, logits: Floats) -> None:
        r"""A model that is refused \u wanted a character beyond ASCII, so the best of those takes its place."""
        if masked[self._escape] > -np.inf:
            return
        if -np.inf < (best := masked[self._letters].max(initial=-np.inf)) < logits[self._escape]:
            masked[self._letters] += logits[self._escape] - best

    def require_own_process(self) -> None:
        """A fork copies none of the threads, and shares the pipes with the process that it was made from."""
        if os.getpid() != self._owner:
            raise InputError(
                "a model inherited by fork cannot give structured output; load it in the worker, or start workers "
                "with spawn"
            )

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


class _Parse:
    """One answer's place in one grammar. `mask` holds the tokens that may come next, a bit for each."""

    def __init__(self, guide: Guide, grammar: Grammar) -> None:
        self._guide, self._key, self._grammar = guide, next(_keys), grammar
        self._process: _Process | None = None
        self.tokens: list[int] = []
        self.mask: futures.Future[bytes | None] = guide.threads.submit(self._follow)
        self.mask.result()

    def allows(self, token: int) -> bool:
        return bool((bits := self.mask.result()) and bits[token // 8] >> token % 8 & 1)

    def take(self, token: int) -> None:
        self.mask.result()
        self.tokens.append(token)
        self.mask = self._guide.threads.submit(self._follow)

    def _follow(self) -> bytes | None:
        process = self._guide.acquire(self._process)
        try:
            if process is self._process:
                return process.follow(self._key, None, self.tokens[-1:])
            self._process = process
            weakref.finalize(self, process.forgotten.append, self._key)
            return process.follow(self._key, self._grammar, self.tokens)
        finally:
            process.lock.release()


class Constraint:
    """Holds one answer to its grammar, and checks it at its end."""

    def __init__(self, guide: Guide, settings: Settings, prompt: Sequence[int] = ()) -> None:
        guide.require_own_process()
        self._guide, schema = guide, settings.json_schema
        self._structure = structure = settings.structure or (None if schema is None else Structure(schema))
        self._checked: futures.Future[None] | None = None
        self._escaped_letters = False
        try:
            sources = structure.grammars() if structure else [(settings.grammar or "").removeprefix("\ufeff")]
            self._plain_letters = PLAIN_LETTERS in sources[0]
            self._escaped_letters = self._plain_letters and guide.needs_escapes(prompt)
            # A second is for the answer with no call, while the model may still choose that.
            self._parses = [*map(self._parse, sources)]
        except InputError as error:
            raise (structure.blame(error, self._parse) if structure else error) from None

    def _parse(self, source: str) -> _Parse:
        if len(source) > MAX_CHARACTERS:
            raise InputError(f"the schema or grammar is over the limit of {MAX_CHARACTERS:,} characters")
        require_unicode(source)
        source = source.replace(PLAIN_LETTERS, ESCAPED_LETTERS) if self._escaped_letters else source
        return _Parse(self._guide, Grammar(source, []) if is_lark_syntax(source) else self._guide.from_gbnf(source))

    def choose(self, logits: Floats, sample: Callable[[Floats], int]) -> int:
        """Between a call and JSON the model decides with no mask. If it wants prose, it wants to answer."""
        self._end_choice_if_made()
        if len(self._parses) > 1:
            if self._parses[0].allows(wanted := sample(logits)):
                return wanted
            # White space, or the same text divided otherwise, is no wish for prose.
            token = sample(self.mask(logits))
            first, second = (self._guide.tokenizer.piece(each, special=True) for each in (wanted, token))
            if second.startswith(first.strip()) or first.strip().startswith(second):
                return token
            del self._parses[0]
        return sample(self.mask(logits))

    def _end_choice_if_made(self) -> None:
        """A token that begins a call is an error to the answer's own grammar."""
        self._parses[1:] = [parse for parse in self._parses[1:] if not parse.mask.exception()]

    def mask(self, logits: Floats) -> Floats:
        self._guide.require_own_process()
        bits = np.frombuffer(self._parses[0].mask.result() or b"", np.uint8)
        masked = np.where(np.unpackbits(bits, count=len(logits), bitorder="little").view(bool), logits, -np.inf)
        if self._escaped_letters:
            self._refuse_bent_escape(masked, int(logits.argmax()))
        elif self._plain_letters:
            self._guide.favour_letters(masked, logits)
        return masked

    def _refuse_bent_escape(self, masked: Floats, wanted: int) -> None:
        """Under a pattern, llguidance lets only control characters be escaped, whatever it is told."""
        decode = self._guide.tokenizer.decode
        last = self._parses[0].tokens[-8:]
        if masked[wanted] == -np.inf and _BEGUN_ESCAPE.search(decode(last) + "|" + decode([wanted])[:1]):
            raise InputError(
                r"the model began a \u escape that a pattern of the JSON schema cannot follow; leave the pattern out, "
                "or write the prompt's accents as they are (in Python, json.dumps with ensure_ascii=False)"
            )

    def take(self, token: int) -> None:
        """Start on the mask that follows a token."""
        self._guide.require_own_process()
        self._end_choice_if_made()
        for parse in self._parses:
            parse.take(token)

    def check(self, text: str) -> bool:
        """Start to check the finished text. False if there is no schema, or if that has been done."""
        if self._checked or not self._structure:
            return False
        self._checked = self._guide.threads.submit(self._check, self._structure, text)
        return True

    def _check(self, structure: Structure, text: str) -> None:
        if values := structure.values(text):
            process = self._guide.acquire(None)
            try:
                process.check(values)
            finally:
                process.lock.release()

    def ended(self, seconds: float) -> bool | None:
        """Whether nothing can follow the last token; None if that, or the check, is not done after so long."""
        self._guide.require_own_process()
        try:
            if self._checked:
                self._checked.result(seconds)
                return True
            for parse in self._parses[1:]:
                parse.mask.exception(seconds)
            return self._parses[0].mask.result(seconds) is None
        except futures.TimeoutError:
            return None


def _from_gbnf(tokenizer: Tokenizer, source: str) -> Grammar:
    """A token that GBNF names is text to no rule, and may match several. llguidance has neither, but for class ids."""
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

    def class_ids(node: Node) -> list[int]:
        tokens = sets[tuple(node.ranges)]
        if ids := [size + number for number, each in enumerate(classes) if bool(each & tokens) != node.negated]:
            return ids
        raise InputError("the grammar names a token that ends the text; leave it out, since one follows a whole answer")

    # Forced text could be spelled with a named token.
    lark = '%llguidance {"no_forcing": true}\n' + as_lark(nodes, {node: class_ids(node) for node in references})
    return Grammar(lark, classes)
