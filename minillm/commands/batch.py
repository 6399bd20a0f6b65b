"""`minillm batch`: answer every line of a file."""

import os
from collections.abc import Iterator
from contextlib import closing
from copy import copy
from functools import partial
from itertools import tee
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from minillm.commands import options as shared
from minillm.commands.terminal import counted, note
from minillm.progress import meter
from minillm.text.files import read_lines, read_text

if TYPE_CHECKING:
    from minillm.server.batch import Job

_EMBEDDED_BYTES = 1 << 24  # in a line, which may hold many texts


@shared.with_groups
def batch(
    model_name: shared.ModelName,
    file: Annotated[Path, typer.Option("-f", "--file", help="JSON Lines, with a request a line; - for stdin.")],
    output: Annotated[
        Path, typer.Option("-o", "--output", dir_okay=False, help="Where the answers go; - for stdout.")
    ] = Path("-"),
    parallel: Annotated[int, typer.Option("-np", "--parallel", min=1, help="Answers that share each step.")] = 8,
    quiet: Annotated[bool, typer.Option("-q", "--quiet", help="Show no progress, and only errors.")] = False,
    raw: Annotated[bool, typer.Option("--raw", help='Continue each "prompt", with no chat template.')] = False,
    system: Annotated[str | None, typer.Option(help="The system message, for lines that have none.")] = None,
    template_file: shared.TemplateFile = None,
    reasoning: shared.Reasoning = "auto",
    sampling: shared.Sampling = shared.SAMPLING,
    loading: shared.Loading = shared.LOADING,
) -> None:
    """Answer each line of a file, in OpenAI's Batch format.

    A line is {"custom_id", "url", "body"}, {"prompt": ...} or {"messages": [...]}, and the flags are its defaults.
    Run it again to do only what is missing. The exit status is 1 if any line failed.

    \b
    minillm batch model.gguf -f questions.jsonl -o answers.jsonl --temp 0
    """
    if str(file) != "-":
        file.stat()  # before a long download
    from minillm.runtime.runtime import Runtime
    from minillm.runtime.settings import Settings
    from minillm.server.batch import Batch, jobs_of
    from minillm.server.batch_identity import identify
    from minillm.server.batch_output import open_output
    from minillm.server.batch_resume import Format1, resume
    from minillm.server.service import Service

    options, system = sampling.options(), system and sampling.typed(system)
    Settings().updated(options)
    load = loading.options(read_text(template_file) if template_file else None)
    with closing(Runtime(model_name, load)) as runtime:
        longest = runtime.most_characters if runtime.purpose == "generation" else _EMBEDDED_BYTES

        def jobs() -> Iterator["Job"]:
            return jobs_of(line for lines, _ in read_lines(file, longest) for line in lines)

        # Resuming reads ahead, to match lines with their answers. A file is opened again, and a pipe's lines are held.
        (lines,) = tee(jobs(), 1)
        ahead = jobs if str(file) != "-" and file.is_file() else partial(copy, lines)
        name = Path(model_name).name if os.path.exists(model_name) else model_name
        service = Service(runtime, name, shared.REASONING[reasoning], options)
        work = Batch(service, system, raw)
        run = identify(service, [scale for _, scale in load.lora], system=[system], raw=raw, cache_type=load.cache_type)
        others = system, raw, load.chat_template, reasoning, load.lora
        format1 = Format1(runtime.file.gguf.path, runtime.purpose == "generation", options, others)
        with (
            open_output(output, run, partial(resume, work, ahead, output, run, format1)) as records,
            meter(file, "lines", shown=not quiet and str(output) != "-") as advance,
        ):
            work.run(lines, parallel, records, advance)
    if not quiet:
        note(f"{counted(work.answered, 'line')} answered{f', and {work.kept:,} kept from before' * bool(work.kept)}.")
    if work.failed:
        failed = counted(work.failed, "line")
        note(f"error: {failed} failed, each with an error record. The first is {work.first_error}")
        raise typer.Exit(1)
