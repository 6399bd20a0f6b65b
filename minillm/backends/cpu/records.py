"""The plan as the native loops read it. Python fills these records; addresses and counts are all int64."""

from typing import Any

import numpy as np

FLOAT, HALF, LINE = 4, 2, 64  # bytes; the last is a cache line
PAGE = 256  # positions in a page of the KV cache
# A matrix's panels are dealt out to this many parts, far apart. A core reads several streams a third faster than one.
STREAMS = 4
RUN_TOKENS = 12  # tokens whose queries share one pass over the cache
SUMMARY_FLOATS = 16  # room after each partial result of attention, for its peak and sum
SHARE_BYTES = 128  # what threads write is this far apart, so that they never share a cache line
ROWS, SEQUENCES, MATMUL, ATTENTION = range(4)  # kinds of job


def _record(fields: str) -> np.dtype:
    return np.dtype([(name, np.int64) for name in fields.split()])


def words(kind: np.dtype, fields: dict[str, Any]) -> list[int]:
    """A record's words. Fields that are not named are zero."""
    record = dict.fromkeys(kind.names or (), 0) | fields
    assert 8 * len(record) == kind.itemsize, "a field is misspelt"
    return list(record.values())


def make(kind: np.dtype, fields: dict[str, Any]) -> np.ndarray:
    """An array of one record."""
    return np.array(words(kind, fields), np.int64).view(kind)


# A stage's jobs are independent of each other, and each splits into tasks that any thread may take.
STAGE = _record("jobs job_count")
JOB = _record("kind details extent tasks")  # the leader sets tasks at each step
EXTENT = _record("first stop")  # what a job covers in this step: rows, attention's RUNs, or SEQUENCES' SPANs

# ROWS makes its calls in order for each row. SEQUENCES goes through a span's rows in order for each part.
CALLS = _record("calls call_count parts")
CALL = _record("kernel operands")
OPERAND = _record("base stride index")  # the argument for a row is base + stride * index[row]

# choices[n] is the address of the TILE that the picker chose for n tokens.
PRODUCT = _record(
    "out weights inputs out_stride panel_stride panel_bytes input_stride rows blocks "
    "panel_block_bytes input_block_bytes choices"
)
TILE = _record("kernel panels rows tokens task_rows token_block k_blocks lookahead")

# tiles[q] is the address of the TILE for q queries, up to most_queries. scale and cap are the bits of floats.
HEADS = _record(
    "out queries stride kv_heads group head_size padded_size keys_at values_at head_stride window scale cap "
    "tiles most_queries softmax merge pieces"
)

STEP = _record("page_count spans runs lanes scratch scratch_stride partials partials_stride partials_count finished")
SPAN = _record("first_row rows")
RUN = _record("first_row rows position pages")  # up to RUN_TOKENS rows of a span; pages is its table of addresses

TEAM = _record("threads cursors done yield_cpu working stopping stage step")
