"""`minillm run`: answer one prompt, or hold a conversation."""

import io
import os
import stat
import warnings
from contextlib import closing, nullcontext, redirect_stderr
from typing import Annotated

import typer

from minillm.commands import options as shared
from minillm.commands.prompts import STDIN, Document, compose, read_document
from minillm.commands.sampling import DEFAULTS, Sampling, with_sampling
from minillm.commands.terminal import note, show
from minillm.errors import InputError
from minillm.text.files import read_text

_PROMPT_HELP = "The question, for scripts: stdin is left unread, and nothing is kept for --continue."
_FILE_HELP = "A UTF-8 file to ask about; - for stdin. With no question, it is the prompt. May be repeated."


@with_sampling
def run(
    model_name: shared.ModelName,
    words: Annotated[
        list[str] | None, typer.Argument(metavar="[PROMPT]", help="The question. It follows any files and piped text.")
    ] = None,
    prompt: Annotated[str | None, typer.Option("-p", "--prompt", help=_PROMPT_HELP)] = None,
    files: Annotated[list[str] | None, typer.Option("-f", "--file", metavar="FILE", help=_FILE_HELP)] = None,
    resume: Annotated[bool, typer.Option("--continue", help="Go on with the last conversation.")] = False,
    quiet: Annotated[bool, typer.Option("-q", "--quiet", help="Print only the answer, and errors.")] = False,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")] = False,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    template_file: shared.TemplateFile = None,
    reasoning: shared.Reasoning = "auto",
    print_prompt: Annotated[bool, typer.Option("--print-prompt", help="Print the final prompt and exit.")] = False,
    sampling: Sampling = DEFAULTS,
    speculate: shared.Speculate = True,
    lora: shared.Lora = None,
    threads: shared.Threads = None,
    context: shared.Context = None,
    cache_type: shared.CacheType = "f16",
    backend: shared.BackendName = "auto",
    gpu_layers: shared.GpuLayers = None,
    device: shared.Device = None,
    list_devices: shared.ListDevices = False,
) -> None:
    """Answer a prompt, or chat.

    The answer goes to stdout, and its speed to stderr. At a terminal with no prompt, a conversation opens. A file's
    own sampling settings replace the defaults below, and flags replace both.

    \b
    minillm run HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"
    minillm run model.gguf -f old.txt -f new.txt "What changed?"
    git diff | minillm run model.gguf "Review this"
    minillm run model.gguf --continue "Shorter, please"
    minillm run model.gguf --raw -p "Once upon a time" -n 100 --temp 0
    minillm run model.gguf -f review.txt --json-schema rating.json
    """
    question = _question(words or [], prompt)
    sources = _sources(files or [], prompt, bool(words))
    interactive = question is None and not sources
    if interactive and (raw or print_prompt):
        raise typer.BadParameter("--raw and --print-prompt need a prompt: PROMPT, -p, -f or stdin")
    shapes_chat = system is not None or template_file is not None or reasoning != "auto" or resume
    if raw and shapes_chat:
        raise typer.BadParameter("--system, --chat-template-file, --reasoning and --continue do not apply with --raw")
    if quiet:
        warnings.simplefilter("ignore")
    elif words and os.path.isfile(words[0]):
        note(f"note: the prompt is the name {words[0]}; to send that file's text, use -f {words[0]}")
    elif STDIN not in sources and str(template_file) != STDIN and _stdin_is_fed():
        note(f"note: {'-f' if prompt is None else '-p'} leaves standard input unread; add -f - to read it")

    from minillm.commands.answers import Answer, Completion
    from minillm.commands.conversation import Conversation, last, remember
    from minillm.runtime.runtime import Runtime
    from minillm.runtime.settings import Settings

    options, wish = sampling.options() | {"speculate": speculate}, shared.REASONING[reasoning]
    Settings().updated(options).allow_reasoning(wish)  # refuses before the load
    conversation = last() if resume else Conversation()
    if system is not None:
        conversation = conversation.with_system(sampling.typed(system))
    template, adapters = read_text(template_file) if template_file else None, shared.adapters(lora)
    with redirect_stderr(io.StringIO()) if quiet else nullcontext():
        runtime = Runtime(model_name, backend, threads, context, device, template, cache_type, adapters, gpu_layers)

    with closing(runtime):
        runtime.require("generation")
        if runtime.chat_template is None and (interactive or shapes_chat):
            raise InputError(
                "the model has no chat template, as is usual for a base model, which only continues text. Give it "
                'some, as in --raw -p "Once upon a time"; or run its Instruct version; or give --chat-template-file'
            )
        settings, raw = runtime.defaults.updated(options), raw or runtime.chat_template is None
        thinking = None if raw else runtime.reasoning(wish, settings)
        if interactive:
            from minillm.commands.chat import Chat

            Chat(runtime, model_name, conversation, settings, wish, quiet).loop()
            return

        documents: list[Document] = []
        for source in sources:
            documents.append(read_document(source, None if print_prompt else runtime, documents))
        text = compose(documents, question and sampling.typed(question))
        if not (text or raw):
            raise InputError("the prompt is empty; give one after the model's name, or with -p, -f or stdin")
        asked = conversation.then("user", text)
        if print_prompt:
            show(text if raw else runtime.template.render(asked.seen, reasoning=thinking))
            return
        if raw:
            answer = Completion(runtime, runtime.request(runtime.encode(text), settings), quiet)
        else:
            answer = Answer(runtime, asked, settings, wish, quiet)
        answer.show()
        if isinstance(answer, Answer) and (words or resume):
            remember(answer.conversation, model_name)
        if answer.request.finish_reason == "length" and settings.constrained:
            raise InputError("the structured answer is unfinished; allow more tokens (-n, -c)")


def _question(words: list[str], prompt: str | None) -> str | None:
    """Words are not joined, or `-f *.txt` would ask about one file and the names of the rest."""
    if len(words) + (prompt is not None) > 1:
        raise typer.BadParameter(
            f"{words[-1]!r} is an argument too many; give one prompt, in quotes, and a -f before each file"
        )
    return words[0] if words else prompt


def _sources(files: list[str], prompt: str | None, has_argument: bool) -> list[str]:
    """What to read, in order. A wrong name is found here, before a model is downloaded."""
    for name in files:
        if name != STDIN and stat.S_ISDIR(os.stat(name).st_mode):
            raise InputError(f"{name} is a folder; give each of its files with a -f of its own")
    if files.count(STDIN) > 1:
        raise typer.BadParameter("standard input can be read only once", param_hint="-f")
    # A script's -p or -f may run in a loop that is reading stdin itself.
    piped = _stdin_is_fed() if has_argument else prompt is None and not files and not os.isatty(0)
    return [*files, STDIN] if piped and STDIN not in files else files


def _stdin_is_fed() -> bool:
    """By a pipe or a file, as against a terminal, the null device or nothing."""
    try:
        return not stat.S_ISCHR(os.fstat(0).st_mode)
    except OSError:
        return False
