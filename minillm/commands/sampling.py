"""The flags that shape an answer, declared once for `run` and `batch`."""

import os
import re
from typing import Annotated, Any, NamedTuple

import typer

from minillm.text.files import read_text

_ESCAPE = re.compile(r"""\\([nrt'"\\]|x[0-7][0-9a-fA-F])""")
_ESCAPE_HELP = r"Read \n, \r, \t, \\, \', \" and \x00 to \x7f in the prompt, --system and --stop as escapes."


class Sampling(NamedTuple):
    max_tokens: Annotated[
        int | None, typer.Option("-n", "--n-predict", min=-1, help="Most tokens to generate. Default: -1, no limit.")
    ] = None
    stop: Annotated[list[str] | None, typer.Option(help="End the answer before this text. May be repeated.")] = None
    escape: Annotated[bool, typer.Option("-e", "--escape", help=_ESCAPE_HELP)] = False
    json_schema: Annotated[
        str | None, typer.Option(help="Answer in JSON that satisfies this schema: a file, or the schema itself.")
    ] = None
    grammar: Annotated[
        str | None, typer.Option(help="Answer in this GBNF or Lark grammar: a file, or the grammar itself.")
    ] = None
    temperature: Annotated[
        float | None, typer.Option("--temp", help="Temperature; 0 takes the likeliest token. Default: 0.8.")
    ] = None
    top_k: Annotated[int | None, typer.Option(help="Keep this many tokens; 0 for all. Default: 40.")] = None
    top_p: Annotated[float | None, typer.Option(help="Keep this much of the probability. Default: 0.95.")] = None
    min_p: Annotated[
        float | None, typer.Option(help="Keep tokens at least this likely, relative to the best. Default: 0.05.")
    ] = None
    repeat_penalty: Annotated[float | None, typer.Option(help="Divides recent tokens' logits. Default: 1.")] = None
    presence_penalty: Annotated[float | None, typer.Option(help="Taken from recent tokens' logits. Default: 0.")] = None
    frequency_penalty: Annotated[float | None, typer.Option(help="The same, for each occurrence. Default: 0.")] = None
    repeat_last_n: Annotated[
        int | None, typer.Option(help="How many tokens count as recent; -1 for all. Default: 64.")
    ] = None
    seed: Annotated[int | None, typer.Option("-s", "--seed", help="Makes the answer repeatable.")] = None

    def typed(self, text: str) -> str:
        """What text from the command line stands for. An unknown escape stays as it is."""
        return _ESCAPE.sub(lambda match: match[0].encode().decode("unicode_escape"), text) if self.escape else text

    def options(self) -> dict[str, Any]:
        """For `Settings.updated`. This reads the schema's or the grammar's file."""
        options = self._asdict() | {"stop": self.stop and [*map(self.typed, self.stop)]}
        options |= {"grammar": _file_or_text(self.grammar, ":"), "json_schema": _file_or_text(self.json_schema, "{")}
        del options["escape"]
        return options


def _file_or_text(value: str | None, mark: str) -> str | None:
    """Every schema or grammar holds `mark`, so a value without it can only be a file's name."""
    if not value:
        return value
    return read_text(value) if mark not in value or os.path.isfile(value) else value


DEFAULTS = Sampling()
