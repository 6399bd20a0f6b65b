"""`minillm batch`: answer every line of a file, or every row of a table."""

import csv
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from copy import copy
from functools import partial
from itertools import tee
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from minillm.commands import options as shared
from minillm.commands.batching import Batching
from minillm.commands.terminal import counted, note
from minillm.errors import InputError
from minillm.text.files import read_lines, read_text

if TYPE_CHECKING:
    from minillm.server.batch import Job
    from minillm.server.service import Service

_EMBEDDED_BYTES = 1 << 24  # in a line, which may hold many texts
_IMAGE_BYTES = 1 << 25  # in a line, as in a request to the server
_GREEDY = {"temperature": 0}
_FILE_HELP = "JSON Lines with a request a line, or with -p a table as CSV, TSV or JSON Lines; - for stdin."
_CHOICES_HELP = "Answer each row with the likeliest of these labels, and add its probability."


@shared.with_groups
def batch(
    model_name: shared.ModelName,
    file: Annotated[Path, typer.Option("-f", "--file", help=_FILE_HELP)],
    prompt: Annotated[
        str | None, typer.Option("-p", "--prompt", help="Ask this of each row, with its cell in place of {column}.")
    ] = None,
    choices: Annotated[str | None, typer.Option(metavar="A,B,...", help=_CHOICES_HELP)] = None,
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
    """Answer each row of a table, or each line of a file of requests.

    With -p, the input's rows are written in their order with their answers, as CSV, TSV or JSON Lines by the name of
    -o. Without it, the output has OpenAI's Batch format. A line is then {"custom_id", "url", "body"}, {"prompt": ...}
    or {"messages": [...]}, and the flags are its defaults.

    Run it again to do only what is missing. The exit status is 1 if any row or line failed.

    \b
    minillm batch model.gguf -f reviews.csv -p "Good or bad? {review}" --choices Good,Bad -o labelled.csv
    minillm batch model.gguf -f questions.jsonl -o answers.jsonl --temp 0
    """
    if str(file) != "-":
        file.stat()  # before a long download
    from minillm.runtime.runtime import Runtime
    from minillm.runtime.settings import Settings
    from minillm.server.service import Service

    options, system = sampling.options(), system and sampling.typed(system)
    Settings().updated(options)
    load = loading.options(read_text(template_file) if template_file else None)
    labels = None if choices is None else _labels(choices, options, raw, reasoning)
    name = Path(model_name).name if os.path.exists(model_name) else model_name
    given = Batching(file, output, parallel, quiet, system, raw, load)

    @contextmanager
    def serving() -> Iterator[Service]:
        with closing(Runtime(model_name, load)) as runtime:
            yield Service(runtime, name, shared.REASONING[reasoning], _GREEDY if labels else options)

    if prompt is not None:
        from minillm.commands.batch_table import answer_table

        answer_table(given, serving, sampling.typed(prompt), labels)
    elif labels or {file.suffix.lower(), output.suffix.lower()} & {".csv", ".tsv"}:
        raise InputError('a table needs a prompt that names its columns, such as -p "Summarise: {review}"')
    else:
        with serving() as service:
            _answer_requests(given, service, reasoning)


def _labels(choices: str, options: dict[str, Any], raw: bool, reasoning: str) -> list[str]:
    """They are a row of CSV, so a label in quotation marks may hold a comma."""
    labels = [label.strip() for row in csv.reader(choices.splitlines(), skipinitialspace=True) for label in row]
    if len(labels) < 2:
        raise InputError("--choices needs two labels or more, with commas between them")
    others = {"--json-schema": options["json_schema"], "--grammar": options["grammar"], "--raw": raw}
    for flag, value in (others | {"--reasoning on": reasoning == "on"}).items():
        if value:
            raise InputError(f"--choices cannot be combined with {flag}")
    if any(value is not None and _GREEDY.get(name) != value for name, value in options.items()):
        note("--choices always takes the likeliest label, so the sampling flags have no effect.")
    return labels


def _answer_requests(given: Batching, service: "Service", reasoning: str) -> None:
    from minillm.files.gguf import read_gguf
    from minillm.runtime.identity import content_hash
    from minillm.server.batch import Batch, jobs_of
    from minillm.server.batch_output import open_output
    from minillm.server.batch_resume import Format1, resume

    file, output, parallel, _, system, raw, load = given
    runtime = service.runtime
    longest = runtime.most_characters if runtime.purpose == "generation" else _EMBEDDED_BYTES
    longest += _IMAGE_BYTES if runtime.projector else 0

    def jobs() -> Iterator["Job"]:
        return jobs_of(line for lines, _ in read_lines(file, longest) for line in lines)

    # Resuming reads ahead, to match lines with their answers. A file is opened again, and a pipe's lines are held.
    (lines,) = tee(jobs(), 1)
    ahead = jobs if str(file) != "-" and file.is_file() else partial(copy, lines)
    work, blind = Batch(service, system, raw), given.identify(service)
    run = given.identify(service, mmproj=content_hash(read_gguf(runtime.projector))) if runtime.projector else blind
    others = system, raw, load.chat_template, reasoning, load.lora
    format1 = Format1(runtime.file.gguf.path, runtime.purpose == "generation", dict(service.defaults), others)
    with (
        open_output(output, run, partial(resume, work, ahead, output, run, blind, format1)) as records,
        given.meter(file, "lines") as advance,
    ):
        work.run(lines, parallel, records, advance)
    given.summarise("line", work.answered, work.kept)
    if work.failed:
        failed = counted(work.failed, "line")
        note(f"error: {failed} failed, each with an error record. The first is {work.first_error}")
        raise typer.Exit(1)
