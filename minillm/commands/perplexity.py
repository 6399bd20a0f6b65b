"""`minillm perplexity`: score a model on a text, to choose between quants."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from minillm.commands import options as shared
from minillm.commands.terminal import show
from minillm.errors import InputError
from minillm.text.files import read_text


def perplexity(
    model_name: shared.ModelName,
    file: Annotated[Path, typer.Option("-f", "--file", help="The UTF-8 text to score; - for stdin.")],
    base_name: Annotated[
        str | None,
        typer.Option("--base", metavar="MODEL", help="Also report the KL divergence from this model, unadapted."),
    ] = None,
    context: Annotated[int, typer.Option("-c", "--ctx-size", min=8, help="Tokens in a chunk.")] = 512,
    chunks: Annotated[int | None, typer.Option(min=1, help="Score only this many chunks.")] = None,
    output: Annotated[Literal["text", "json"], typer.Option("-o", "--output", help="The format.")] = "text",
    lora: shared.Lora = None,
    threads: shared.Threads = None,
    cache_type: shared.CacheType = "f16",
    backend: shared.BackendName = "auto",
    device: shared.Device = None,
    list_devices: shared.ListDevices = False,
) -> None:
    """Measure how well a model predicts a text.

    The text is cut into chunks and the second half of each is scored, as llama-perplexity does. Lower is better.

    \b
    minillm perplexity model-q4_0.gguf -f wiki.test.raw
    minillm perplexity model-q4_0.gguf -f wiki.test.raw --base model-f16.gguf --chunks 20
    """
    from minillm.measure.perplexity import Estimate, score, split_chunks
    from minillm.runtime.options import LoadOptions
    from minillm.runtime.runtime import Runtime

    text = read_text(file).removesuffix("\n")
    load = LoadOptions(backend, threads, context, device)
    model = Runtime(model_name, load._replace(cache_type=cache_type, lora=shared.adapters(lora)), measuring=True)
    base = None if base_name is None else Runtime(base_name, load, measuring=True)
    for each in (model, base or model):
        each.require("generation")
    pieces = split_chunks(model, text, context, chunks)
    vocabularies = [each.file.gguf.metadata["tokenizer.ggml.tokens"] for each in (model, base or model)]
    if vocabularies[0] != vocabularies[-1]:
        raise InputError("the two models have different vocabularies, so their predictions cannot be compared")
    scores = score(model, pieces, base)
    figures = {name: value for name, value in scores._asdict().items() if isinstance(value, Estimate)}
    if output == "json":
        report: dict[str, float] = {"chunks": scores.chunks, "tokens": scores.tokens}
        for name, (mean, error) in figures.items():
            report |= {name: mean, f"{name}_error": error}
        show(json.dumps(report, indent=2) + "\n")
        return
    labels = {"perplexity": ("Perplexity", ".4f"), "base_perplexity": ("Base perplexity", ".4f")}
    labels |= {"kl_divergence": ("KL divergence", ".6f"), "same_top": ("Same top token", ".2%")}
    show(f"{'Scored':<16} {scores.tokens:,} tokens in {scores.chunks:,} chunks of {context}\n")
    for name, (mean, error) in figures.items():
        label, form = labels[name]
        show(f"{label:<16} {mean:{form}} +/- {error:{form}}\n")
