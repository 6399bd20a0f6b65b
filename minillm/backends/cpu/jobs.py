"""How each kind of job splits into tasks, and the loops around the kernels. Numba compiles this."""

from typing import Any

from numba import njit

from minillm import rounding
from minillm.backends.cpu import records
from minillm.backends.cpu.intrinsics import call, copy_bytes, fetch_add, records_of, word
from minillm.backends.cpu.records import ATTENTION, FLOAT, HALF, MATMUL, PAGE, ROWS, RUN_TOKENS, STREAMS, SUMMARY_FLOATS

# No allocation and no exceptions, so the object code needs neither Numba nor Python.
native = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)

calls_at, call_at, span_at, run_at = map(records_of, (records.CALLS, records.CALL, records.SPAN, records.RUN))
product_at, tile_at, heads_at = map(records_of, (records.PRODUCT, records.TILE, records.HEADS))
extent_at = records_of(records.EXTENT)
TASKS_A_THREAD = 4  # enough for a fast thread to relieve a slow one
ceil_div = native(rounding.ceil_div)


@native
def share_start(count: int, shares: int, share: int) -> int:
    """Split `count` evenly. The remainder goes one each to the first shares."""
    return share * (count // shares) + min(share, count % shares)


@native
def count_tasks(job: Any, step: Any, threads: int) -> int:
    extent = extent_at(job.extent, 0)
    count = extent.stop - extent.first
    if count == 0:
        return 0
    if job.kind == MATMUL:
        product = product_at(job.details, 0)
        tile = tile_at(word(product.choices, count), 0)
        return ceil_div(product.rows, tile.task_rows) * ceil_div(count, tile.token_block)
    if job.kind == ATTENTION:
        heads = heads_at(job.details, 0)
        units = count * heads.kv_heads
        # Too few to occupy the threads, as when generating: share out the pages too.
        heads.pieces = step.page_count if units <= step.partials_count else 1
        return units * heads.pieces
    if job.kind == ROWS:
        return min(count, TASKS_A_THREAD * threads)
    return count * calls_at(job.details, 0).parts


@native
def run_task(job: Any, step: Any, task: int, thread: int) -> None:
    extent = extent_at(job.extent, 0)
    if job.kind == MATMUL:
        multiply(product_at(job.details, 0), extent, task)
    elif job.kind == ATTENTION:
        attend(heads_at(job.details, 0), step, extent.first, task, thread)
    else:
        calls = calls_at(job.details, 0)
        if job.kind == ROWS:
            first = extent.first + share_start(extent.stop - extent.first, job.tasks, task)
            stop = extent.first + share_start(extent.stop - extent.first, job.tasks, task + 1)
        else:
            span = span_at(step.spans, task // calls.parts)
            first, stop = span.first_row, span.first_row + span.rows
        for row in range(first, stop):
            for index in range(calls.call_count):
                entry = call_at(calls.calls, index)
                call(entry.kernel, (entry.operands, row, task % calls.parts))


@native
def multiply(product: Any, tokens: Any, task: int) -> None:
    """A block of rows by a block of tokens. Tiles may run past the last row and token, into padding."""
    tile = tile_at(word(product.choices, tokens.stop - tokens.first), 0)
    token_block, row_block = divmod(task, ceil_div(product.rows, tile.task_rows))
    first_row, first_token = row_block * tile.task_rows, tokens.first + token_block * tile.token_block
    for block in range(0, product.blocks, tile.k_blocks):
        blocks = min(tile.k_blocks, product.blocks - block)
        for row in range(first_row, min(first_row + tile.task_rows, product.rows), tile.rows):
            panel = row // tile.rows * tile.panels
            weights = product.weights + panel % STREAMS * product.panel_stride + panel // STREAMS * product.panel_bytes
            weights += block * product.panel_block_bytes
            for token in range(first_token, min(first_token + tile.token_block, tokens.stop), tile.tokens):
                out = product.out + token * product.out_stride + row * FLOAT
                inputs = product.inputs + token * product.input_stride + block * product.input_block_bytes
                strides = product.out_stride, product.panel_stride, product.input_stride, tile.lookahead
                call(tile.kernel, (out, weights, inputs, blocks, *strides, min(block, 1)))


@native
def attend(heads: Any, step: Any, first_run: int, task: int, thread: int) -> None:
    """One KV head against a run's queries, over all its pages or just one."""
    unit, piece = divmod(task, heads.pieces)
    run, head = run_at(step.runs, first_run + unit // heads.kv_heads), unit % heads.kv_heads
    first_page = first_seen(heads, run.position) // PAGE
    stop_page = ceil_div(run.position + run.rows, PAGE)
    split = heads.pieces > 1
    if split and not first_page <= piece < stop_page:
        return

    group_bytes = heads.group * heads.head_size * FLOAT
    first_query = run.first_row * heads.stride + head * group_bytes
    queries = step.scratch + thread * step.scratch_stride
    for row in range(run.rows):
        copy_bytes(queries + row * group_bytes, heads.queries + first_query + row * heads.stride, group_bytes)

    partials = step.partials + (unit if split else thread) * step.partials_stride
    query_floats = heads.padded_size + SUMMARY_FLOATS
    page_floats = (run.rows * heads.group + heads.most_queries) * query_floats
    for page in range(piece if split else first_page, piece + 1 if split else stop_page):
        matrices = word(run.pages, page) + head * heads.head_stride
        results = partials + (page - first_page) * page_floats * FLOAT
        attend_page(heads, run, step.lanes, run.position - page * PAGE, matrices, queries, results)

    # Whichever thread finishes last merges.
    pages = stop_page - first_page
    if split:
        finished = step.finished + unit * records.SHARE_BYTES
        if fetch_add(finished, 1) < pages - 1:
            return
        fetch_add(finished, -pages)
    for query in range(run.rows * heads.group):
        out = heads.out + first_query + query // heads.group * heads.stride
        out += query % heads.group * heads.head_size * FLOAT
        source = partials + query * query_floats * FLOAT
        call(heads.merge, (out, source, pages, page_floats, heads.head_size, heads.padded_size))


@native
def first_seen(heads: Any, position: int) -> int:
    return max(0, position + 1 - heads.window)


@native
def attend_page(heads: Any, run: Any, lanes: int, slot: int, matrices: int, queries: int, results: int) -> None:
    """Scores, softmax and mixed values, a tile of queries at a time. `slot` is the run's position within the page."""
    query_bytes, score_bytes = heads.head_size * FLOAT, PAGE * FLOAT
    result_bytes = (heads.padded_size + SUMMARY_FLOATS) * FLOAT
    key_panel, value_panel = heads.head_size * lanes * HALF, PAGE * lanes * HALF
    scores = queries + (RUN_TOKENS * heads.group + heads.most_queries) * query_bytes
    first, count = 0, run.rows * heads.group
    while first < count:
        passes = ceil_div(count - first, heads.most_queries)  # of equal size, since a narrow tile is a slow one
        tile = tile_at(word(heads.tiles, ceil_div(count - first, passes)), 0)
        stop = min(first + tile.tokens, count)
        seen = max(0, min(PAGE, slot + (stop - 1) // heads.group + 1))
        inputs, out = queries + first * query_bytes, results + first * result_bytes
        for row in range(0, seen, tile.rows):
            keys = matrices + heads.keys_at + row * heads.head_size * HALF
            strides = score_bytes, key_panel, query_bytes, 0
            call(tile.kernel, (scores + row * FLOAT, keys, inputs, heads.head_size, *strides, 0))
        for query in range(first, stop):
            own = slot + query // heads.group
            summary = results + query * result_bytes + heads.padded_size * FLOAT
            visible = first_seen(heads, own), own + 1
            call(
                heads.softmax, (scores + (query - first) * score_bytes, summary, *visible, seen, heads.scale, heads.cap)
            )
        for row in range(0, heads.head_size, tile.rows):
            values = matrices + heads.values_at + row * PAGE * HALF
            strides = result_bytes, value_panel, score_bytes, 0
            call(tile.kernel, (out + row * FLOAT, values, scores, seen, *strides, 0))
        first = stop
