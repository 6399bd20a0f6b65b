"""`minillm bench`: speed, beside the machine's limits."""

import statistics
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from minillm.commands.options import BackendName, CacheType, Context, Device, Draft, GpuLayers, ListDevices
from minillm.commands.tables import as_csv, as_json, markdown
from minillm.commands.terminal import note, show
from minillm.errors import ContextError, InputError

if TYPE_CHECKING:
    from minillm.measure.benchmark import Test
    from minillm.runtime.runtime import Runtime

Row = dict[str, Any]

_LIMIT = "limit: the t/s if this machine did nothing but the multiply-adds (pp), or read the weights and the cache (tg)"


def bench(
    model: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL]", help="Default: a stand-in with TinyLlama's shape and random weights."),
    ] = None,
    n_prompt: Annotated[str, typer.Option("-p", "--n-prompt", help="Prompt lengths; 0 for none.")] = "512",
    n_gen: Annotated[str, typer.Option("-n", "--n-gen", help="Tokens to generate; 0 for none.")] = "128",
    n_depth: Annotated[str, typer.Option("-d", "--n-depth", help="Tokens already in the context.")] = "0",
    threads: Annotated[
        str | None, typer.Option("-t", "--threads", help="CPU threads. Default: the cores available.")
    ] = None,
    repetitions: Annotated[int, typer.Option("-r", "--repetitions", min=1, help="Timed runs of each test.")] = 5,
    output: Annotated[Literal["md", "json", "csv"], typer.Option("-o", "--output", help="The table's format.")] = "md",
    kernels: Annotated[
        bool, typer.Option("--kernels", help="Show each matmul kernel's predicted and real time.")
    ] = False,
    profile: Annotated[bool, typer.Option("--profile", help="Show where a token's time goes.")] = False,
    quant: Annotated[str | None, typer.Option(help="The stand-in's type, such as Q4_K_M. Default: Q4_0.")] = None,
    draft: Draft = None,
    context: Context = None,
    cache_type: CacheType = "f16",
    backend: BackendName = "auto",
    gpu_layers: GpuLayers = None,
    device: Device = None,
    list_devices: ListDevices = False,
) -> None:
    """Measure prompt and generation speed, as llama-bench does, beside this machine's limits.

    Commas in -p, -n, -d and -t sweep them. With a draft, it answers -r questions each of prose and of code, in up to
    -n tokens, with guesses and without.

    \b
    minillm bench
    minillm bench model.gguf -p 128,512 -d 0,2048 -o json
    minillm bench model.gguf -md draft.gguf
    """
    from minillm.measure.benchmark import Test
    from minillm.runtime.options import LoadOptions
    from minillm.runtime.runtime import Runtime
    from minillm.standin import standin

    sizes = [(p, 0) for p in _numbers("-p", n_prompt, 0) if p] + [(0, n) for n in _numbers("-n", n_gen, 0) if n]
    tests = [Test(*size, depth) for depth in _numbers("-d", n_depth, 0) for size in sizes]
    thread_counts = _numbers("-t", threads, 1) if threads is not None else [None]
    if not tests:
        raise typer.BadParameter("-p and -n are both 0")
    if kernels + profile + bool(draft) > 1:
        raise typer.BadParameter("give only one of --kernels, --profile and --model-draft")
    if draft and (any(test.n_depth for test in tests) or not tests[-1].n_gen):
        raise typer.BadParameter("a draft is timed as it writes an answer, so give -n and no -d")
    if model is not None and quant:
        raise typer.BadParameter("--quant chooses the stand-in's type, so it cannot go with a MODEL")
    needed = max(map(sum, tests))
    if context and context < needed:
        raise ContextError(f"the tests need {needed} tokens, but the context is {context}; raise -c")
    if model is None:
        note("No model given: using a stand-in with TinyLlama-1.1B's shape and seeded random weights.")
    source = standin(quant=quant or "Q4_0") if model is None else model

    measure = _kernel_rows if kernels else _profile_rows if profile else _draft_rows if draft else _speed_rows
    rows: list[Row] = []
    for count in thread_counts:
        load = LoadOptions(backend, count, context or needed, device, cache_type=cache_type, gpu_layers=gpu_layers)
        load = load._replace(context=context, draft=draft) if draft else load
        with closing(Runtime(source, load, measuring=True)) as runtime:
            rows += measure(runtime, _possible(runtime, tests), repetitions)
    if output == "md":
        show(markdown([(_readable if kernels or profile or draft else _speed_columns)(row) for row in rows]))
    else:
        show(as_json(rows) if output == "json" else as_csv(rows))
    if any(row.get("limit_ts") for row in rows):
        note(_LIMIT)


def _possible(runtime: "Runtime", tests: "list[Test]") -> "list[Test]":
    """A model that embeds or reranks reads each text whole, and writes nothing."""
    if runtime.purpose == "generation":
        return tests
    if not (prompts := [test for test in tests if test.n_prompt and not test.n_depth]):
        raise InputError(f"this model is for {runtime.purpose}, so only prompts can be timed: give -p, and no -d")
    if prompts != tests:
        note(f"This model is for {runtime.purpose}, so only its prompts are timed, at depth 0.")
    return prompts


def _numbers(flag: str, text: str, least: int) -> list[int]:
    pieces = [piece.strip() for piece in text.split(",")]
    if not all(piece.isdecimal() and len(piece) < 8 and int(piece) >= least for piece in pieces):
        raise typer.BadParameter(
            f"{text!r} is not a list of whole numbers from {least}, such as 64,512", param_hint=flag
        )
    return [int(piece) for piece in pieces]


def _speed_rows(runtime: "Runtime", tests: "list[Test]", repetitions: int) -> Iterator[Row]:
    from minillm.measure.benchmark import time_test
    from minillm.measure.summary import experts_of

    backend, engine, tensors = runtime.backend, runtime.own_runner.engine, runtime.file.gguf.tensors.values()
    note(backend.description)
    types = [weights.type.name for weights in engine.program.matrices]
    parameters, experts = sum(tensor.size for tensor in tensors), experts_of(engine.program, runtime.file.gguf)
    for test in tests:
        seconds, limits, ceiling = time_test(backend, engine, test, repetitions)
        if limits:
            note(f"Limits beside {test}: reads {limits[0] / 1e9:.1f} GB/s, {limits[1] / 1e9:.0f} G multiply-adds/s")
        speeds = [test.tokens / taken for taken in seconds]
        yield {
            "model_filename": str(runtime.file.gguf.path),
            "model_type": f"{runtime.file.gguf.metadata.text('general.architecture')} {statistics.mode(types)}",
            "model_size": sum(tensor.nbytes for tensor in tensors),
            "model_n_params": parameters,
            "model_n_active_params": experts["active_parameters"] if experts else parameters,
            "backends": backend.name,
            "hardware": backend.description,
            "n_batch": engine.batch,
            "n_threads": backend.threads,
            **test._asdict(),
            "test": str(test),
            "test_time": datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ"),
            "avg_ns": round(1e9 * statistics.mean(seconds)),
            "stddev_ns": round(1e9 * _deviation(seconds)),
            "avg_ts": statistics.mean(speeds),
            "stddev_ts": _deviation(speeds),
            "samples_ts": speeds,
            "read_bytes_per_second": limits and limits.bytes_per_second,
            "peak_multiply_adds_per_second": limits and limits.multiply_adds_per_second,
            "limit_ts": ceiling,
            "share_of_limit": ceiling and statistics.mean(speeds) / ceiling,
        }


def _deviation(samples: list[float]) -> float:
    return statistics.stdev(samples) if len(samples) > 1 else 0.0


def _speed_columns(row: Row) -> Row:
    total, active = row["model_n_params"], row["model_n_active_params"]
    return {
        "model": row["model_type"],
        "size": f"{row['model_size'] / 2**20:.2f} MiB",
        "params": f"{total / 1e9:.2f} B" + f" ({active / 1e9:.2f} B active)" * (active < total),
        "backend": row["backends"],
        "threads": row["n_threads"],
        "test": row["test"],
        "t/s": f"{row['avg_ts']:.2f} ± {row['stddev_ts']:.2f}",
        "limit": f"{row['limit_ts']:.1f}" if row["limit_ts"] else "",
        "of limit": f"{row['share_of_limit']:.0%}" if row["limit_ts"] else "",
    }


def _kernel_rows(runtime: "Runtime", tests: "list[Test]", repetitions: int) -> Iterator[Row]:
    from minillm.backends.base import KernelBackend
    from minillm.measure.benchmark import compare_kernels

    backend, engine = runtime.backend.only, runtime.own_runner.engine
    if not isinstance(backend, KernelBackend):
        raise InputError(f"there are no kernels to compare on {runtime.backend.description}")
    counts = [min(test.n_prompt, engine.batch) or 1 for test in tests]
    for row in compare_kernels(backend, engine.program, counts, repetitions):
        yield {"n_threads": backend.threads} | row


def _profile_rows(runtime: "Runtime", tests: "list[Test]", _: int) -> Iterator[Row]:
    from minillm.measure.benchmark import Trial

    for test in tests:
        for row in Trial(runtime.own_runner.engine, test).profile():
            yield {"n_threads": runtime.backend.threads} | row


def _draft_rows(runtime: "Runtime", tests: "list[Test]", repetitions: int) -> Iterator[Row]:
    from minillm.measure.drafting import speculation_rows

    for test in (test for test in tests if test.n_gen):
        yield from speculation_rows(runtime, test.n_gen, repetitions)


def _readable(row: Row) -> Row:
    def text(name: str, value: Any) -> Any:
        if isinstance(value, float):
            return f"{value:.1%}" if name == "share" else f"{value:.2f}x" if name == "ratio" else f"{value:.1f}"
        return "*" if value is True else value or ""

    return {name.replace("_", " "): text(name, value) for name, value in row.items()}
