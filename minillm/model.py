"""A loaded model: the Python interface."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from minillm.arch import build_program, read_spec
from minillm.backends import bind
from minillm.backends.base import Engine
from minillm.errors import ContextError, InputError, ModelError
from minillm.files.gguf import read_gguf
from minillm.files.hub import resolve
from minillm.generation import Generation
from minillm.scheduler import Scheduler
from minillm.session import Runner, Session
from minillm.settings import Options, Settings, file_settings, suppressed_tokens
from minillm.text.stream import TextStream
from minillm.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer
    from typing_extensions import Unpack

    from minillm.text.template import ChatTemplate

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]

# The KV cache grows with use, so this costs nothing up front. It bounds what a model that never stops can take.
DEFAULT_CONTEXT = 16_384


def load(
    source: str | os.PathLike[str],
    *,
    backend: str = "auto",
    threads: int | None = None,
    context: int | None = None,
    device: int | None = None,
    chat_template: str | None = None,
) -> "Model":
    """Load a GGUF file, a model folder, or a Hugging Face name (`user/repo[:QUANT]`).

    `context` is the most tokens in a sequence: by default the model's own up to 16,384, and with 0 all of it.
    `chat_template` is Jinja source that replaces the file's.
    """
    for name, value, least in (("threads", threads, 1), ("context", context, 0), ("device", device, 0)):
        if value is not None and not (isinstance(value, int) and least <= value < 2**31):
            raise InputError(f"{name} must be a whole number from {least} to {2**31 - 1}, not {value!r}")
    if chat_template is not None and not chat_template.strip():
        raise InputError("the chat template is empty")
    return Model(source, backend, threads, context, device, chat_template)


class Model:
    """Made by `load`. Threads may share it, and it pickles as the arguments that loaded it."""

    def __init__(
        self,
        source: str | os.PathLike[str],
        backend: str,
        threads: int | None,
        context: int | None,
        device: int | None,
        chat_template: str | None,
    ) -> None:
        self._file = read_gguf(resolve(source))
        # A hub name means the same on another machine. A relative path does not even in another folder.
        source = os.path.abspath(source) if os.path.exists(source) else os.fspath(source)
        self._arguments = (source, backend, threads, context, device, chat_template)
        spec = read_spec(self._file)
        self.context: int = min(spec.context, DEFAULT_CONTEXT) if context is None else context or spec.context
        if self.context > spec.context:
            warnings.warn(f"the model was trained on a context of {spec.context}; answers decay past it", stacklevel=3)
        program = build_program(spec, self._file, self.context)
        self.tokenizer = Tokenizer.from_metadata(self._file.metadata)
        self.chat_template: str | None = (
            chat_template or self._file.metadata.text("tokenizer.chat_template", "") or None
        )
        if len(self.tokenizer) > (rows := min(program.vocabulary, program.output.width)):
            raise ModelError(f"the model has {len(self.tokenizer)} tokens but weights for {rows}; the file is damaged")
        self._suppressed = suppressed_tokens(self._file.metadata, len(self.tokenizer))
        self._defaults = file_settings(self._file.metadata)
        self._backend, engine = bind(program, self.context, backend, threads=threads, device=device)
        self._runner = Runner(engine)
        self._scheduler = Scheduler(self._runner, self._backend)

    def session(self) -> Session:
        """An empty sequence, for those who want logits."""
        return Session(self._runner)

    def generate(self, prompt: Prompt, **options: "Unpack[Options]") -> Generation:
        """Continue token ids, or text in which control tokens are parsed."""
        return self._start(self._encode(prompt), self._defaults.updated(options))

    def chat(
        self,
        messages: Messages,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        reasoning: bool | None = None,
        **options: "Unpack[Options]",
    ) -> Generation:
        """Answer a conversation. What it shares with the previous prompt and answer is not computed again."""
        settings = self._defaults.updated(options)
        self._template.require(tools=tools, reasoning=reasoning)
        reasoning = settings.allow_reasoning(reasoning)
        return self._start(self._template.encode(messages, tools=tools, reasoning=reasoning), settings)

    def generate_batch(
        self, prompts: Iterable[Prompt], *, parallel: int = 8, **options: "Unpack[Options]"
    ) -> list[Generation]:
        """Finish `generate` for each prompt, with `parallel` of them sharing each step."""
        if isinstance(prompts, str):
            raise InputError("generate_batch takes a list of prompts, not one string")
        return self._finish([self._encode(prompt) for prompt in prompts], self._defaults.updated(options), parallel)

    def chat_batch(
        self,
        conversations: Iterable[Messages],
        *,
        parallel: int = 8,
        reasoning: bool | None = None,
        **options: "Unpack[Options]",
    ) -> list[Generation]:
        """Finish `chat` for each conversation, with `parallel` of them sharing each step."""
        settings = self._defaults.updated(options)
        self._template.require(reasoning=reasoning)
        reasoning = settings.allow_reasoning(reasoning)
        return self._finish(
            [self._template.encode(each, reasoning=reasoning) for each in conversations], settings, parallel
        )

    def close(self) -> None:
        """Free the weights, threads and caches now. Dropping the model does so too."""
        self._scheduler.clear()
        self._runner.close()
        self._backend.close()
        vars(self).pop("_file", None)  # Windows cannot delete or replace a file that is mapped

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, self._arguments

    def __repr__(self) -> str:
        return f"<minillm.Model {self._arguments[0]!r} on {self._backend.name}>"

    @property
    def _engine(self) -> Engine:
        return self._runner.engine

    @cached_property
    def _template(self) -> "ChatTemplate":
        from minillm.text.template import ChatTemplate

        if self.chat_template is None:
            raise InputError("the model has no chat template; give it one, or complete plain text instead")
        return ChatTemplate(self.chat_template, self.tokenizer)

    @cached_property
    def _guide(self) -> "LLTokenizer":
        from minillm.grammar import make_guide

        return make_guide(self.tokenizer)

    def _encode(self, prompt: Prompt) -> list[int]:
        if not isinstance(prompt, str):
            return self._runner.check_tokens(prompt)
        return self.tokenizer.encode(prompt, bos=True, special=True)

    def _room_after(self, prompt: list[int]) -> int:
        if not prompt:
            raise InputError("the prompt is empty")
        room = self._engine.context - len(prompt)
        if room < 1:
            raise ContextError(
                f"the prompt has {len(prompt)} tokens, which leaves no room for an answer in a context of "
                f"{self.context}; shorten it, or raise the context (-c)"
            )
        return room

    def _start(self, prompt: list[int], settings: Settings) -> Generation:
        room = self._room_after(prompt)
        max_tokens = settings.max_tokens if 0 <= settings.max_tokens <= room else room
        settings = replace(settings, max_tokens=max_tokens, logit_bias={**self._suppressed, **settings.logit_bias})
        constraint = None
        if settings.constrained:
            from minillm.grammar import Constraint

            constraint = Constraint(self._guide, settings)
        stream = TextStream(self.tokenizer, settings.stop)
        return Generation(self._scheduler.step, prompt, settings, self.tokenizer, stream, constraint)

    def _finish(self, prompts: list[list[int]], settings: Settings, parallel: int) -> list[Generation]:
        if parallel < 1:
            raise InputError(f"parallel must be at least 1, not {parallel}")
        for prompt in prompts:  # a bad one is refused before any work is done
            self._room_after(prompt)
        started: list[Generation] = []
        running: list[Generation] = []
        while running or len(started) < len(prompts):
            while len(running) < parallel and len(started) < len(prompts):
                started.append(self._start(prompts[len(started)], settings))
                running.append(started[-1])
            self._scheduler.step(running)
            for generation in running:
                if generation._error:
                    raise generation._error
            running = [generation for generation in running if not generation.finish_reason]
        return started
