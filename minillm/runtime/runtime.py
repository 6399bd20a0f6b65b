"""A loaded model. The Python interface, the commands and the server all start their requests here."""

import math
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from minillm.arch import read_spec
from minillm.arch.adapters import Adapter
from minillm.arch.prediction import is_head
from minillm.backends import bind
from minillm.errors import ContextError, InputError, ModelError
from minillm.files.gguf import GgufFile, read_gguf
from minillm.hub.conversions import converted_adapter
from minillm.hub.modelfile import read_model
from minillm.hub.projectors import find_projector
from minillm.hub.sources import locate_adapter, resolve
from minillm.program import Program
from minillm.runtime.model_file import ModelFile, Purpose
from minillm.runtime.options import LoadOptions, Source
from minillm.runtime.prompt import Chunk
from minillm.runtime.request import Request
from minillm.runtime.scheduler import Scheduler
from minillm.runtime.sequence import Runner
from minillm.runtime.settings import Settings, file_settings
from minillm.runtime.speculation.controller import LARGEST_STEP, Speculator
from minillm.runtime.speculation.draft_model import DraftModel, require_same_vocabulary
from minillm.runtime.speculation.prediction_head import PredictionHead, find_head, read_head
from minillm.runtime.worker import Worker
from minillm.text.lengths import TokenFloor

if TYPE_CHECKING:
    from minillm.runtime.embedding import Embedder
    from minillm.runtime.grammar import Guide
    from minillm.runtime.vision import Vision
    from minillm.text.chat.template import ChatTemplate

_USES = {
    "generation": "generating text (minillm run, model.chat)",
    "embedding": "embedding texts (minillm embed, model.embed, /v1/embeddings)",
    "reranking": "ranking documents by a query (minillm rerank, model.rerank, /v1/rerank)",
}
_VERBS = {"generation": "generate text", "embedding": "embed", "reranking": "rerank, having no ranking head"}
_FEW_CHARACTERS = 2**17  # are tokenized sooner than a TokenFloor is built, and then an error can give their count
_DROPPED_CHARACTERS = 2**20  # an allowance for those that make no token, as some control characters do


class Runtime:
    def __init__(
        self,
        source: Source,
        options: LoadOptions,
        worker: Worker | None = None,
        *,
        measuring: bool = False,
        scope: str = "python",
    ) -> None:
        """Models that share a `worker` take turns at the cores. Saved prompts are shared only within a `scope`."""
        options.check()
        self.worker, template = worker or Worker(), options.chat_template
        # Adapters and a projector are looked for before a long download.
        located = [(locate_adapter(name), os.fspath(name), scale) for name, scale in options.lora]
        self._mmproj = None if options.mmproj is None else Path(options.mmproj).expanduser().absolute()
        if self._mmproj and not self._mmproj.is_file():
            raise ModelError(f"the projector {options.mmproj} does not exist, or is not a file")
        gguf, modelfile = read_model(path := resolve(source))
        self._path, self._name = path.absolute(), Path(source).name if os.path.isabs(source) else os.fspath(source)
        self._vision: Vision | None = None
        self.modelfile = replace(modelfile, chat_problem="") if template else modelfile
        located = [*((path, str(path), 1.0) for path in modelfile.adapters), *located]
        context = modelfile.context if options.context is None else options.context
        adapters = [_read_adapter(gguf, *each) for each in located]
        self._prompt_scope, self._scales = scope if options.prompt_cache else None, [scale for *_, scale in located]
        self.file = file = ModelFile(gguf, context, template, options.cache_type, adapters, measuring=measuring)
        if file.problems:
            raise file.problems[0]
        # What else to do about a text that is too long.
        self.more_room = ", or raise the context (-c)" * (file.context < file.spec.context)
        self.context, self.tokenizer, self.chat_template = file.context, file.tokenizer, file.chat_template
        try:
            self.defaults = file_settings(file.gguf.metadata).with_defaults(modelfile.options)
            replace(self.defaults, stop=modelfile.stop)  # only to check them
        except InputError as error:
            raise ModelError(f"the model's own parameters cannot be used: {error}") from None
        self._draft = read_draft(file, options.draft)
        self._draft_is_named = options.draft is not None
        layers = 2**31 if options.gpu_layers == -1 else options.gpu_layers
        name, threads, device = options.backend, options.threads, options.device
        self.backend, engine = bind(file.program, self.context, name, threads, device, layers)
        self.purpose, self._generates, self.own_runner = file.purpose, file.spec.causal, Runner(self.backend, engine)
        self._drafter: DraftModel | PredictionHead | None = None
        self._scheduler = None if file.spec.pooling else self._schedule(self.own_runner)
        self._embedder = None
        if file.spec.pooling:
            from minillm.runtime.embedding import Embedder
            from minillm.text.framing import Framer

            framer = Framer(self.tokenizer, gguf.metadata)
            self._embedder = Embedder(self.worker, self.own_runner, framer, file.spec.pooling.labels)
        if self._mmproj:  # one that was asked for is judged at once
            self.vision("--mmproj")

    def _schedule(self, runner: Runner) -> Scheduler:
        """Only on the CPU does a guess leave the logits as they were."""
        speculator, self._finder = None, (self.backend.only or self.backend).logit_finder()
        if predicted := runner.engine.predicted_seconds(LARGEST_STEP):
            if isinstance(self._draft, Program):
                self._drafter = PredictionHead(self._draft, self.backend, runner)
            elif self._draft:
                self._drafter = DraftModel(self._draft, self.backend, runner)
            speculator = Speculator(predicted, self._drafter)
        elif self._draft_is_named:
            warnings.warn("the draft is not used, since only the CPU backend speculates", stacklevel=1)
        self._draft = None
        scheduler = Scheduler(runner, self.worker.parallel, speculator)
        if self._prompt_scope:
            scheduler.slots.keep_on_disk(self.file, self._scales, self._prompt_scope)
        return scheduler

    def require(self, purpose: Purpose) -> None:
        """A decoder that pools can still generate."""
        if purpose != self.purpose and not (purpose == "generation" and self._generates):
            raise InputError(f"this model is for {_USES[self.purpose]}, and cannot {_VERBS[purpose]}")

    def embedder(self, purpose: Purpose) -> "Embedder":
        self.require(purpose)
        assert self._embedder
        return self._embedder

    @property
    def scheduler(self) -> Scheduler:
        if self._scheduler is None:
            self.require("generation")
            with self.own_runner.lock:
                context = self.own_runner.engine.context  # refuses a closed model
                if self._scheduler is None:
                    engine = self.backend.bind(self.file.build(replace(self.file.spec, pooling=None)), context)
                    self._scheduler = self._schedule(Runner(self.backend, engine, self.own_runner))
        return self._scheduler

    @property
    def runner(self) -> Runner:
        """The one that generates."""
        return self.scheduler.runner

    @property
    def failure(self) -> str | None:
        """Why it cannot work: its backend is lost, or its last step failed."""
        return self.backend.failure or (self._scheduler.failure if self._scheduler else None)

    @property
    def projector(self) -> Path | None:
        return self._mmproj or find_projector(self._path)

    def vision(self, subject: str) -> "Vision":
        """The projector is loaded at the first image. `subject` names that, in the refusal of a model with none."""
        if self._vision is None:
            if not (path := self.projector):
                raise InputError(
                    f"{subject} needs a model that sees images, and {self._name} has no projector (mmproj); use a "
                    "vision model. If this is one, `minillm pull` fetches its projector, and --mmproj names a file"
                )
            from minillm.runtime.vision import Vision

            with self.runner.lock:
                if self._vision is None and self.runner.engine:  # which refuses a closed model
                    vision = Vision(path, self.file, self.runner, self.backend)
                    self.scheduler.encode, self._vision = vision.encode, vision
        assert self._vision
        return self._vision

    def close(self) -> None:
        if self._scheduler:
            self._scheduler.slots.close()
            self._scheduler.runner.close()
        if self._vision:
            self._vision.close()
            self._vision = self.scheduler.encode = None
        if isinstance(self._drafter, PredictionHead):
            self._drafter.close()
        elif self._drafter:
            self._drafter.runner.close()
        self.own_runner.close()
        self.backend.close()
        vars(self).pop("_guide", None)  # and so its process
        vars(self).pop("file", None)  # Windows cannot delete or replace a file that is mapped

    @cached_property
    def template(self) -> "ChatTemplate":
        self.require("generation")
        if self.modelfile.chat_problem:
            raise InputError(self.modelfile.chat_problem)
        if self.chat_template is None:
            raise InputError("the model has no chat template; give it one, or complete plain text instead")
        return self._template_of(self.chat_template)

    @cached_property
    def tool_template(self) -> "ChatTemplate":
        """Some files have a second template, for conversations with tools."""
        usual = self.template
        return self._template_of(self.file.tool_template) if self.file.tool_template else usual

    def _template_of(self, source: str) -> "ChatTemplate":
        from minillm.text.chat.template import ChatTemplate

        return ChatTemplate(source, self.tokenizer, self.modelfile.system, self.modelfile.messages)

    @cached_property
    def _guide(self) -> "Guide":
        from minillm.runtime.grammar import Guide

        return Guide(self.tokenizer)

    def encode(self, prompt: str | Sequence[int]) -> list[int]:
        """Token ids, or text in which control tokens are parsed."""
        if not isinstance(prompt, str):
            return self.runner.check_tokens(prompt)
        self.check_length(prompt)
        return self.tokenizer.encode(prompt, bos=True, special=True)

    @cached_property
    def most_characters(self) -> int:
        """No longer text is taken, so a reader may stop one character past this and call `check_length`."""
        longest = max(map(len, self.file.gguf.metadata.texts("tokenizer.ggml.tokens")))
        return self.context * longest + _DROPPED_CHARACTERS

    @cached_property
    def _token_floor(self) -> TokenFloor:
        return TokenFloor(self.tokenizer)

    def check_length(self, *texts: str) -> None:
        """Refuse long text that cannot fit the context, without the time and memory that its tokens would take."""
        if (length := sum(map(len, texts))) > max(self.context, _FEW_CHARACTERS) and (
            length > self.most_characters or self._token_floor.exceeds("".join(texts), self.context)
        ):
            raise ContextError(
                f"the text has more tokens than fit in a context of {self.context}; shorten it{self.more_room}"
            )

    def reasoning(self, wanted: bool | None, settings: Settings) -> bool | None:
        """What to tell the template, for a choice that both it and the settings can honour."""
        self.template.require(reasoning=wanted)
        return settings.allow_reasoning(wanted)

    def request(self, prompt: list[int], settings: Settings, chunks: tuple[Chunk, ...] = ()) -> Request:
        """Nothing is computed until it is streamed, completed or submitted to the worker."""
        room = self.room_after(prompt, settings)
        max_tokens = settings.max_tokens if 0 <= settings.max_tokens <= room else room
        settings = replace(settings, max_tokens=max_tokens, logit_bias={**self.file.suppressed, **settings.logit_bias})
        if not settings.constrained:  # the model's own stop strings are not among `defaults`, as they could cut JSON
            settings = replace(settings, stop=settings.stop or self.modelfile.stop)
            return Request(prompt, settings, self.tokenizer, None, chunks, self._finder)
        from minillm.runtime.grammar import Constraint

        constraint = Constraint(self._guide, settings, prompt)
        return Request(prompt, settings, self.tokenizer, constraint, chunks, self._finder)

    def stream(self, request: Request) -> Iterator[str]:
        """A request's text, computed as it is asked for."""
        while True:
            if not (request.unread or request.finish_reason):
                self.worker.run(self.scheduler, [request], lambda: request.unread or request.finish_reason)
            if not request.unread:
                break
            yield request.unread.popleft()
        if request.error:
            raise request.error

    def completed(self, requests: Iterable[Request], parallel: int) -> Iterator[Request]:
        """Each request as it ends, with `parallel` sharing each step. One is drawn only when there is room for it."""
        if parallel < 1:
            raise InputError(f"parallel must be at least 1, not {parallel}")
        waiting, running = iter(requests), list[Request]()

        def ended() -> list[Request]:
            return [request for request in running if request.finish_reason]

        while running := running + list(islice(waiting, parallel - len(running))):
            self.worker.run(self.scheduler, running, ended)
            done = ended()
            running = [request for request in running if request not in done]
            yield from done

    def room_after(self, prompt: list[int], settings: Settings) -> int:
        """The most tokens that an answer can have. A prompt that leaves none is refused."""
        if not prompt:
            raise InputError("the prompt is empty")
        room = self.runner.engine.context - len(prompt)
        if room < (0 if settings.prompt_logprobs and settings.max_tokens == 0 else 1):
            raise ContextError(
                f"the prompt has {len(prompt)} tokens, which leaves no room for an answer in a context of "
                f"{self.context}; shorten it{self.more_room}"
            )
        return room


def read_draft(model: ModelFile, source: Source | None) -> ModelFile | Program | None:
    """A second model, or a prediction head. With no source, the model's own head if it has one."""
    if source is None:
        return find_head(model)
    if is_head(gguf := read_model(resolve(source))[0]):
        try:
            return read_head(model, gguf)
        except ModelError as error:
            raise ModelError(f"the prediction head {os.fspath(source)} does not fit the model: {error}") from None
    draft = ModelFile(gguf, None, None, "f16")
    if draft.problems:
        raise ModelError(f"the draft {os.fspath(source)} cannot run: {draft.problems[0]}")
    require_same_vocabulary(model, draft, os.fspath(source))
    return draft


def _read_adapter(model: GgufFile, path: Path, name: str, scale: float) -> Adapter:
    if not math.isfinite(scale):
        raise InputError(f"the scale of the adapter {name} must be a finite number, not {scale}")
    if path.is_dir():
        read_spec(model)  # conversion needs a family, and this says why a file has none
        path = converted_adapter(path, model.metadata, name)
    return Adapter(read_gguf(path), name, scale)
