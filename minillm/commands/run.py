"""`minillm run`: answer one prompt, or hold a conversation."""

import io
import os
import re
import stat
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, redirect_stderr
from typing import TYPE_CHECKING, Annotated

import typer

from minillm.commands import options as shared
from minillm.commands.conversation import Conversation, Setup, excerpt
from minillm.commands.conversation_store import ConversationFile, complete_id, find
from minillm.commands.prompts import STDIN, Document, compose, read_document
from minillm.commands.terminal import counted, note, show
from minillm.errors import InputError
from minillm.images.messages import pictures_of, take_pictures
from minillm.text.files import read_text

if TYPE_CHECKING:
    from minillm.runtime.runtime import Runtime

_MODEL_HELP = f"{shared.MODEL_HELP} A conversation that is continued needs none."
_RESUME_HELP = "Go on with this conversation, of those that `minillm conversations` lists."
_PROMPT_HELP = "The question, for scripts: stdin is left unread, and no conversation is started."
_NO_SAVE_HELP = "Store nothing that is asked or answered, and read no saved prompt."
_FILE_HELP = (
    "A UTF-8 file, a PDF or an image to ask about; - for stdin. With no question, it is the prompt. May be repeated."
)


@shared.with_groups
def run(
    invocation: typer.Context,
    model_name: Annotated[
        str | None, typer.Argument(metavar="MODEL", help=_MODEL_HELP, autocompletion=shared.complete_model)
    ] = None,
    words: Annotated[
        list[str] | None, typer.Argument(metavar="[PROMPT]", help="The question. It follows any files and piped text.")
    ] = None,
    prompt: Annotated[str | None, typer.Option("-p", "--prompt", help=_PROMPT_HELP)] = None,
    files: Annotated[list[str] | None, typer.Option("-f", "--file", metavar="FILE", help=_FILE_HELP)] = None,
    latest: Annotated[bool, typer.Option("--continue", help="Go on with the last conversation.")] = False,
    conversation_id: Annotated[
        str | None, typer.Option("--resume", metavar="ID", help=_RESUME_HELP, autocompletion=complete_id)
    ] = None,
    no_save: Annotated[bool, typer.Option("--no-save", help=_NO_SAVE_HELP)] = False,
    quiet: Annotated[bool, typer.Option("-q", "--quiet", help="Show no progress, speed or greeting.")] = False,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")] = False,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    template_file: shared.TemplateFile = None,
    reasoning: shared.Reasoning = "auto",
    print_prompt: Annotated[bool, typer.Option("--print-prompt", help="Print the final prompt and exit.")] = False,
    sampling: shared.Sampling = shared.SAMPLING,
    speculate: shared.Speculate = True,
    loading: shared.Loading = shared.LOADING,
) -> None:
    """Answer a prompt, or chat.

    The answer goes to stdout, and its speed to stderr. At a terminal with no prompt, a conversation opens. A file's
    own sampling settings replace the defaults below, and flags replace both.

    \b
    minillm run HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"
    minillm run model.gguf -f old.txt -f new.txt "What changed?"
    minillm run HuggingFaceTB/SmolVLM-256M-Instruct -f photo.jpg "What is this?"
    git diff | minillm run model.gguf "Review this"
    minillm run --continue "Shorter, please"
    minillm run model.gguf --raw -p "Once upon a time" -n 100 --temp 0
    minillm run model.gguf -f review.txt --json-schema rating.json
    """
    resume = latest or conversation_id is not None
    if model_name is None and not resume:
        raise typer.BadParameter("name a model, or go on with a conversation by --continue", param_hint="MODEL")
    if resume and model_name and not words and prompt is None and _is_question(model_name, invocation.obj):
        words, model_name = [model_name], None
    question = _question(words or [], prompt)
    sources = _sources(files or [], prompt, bool(words))
    interactive = question is None and not sources
    if interactive and (raw or print_prompt):
        raise typer.BadParameter("--raw and --print-prompt need a prompt: PROMPT, -p, -f or stdin")
    shapes_chat = system is not None or template_file is not None or reasoning != "auto" or resume
    if raw and shapes_chat:
        raise typer.BadParameter("--system, --chat-template-file, --reasoning and --continue do not apply with --raw")
    if words and os.path.isfile(words[0]):
        raise InputError(f"{words[0]} names a file; to send the file, use -f {words[0]}; to send the name, use -p")
    if STDIN not in sources and str(template_file) != STDIN and _stdin_is_fed():
        note(f"note: {'-f' if prompt is None else '-p'} leaves standard input unread; add -f - to read it")

    from minillm.commands.answers import Answer, Completion
    from minillm.hub.sources import full_name
    from minillm.runtime.prompt_store import RUN
    from minillm.runtime.runtime import Runtime
    from minillm.runtime.settings import Settings

    options, wanted = sampling.options() | {"speculate": speculate}, shared.REASONING[reasoning]
    Settings().updated(options).allow_reasoning(wanted)  # refuses before the load
    file = ConversationFile(one_off=not interactive)
    conversation, earlier = file.open(find(conversation_id)) if resume else (Conversation(), Setup(""))
    if resume and not interactive:
        _check_follow_up(conversation, file.path.stem, quiet or print_prompt)
    if system is not None:
        conversation = conversation.with_system(sampling.typed(system))
    template = read_text(template_file) if template_file else None
    if model_name is None:
        if not (model_name := earlier.model):
            raise InputError(f"{file.path} does not name its model; give one, as in: minillm run MODEL --continue")
        template = earlier.chat_template if template is None else template
        context = earlier.context if loading.context is None else loading.context
        loading = loading._replace(lora=loading.lora or [*earlier.lora], context=context)
        loading = loading._replace(mmproj=loading.mmproj or earlier.mmproj)
    # A script's -p or pipe leaves no text on disk.
    saves = not no_save and (interactive or resume or bool(words and not raw) or bool({*sources} - {STDIN}))
    load = loading.options(template)._replace(prompt_cache=saves)
    with _without_progress() if quiet else nullcontext():
        runtime = Runtime(model_name, load, scope=RUN)

    with closing(runtime):
        runtime.require("generation")
        if runtime.chat_template is None and (interactive or shapes_chat):
            raise InputError(
                "the model has no chat template, as is usual for a base model, which only continues text. Give it "
                'some, as in --raw -p "Once upon a time"; or run its Instruct version; or give --chat-template-file'
            )
        settings, raw = runtime.defaults.updated(options), raw or runtime.chat_template is None
        thinking = None if raw else runtime.reasoning(wanted, settings)
        adapters = [f"{full_name(name)}:{scale}" for name, scale in load.lora]
        setup = Setup(
            full_name(model_name), adapters, load.context, template, str(runtime.projector) if load.mmproj else None
        )
        if interactive:
            from minillm.commands.chat import Chat

            Chat(runtime, setup, conversation, None if no_save else file, settings, wanted, quiet).loop()
            return

        documents: list[Document] = []
        for path in sources:
            documents.append(read_document(path, None if print_prompt else runtime, documents))
        content = compose(documents, question and sampling.typed(question))
        if not (content or raw):
            raise InputError("the prompt is empty; give one after the model's name, or with -p, -f or stdin")
        asked = conversation.then("user", content)
        if raw and not isinstance(content, str):
            name = pictures_of(content)[0].name
            runtime.vision(name)
            raise InputError(f"{name} needs a chat template, to give it its place; use one, and leave out --raw")
        if print_prompt:
            show(str(content) if raw else _rendered(runtime, asked, thinking))
            return
        if raw:
            answer = Completion(runtime, runtime.request(runtime.encode(str(content)), settings), quiet)
        else:
            answer = Answer(runtime, asked, settings, wanted, quiet)
        if saves and documents and question:
            answer.request.question_tokens = len(runtime.tokenizer.encode(sampling.typed(question)))
        if isinstance(answer, Answer) and (words or resume) and not no_save:
            answer.show_and_keep(lambda answered: file.save(answered, setup, runtime.scheduler.slots.settle))
        else:
            answer.show()
        if file.failure and resume:
            raise InputError(f"this exchange was not added to the conversation: {file.failure}")
        if file.failure:
            note(f"warning: --continue will not have this question: {file.failure}")
        if answer.request.finish_reason == "length" and settings.constrained:
            raise InputError("the structured answer is unfinished; allow more tokens (-n, -c)")
        if resume and answer.out_of_context():
            raise typer.Exit(1)  # the answer is cut short, and has said so


def _rendered(runtime: "Runtime", asked: Conversation, reasoning: bool | None) -> str:
    """Each image appears as the template's placeholder."""
    messages, pictures = take_pictures(asked.seen)
    placeholder = runtime.vision(pictures[0].name).placeholder if pictures else ""
    return runtime.template.render(messages, reasoning=reasoning, placeholder=placeholder)


@contextmanager
def _without_progress() -> Iterator[None]:
    """Warnings are still shown, since they may bear on the answer."""
    with redirect_stderr(io.StringIO()), warnings.catch_warnings(record=True) as caught:
        yield
    for warning in caught:
        note(f"warning: {warning.message}")


def _is_question(word: str, arguments: list[str]) -> bool:
    """Of a lone argument, as in `--continue "Shorter"`. Before that flag it is the model, as a path is anywhere."""
    from minillm.hub.library import downloaded

    flag = next(at for at, each in enumerate(arguments) if each.partition("=")[0] in ("--continue", "--resume"))
    if word not in arguments[flag:] or os.path.exists(word) or re.fullmatch(r"\S*/\S+|\S+\.gguf|ollama:\S+", word):
        return False
    part = re.compile(rf"\b{re.escape(word)}", re.IGNORECASE)  # "no" and "2" are in many names, and mean none
    if len(word) > 2 and (models := [model for model in downloaded() if part.search(model.name)]):
        raise typer.BadParameter(
            f"{word!r} may be a question or the model {models[0].name}; "
            f"put a model before {arguments[flag]}, or give a question with -p"
        )
    return True


def _check_follow_up(conversation: Conversation, conversation_id: str, quiet: bool) -> None:
    if not (questions := conversation.questions):
        raise InputError(f"the conversation {conversation_id} has no exchange to follow up; start a new one")
    if not quiet:
        last = excerpt(conversation.turns[questions[-1]])
        note(f"Continuing {conversation_id}, after {counted(len(questions), 'exchange')} ending: > {last}")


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
