"""How well a model predicts a text, by llama-perplexity's method, and how far it is from another model."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from minillm.errors import InputError
from minillm.progress import track
from minillm.quant.weights import Floats
from minillm.runtime.runtime import Runtime
from minillm.runtime.sequence import Sequence

_ROWS = 128  # of logits at a time: with a vocabulary of 262,144, each is a megabyte


class Estimate(NamedTuple):
    mean: float
    error: float  # the standard error


class Scores(NamedTuple):
    chunks: int
    tokens: int  # that were scored
    perplexity: Estimate
    base_perplexity: Estimate | None = None
    kl_divergence: Estimate | None = None  # KL(base || model), in nats a token
    same_top: Estimate | None = None  # the share of positions with the same likeliest token


def split_chunks(model: Runtime, text: str, size: int, limit: int | None) -> list[list[int]]:
    """Whole chunks only. Where the model expects BOS, it takes the place of each one's first token."""
    tokenizer = model.tokenizer
    ids = tokenizer.encode(text, bos=True)
    if len(ids) < size:
        raise InputError(f"the text has {len(ids)} tokens, and one chunk takes {size}; give more text or a smaller -c")
    starts = range(0, len(ids) - size + 1, size)[:limit]
    return [[ids[0 if tokenizer.add_bos else start], *ids[start + 1 : start + size]] for start in starts]


def score(model: Runtime, chunks: list[list[int]], base: Runtime | None = None) -> Scores:
    """Each chunk starts afresh, and only its second half is scored, so that every prediction has some context."""
    losses, base_losses, divergences, agreements = [], [], [], []
    for chunk in track(chunks, "Scoring"):
        base_rows = _predictions(base, chunk) if base else None
        for logs, targets in _predictions(model, chunk):
            losses.append(-logs[np.arange(len(logs)), targets])
            if base_rows:
                base_logs, _ = next(base_rows)
                base_losses.append(-base_logs[np.arange(len(logs)), targets])
                divergences.append((np.exp(base_logs) * (base_logs - logs)).sum(axis=1))
                agreements.append(logs.argmax(axis=1) == base_logs.argmax(axis=1))
    scores = Scores(len(chunks), sum(map(len, losses)), _perplexity(losses))
    if not base:
        return scores
    return scores._replace(
        base_perplexity=_perplexity(base_losses), kl_divergence=_estimate(divergences), same_top=_estimate(agreements)
    )


def _predictions(model: Runtime, chunk: list[int]) -> Iterator[tuple[Floats, list[int]]]:
    """Rows of log-probabilities, with the tokens that they should have predicted."""
    sequence, half, last = Sequence(model.runner), len(chunk) // 2, len(chunk) - 1
    sequence.eval(chunk[:half], all_logits=False)
    for start in range(half, last, _ROWS):
        stop = min(start + _ROWS, last)
        logits = sequence.eval(chunk[start:stop], all_logits=True)
        yield log_softmax(logits[:, : len(model.tokenizer)]), chunk[start + 1 : stop + 1]


def log_softmax(logits: Floats) -> Floats:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def _estimate(parts: list[np.ndarray]) -> Estimate:
    values = np.concatenate(parts).astype(np.float64)
    return Estimate(float(values.mean()), float(values.std(ddof=1)) / math.sqrt(len(values)))


def _perplexity(losses: list[np.ndarray]) -> Estimate:
    mean, error = _estimate(losses)
    value = math.exp(min(mean, 700))  # a float's range
    return Estimate(value, value * error)
