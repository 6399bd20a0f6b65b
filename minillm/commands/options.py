"""Arguments and options that several commands share."""

import functools
import inspect
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

import typer

from minillm.commands.terminal import show
from minillm.text.files import read_text

if TYPE_CHECKING:
    from minillm.runtime.options import LoadOptions
_ESCAPE = re.compile(r"""\\([nrt'"\\]|x[0-7][0-9a-fA-F])""")
_ESCAPE_HELP = r"Read \n, \r, \t, \\, \', \" and \x00 to \x7f in the prompt, --system and --stop as escapes."


def _list_devices(wanted: bool) -> None:
    if wanted:
        from minillm.backends.vulkan import find_devices

        show("".join(f"{device}\n" for device in find_devices()))
        raise typer.Exit


def complete_model(incomplete: str) -> list[str]:
    """For the shell. With nothing to offer, it completes a file's name."""
    from minillm.hub.library import downloaded

    stems = [model.stem for model in downloaded() if model.origin != "folder"]
    short = [stem.rpartition("/")[2] for stem in stems] * bool(incomplete)
    names = (next((name for name in (each, each.lower()) if name.startswith(incomplete)), "") for each in stems + short)
    return sorted(set(filter(None, names)))


MODEL_HELP = "A GGUF file, a model folder, a Hugging Face user/repo[:QUANT], or part of a name in `minillm list`."
ModelName = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP, autocompletion=complete_model)]
_LORA_HELP = (
    "A LoRA adapter: a GGUF file, a PEFT folder or a Hugging Face name, at scale 1 by default. May be repeated."
)
Lora = Annotated[list[str] | None, typer.Option("--lora", metavar="FILE[:SCALE]", help=_LORA_HELP)]
Threads = Annotated[
    int | None, typer.Option("-t", "--threads", min=1, help="CPU threads. Default: the physical cores available.")
]
_CONTEXT_HELP = "Most tokens in a sequence; 0 for the model's own. Default: that, up to 16,384."
Context = Annotated[int | None, typer.Option("-c", "--ctx-size", min=0, help=_CONTEXT_HELP)]
CacheType = Annotated[
    Literal["f16", "q8_0"], typer.Option("--cache-type", help="The KV cache's precision. q8_0 halves its memory.")
]
BackendName = Annotated[
    Literal["auto", "cpu", "vulkan", "reference"],
    typer.Option("--backend", help="auto takes a GPU where it measures faster than the CPU. reference is slow NumPy."),
]
_LAYERS_HELP = "How many layers run on the GPU, and the rest on the CPU; -1 for all. Default: as many as fit."
GpuLayers = Annotated[int | None, typer.Option("-ngl", "--gpu-layers", "--n-gpu-layers", min=-1, help=_LAYERS_HELP)]
Device = Annotated[int | None, typer.Option("--device", min=0, help="The Vulkan device's number.")]
ListDevices = Annotated[
    bool, typer.Option("--list-devices", callback=_list_devices, is_eager=True, help="List the devices and exit.")
]
TemplateFile = Annotated[
    Path | None, typer.Option("--chat-template-file", help="A Jinja chat template to use in place of the model's.")
]
Reasoning = Annotated[
    Literal["auto", "on", "off"], typer.Option("--reasoning", help="Whether a model that can think does so first.")
]
Speculate = Annotated[
    bool, typer.Option(help="Check several guessed tokens a step where that pays. The text is the same either way.")
]

_DRAFT_HELP = "A smaller model of the same family, or a prediction head. Its guesses never change the answer."
Draft = Annotated[
    str | None, typer.Option("-md", "--model-draft", metavar="MODEL", help=_DRAFT_HELP, autocompletion=complete_model)
]

_MMPROJ_HELP = "The projector that lets the model see images. Default: the one that came with it."
Mmproj = Annotated[str | None, typer.Option("--mmproj", metavar="FILE", help=_MMPROJ_HELP)]

REASONING = {"auto": None, "on": True, "off": False}


class Loading(NamedTuple):
    lora: Lora = None
    draft: Draft = None
    mmproj: Mmproj = None
    threads: Threads = None
    context: Context = None
    cache_type: CacheType = "f16"
    backend: BackendName = "auto"
    gpu_layers: GpuLayers = None
    device: Device = None
    list_devices: ListDevices = False

    def options(self, chat_template: str | None) -> "LoadOptions":
        from minillm.runtime.options import LoadOptions

        given: dict[str, Any] = self._asdict() | {"lora": adapters(self.lora), "chat_template": chat_template}
        return LoadOptions(**{name: given[name] for name in LoadOptions._fields if name in given})


LOADING = Loading()


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Where a command has a NamedTuple of flags, such as `loading: Loading = LOADING`, Typer sees each of them."""
    own = inspect.signature(command).parameters
    groups = {name: each.annotation for name, each in own.items() if hasattr(each.default, "_fields")}

    @functools.wraps(command)
    def spread(**given: Any) -> None:
        command(**{name: group(*map(given.pop, group._fields)) for name, group in groups.items()}, **given)

    flags = (inspect.signature(groups[name]).parameters.values() if name in groups else [own[name]] for name in own)
    spread.__signature__ = signature = inspect.Signature([flag for each in flags for flag in each])  # type: ignore[attr-defined]
    spread.__annotations__ = {name: each.annotation for name, each in signature.parameters.items()}
    return spread


def adapters(lora: list[str] | None) -> list[tuple[str, float]]:
    return [_name_and_scale(text) for text in lora or []]


def _name_and_scale(text: str) -> tuple[str, float]:
    """A colon may also follow a drive's letter, or come before a quant."""
    name, _, scale = text.rpartition(":")
    if not name or os.path.exists(text):
        return text, 1.0
    try:
        return name, float(scale)
    except ValueError:
        if os.path.isfile(name):
            raise typer.BadParameter(f"the scale in {text} must be a number such as 0.5", param_hint="--lora") from None
        return text, 1.0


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


SAMPLING = Sampling()
