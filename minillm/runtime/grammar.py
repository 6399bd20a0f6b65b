"""Structured output: llguidance says which tokens may come next."""

import threading
from concurrent.futures import ThreadPoolExecutor

import llguidance
import numpy as np
from llguidance.gbnf_to_lark import any_to_lark

from minillm.errors import InputError, ModelError
from minillm.quant.weights import Floats
from minillm.runtime.settings import Settings
from minillm.text.schemas import json_rule
from minillm.text.stream import is_tag
from minillm.text.tokenizer import Tokenizer, require_unicode

# llguidance recurses along a chain of rules or references, and overflowing the stack would end the process. The limit
# bounds the chain, and the stack has room for it. Pages that are never touched cost nothing.
MAX_CHARACTERS = 100_000
_STACK_BYTES = 240 * 2**20
_stack_setting = threading.Lock()


class Constraint:
    """One answer's place in its grammar."""

    def __init__(self, guide: llguidance.LLTokenizer, settings: Settings) -> None:
        self._matcher = _compile(guide, _as_lark(settings))
        self._check()

    def mask(self, logits: Floats) -> Floats:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.where(np.unpackbits(bits, count=len(logits), bitorder="little").view(bool), logits, -np.inf)

    def ends_with(self, token: int) -> bool:
        """Take a token, and say whether nothing can follow it."""
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().splitlines()[0].rpartition("failed to compile JSON schema: ")[2]
            raise InputError(f"the schema or grammar cannot be used: {reason[:300]}")


class _Pieces:
    """A tokenizer as llguidance sees it. The attributes and the call are those that its wrapper reads."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.bos_token_id, self.eos_token_id = tokenizer.bos_id, min(tokenizer.end_ids)
        self.tokens = [tokenizer.piece(token, special=True) for token in range(len(tokenizer))]
        silent = tokenizer.end_ids.union(token for token in tokenizer.control_ids if not is_tag(tokenizer, token))
        self.special_token_ids = sorted(silent)
        self._ids = {piece: token for token, piece in enumerate(self.tokens) if token not in silent}

    def __call__(self, data: bytes) -> list[int]:
        """Tokens that spell exactly the bytes that a grammar forces."""
        ids = self._tokenizer.encode(data.decode(errors="replace"))
        if b"".join(self.tokens[token] for token in ids) == data and self._tokenizer.end_ids.isdisjoint(ids):
            return ids
        # SentencePiece put a space first. Longest match comes close to what it would have made.
        ids = []
        while data:
            size = next((size for size in range(min(len(data), 32), 1, -1) if data[:size] in self._ids), 1)
            ids += [self._ids[data[:size]]] if data[:size] in self._ids else []
            data = data[size:]
        return ids


def make_guide(tokenizer: Tokenizer) -> llguidance.LLTokenizer:
    """The token trie that every constraint on one model shares."""
    if not tokenizer.end_ids:
        raise ModelError("structured output needs a token that ends the text, and this model has none")
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Pieces(tokenizer)), eos_token=sorted(tokenizer.end_ids))


def _compile(guide: llguidance.LLTokenizer, lark: str) -> llguidance.LLMatcher:
    grammar = llguidance.LLMatcher.grammar_from_lark(lark)
    limits = llguidance.LLParserLimits(verbose_errors=False)
    with ThreadPoolExecutor(1) as pool:
        with _stack_setting:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                compiling = pool.submit(llguidance.LLMatcher, guide, grammar, log_level=0, limits=limits)
            finally:
                threading.stack_size(usual)
        return compiling.result()


def _as_lark(settings: Settings) -> str:
    grammar = settings.grammar or ""
    if settings.json_schema is not None:
        grammar = f"start: {json_rule(settings.json_schema)}"
    if len(grammar) > MAX_CHARACTERS:
        raise InputError(f"the schema or grammar is over the limit of {MAX_CHARACTERS:,} characters")
    require_unicode(grammar)
    try:
        return any_to_lark(grammar)
    except Exception as error:  # its GBNF parser raises plain exceptions
        raise InputError(f"the grammar is neither GBNF nor Lark: {str(error)[:300]}") from None
