"""`minillm run`: answer one prompt, or hold a conversation."""

import os
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from minillm.commands import options as shared
from minillm.commands.terminal import show, stream
from minillm.errors import InputError
from minillm.text.files import read_text


def run(
    model_name: shared.ModelName,
    prompt: Annotated[str | None, typer.Option("-p", "--prompt", help="The prompt. Default: stdin.")] = None,
    file: Annotated[Path | None, typer.Option("-f", "--file", help="Read the prompt from a UTF-8 file.")] = None,
    max_tokens: Annotated[
        int, typer.Option("-n", "--n-predict", min=-1, help="Most tokens to generate; -1 for no limit.")
    ] = -1,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")] = False,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    template_file: shared.TemplateFile = None,
    reasoning: shared.Reasoning = "auto",
    print_prompt: Annotated[bool, typer.Option("--print-prompt", help="Print the final prompt and exit.")] = False,
    stop: Annotated[list[str] | None, typer.Option(help="End the answer before this text. May be repeated.")] = None,
    json_schema: Annotated[
        str | None, typer.Option(help="Answer in JSON that satisfies this schema: a file, or the schema itself.")
    ] = None,
    grammar: Annotated[
        str | None, typer.Option(help="Answer in this GBNF or Lark grammar: a file, or the grammar itself.")
    ] = None,
    temp: Annotated[float | None, typer.Option(help="Temperature; 0 takes the likeliest token. Default: 0.8.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Keep this many tokens; 0 for all. Default: 40.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Keep this much of the probability. Default: 0.95.")] = None,
    min_p: Annotated[
        float | None, typer.Option(help="Keep tokens at least this likely, relative to the best. Default: 0.05.")
    ] = None,
    repeat_penalty: Annotated[float | None, typer.Option(help="Divides recent tokens' logits. Default: 1.")] = None,
    presence_penalty: Annotated[
        float | None, typer.Option(help="Taken from recent tokens' logits. Default: 0.")
    ] = None,
    frequency_penalty: Annotated[float | None, typer.Option(help="The same, for each occurrence. Default: 0.")] = None,
    repeat_last_n: Annotated[
        int | None, typer.Option(help="How many tokens count as recent; -1 for all. Default: 64.")
    ] = None,
    seed: Annotated[int | None, typer.Option("-s", "--seed", help="Makes the answer repeatable.")] = None,
    speculate: shared.Speculate = True,
    lora: shared.Lora = None,
    threads: shared.Threads = None,
    context: shared.Context = None,
    cache_type: shared.CacheType = "f16",
    backend: shared.BackendName = "auto",
    device: shared.Device = None,
    list_devices: shared.ListDevices = False,
) -> None:
    """Answer a prompt, or chat.

    The answer goes to stdout, and its speed to stderr. At a terminal with no prompt, a conversation opens. A file's
    own sampling settings replace the defaults below, and flags replace both.

    \b
    minillm run HuggingFaceTB/SmolLM2-135M-Instruct -p "Why is the sky blue?"
    minillm run model.gguf --raw -p "Once upon a time" -n 100 --temp 0
    minillm run model.gguf -f review.txt --json-schema rating.json
    """
    if prompt is not None and file is not None:
        raise typer.BadParameter("give -p or -f, not both")
    interactive = prompt is None and file is None and os.isatty(0)
    if interactive and (raw or print_prompt):
        raise typer.BadParameter("--raw and --print-prompt need a prompt: -p, -f or stdin")
    shapes_chat = system is not None or template_file is not None or reasoning != "auto"
    if raw and shapes_chat:
        raise typer.BadParameter("--system, --chat-template-file and --reasoning do not apply with --raw")

    from minillm.runtime.runtime import Runtime
    from minillm.runtime.settings import Settings

    options: dict = {"max_tokens": max_tokens, "stop": stop, "seed": seed, "speculate": speculate}
    options |= {"temperature": temp, "top_k": top_k, "top_p": top_p, "min_p": min_p, "repeat_last_n": repeat_last_n}
    options |= {"repeat_penalty": repeat_penalty, "presence_penalty": presence_penalty}
    options |= {"frequency_penalty": frequency_penalty, "grammar": _file_or_text(grammar, mark=":")}
    options |= {"json_schema": _file_or_text(json_schema, mark="{")}
    wish = shared.REASONING[reasoning]
    Settings().updated(options).allow_reasoning(wish)  # refuses before the load
    messages = [] if system is None else [{"role": "system", "content": system}]
    text = prompt or ""
    if prompt is None and not interactive:
        # An editor ends a file with a newline, which would change what a raw prompt asks for.
        text = read_text(file or "-").removesuffix("\n")
    if not (text or raw or interactive):
        raise InputError("the prompt is empty; give one with -p, -f or stdin")
    template, adapters = read_text(template_file) if template_file else None, shared.adapters(lora)

    with closing(Runtime(model_name, backend, threads, context, device, template, cache_type, adapters)) as runtime:
        if runtime.chat_template is None and (interactive or shapes_chat):
            raise InputError("the model has no chat template; give --chat-template-file, or only a prompt to continue")
        settings, raw = runtime.defaults.updated(options), raw or runtime.chat_template is None
        thinking = None if raw else runtime.reasoning(wish, settings)
        if interactive:
            from minillm.commands.chat import Chat

            Chat(runtime, messages, thinking, settings).loop()
            return
        messages.append({"role": "user", "content": text})
        if print_prompt:
            show(text if raw else runtime.template.render(messages, reasoning=thinking))
            return
        ids = runtime.encode(text) if raw else runtime.template.encode(messages, reasoning=thinking)
        stream(runtime, request := runtime.request(ids, settings))
        if request.finish_reason == "length" and settings.constrained:
            raise InputError("the structured answer is unfinished; allow more tokens (-n, -c)")


def _file_or_text(value: str | None, mark: str) -> str | None:
    """Every schema or grammar holds `mark`, so a value without it can only be a file's name."""
    if not value:
        return value
    return read_text(value) if mark not in value or os.path.isfile(value) else value
