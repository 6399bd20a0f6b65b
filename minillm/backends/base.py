"""What every backend offers."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

from minillm.backends.spans import Span, StepInputs
from minillm.backends.top_k import Finder, likeliest
from minillm.errors import BackendError, ContextError, InputError
from minillm.picker.cost import Candidate, Shape
from minillm.program import WHOLE_SPAN, Program
from minillm.quant.weights import Floats

REWIND = 256
Outputs = dict[str, Floats]


class State(ABC):
    """One sequence's KV cache and recurrent memory. It grows with use, and is freed when dropped.

    The caller tracks the length. The KV cache is rewound by starting a span at an earlier position. Recurrent memory
    is rewound by `restore`, by its engine's `take_back`, or by starting a span at position 0.

    A sliding-window layer keeps only what is needed to go back REWIND positions, or to about a `pinned` one.
    """

    pinned: Sequence[int] = ()

    def resumable(self, length: int) -> int:
        """The latest position, up to `length`, at which a span can still start."""
        return length

    @abstractmethod
    def snapshot(self) -> Any:
        """A copy of the recurrent memory, which any state of the same engine can restore."""

    @abstractmethod
    def restore(self, snapshot: Any) -> None: ...

    @abstractmethod
    def copy_cache(self, source: Any, length: int) -> None:
        """Take the first `length` positions of another state's KV cache."""


class Engine(ABC):
    """A program bound to buffers and kernels. One thread at a time may use it."""

    reuses_buffers = True  # for several results in turn
    reuses_outputs = False  # what `_run` returns is its own memory
    most_guesses = 0  # in one step

    def __init__(self, program: Program, context: int, batch: int) -> None:
        if context > (positions := program.indices.get("position", context)):
            raise ContextError(f"the model knows {positions} positions, so its context cannot be {context}")
        self.program = program
        self.context = context
        self.full_step = batch  # more tokens than this gain no speed
        self.batch = max(batch, context) if program.pooled else batch  # the most tokens that a step is given
        self.capacity = max(self.batch, WHOLE_SPAN)  # and that it holds, for a span that cannot be cut
        self.inputs = StepInputs(program)

    def run(self, spans: Sequence[Span], keep: bool = True) -> Outputs:
        """Run spans of different sequences together. Each output is an array of their rows, in order.

        Without `keep`, the next step may write over it.
        """
        self._check(spans)
        outputs = self._run(spans)
        return {name: rows.copy() for name, rows in outputs.items()} if keep and self.reuses_outputs else outputs

    def run_gradually(self, spans: Sequence[Span]) -> Generator[float, None, Outputs]:
        """The same, with pauses at which it yields the share that is done. Meanwhile only other engines may run."""
        yield 0
        return self.run(spans)

    def _check(self, spans: Sequence[Span]) -> None:
        tokens, states = 0, set()
        for span in spans:
            tokens += len(span.tokens)
            states.add(id(span.state))
            assert span.start >= 0 and 0 <= span.outputs <= len(span.tokens)
            assert 0 <= span.hidden <= len(span.tokens) and 0 <= span.guesses < len(span.tokens)
            assert not self.program.pooled or (span.outputs and not span.start)
            assert not self.program.run or (span.outputs == len(span.tokens) and span.outputs % self.program.run == 0)
            if span.stop > self.context:
                raise ContextError(f"{span.stop} tokens do not fit in a context of {self.context}")
            self.inputs.check(span)
        assert 0 < tokens <= self.capacity and len(states) == len(spans)

    def step(self, spans: Sequence[Span], keep: bool = True) -> Floats:
        """The same, for a caller that wants only the first output."""
        return next(iter(self.run(spans, keep).values()))

    @abstractmethod
    def _run(self, spans: Sequence[Span]) -> Outputs: ...

    @abstractmethod
    def new_state(self) -> State: ...

    def predicted_seconds(self, most: int) -> list[float]:
        """Of a step, by its number of tokens; or nothing, unless more tokens leave each one's logits as they were."""
        return []

    def take_back(self, state: Any, position: int) -> None:
        """Return the recurrent memory to a position before one of the last step's `guesses`."""
        raise NotImplementedError

    def profile(self, spans: Sequence[Span]) -> dict[str, float]:
        """Run a step, and return the seconds spent in each kind of work."""
        raise InputError("this backend cannot be profiled; choose cpu or vulkan")

    def close(self) -> None:  # noqa: B027
        """Free device memory now. Dropping the engine does so too."""


class TrialEngine(Engine):
    """An engine under test. Each result has a buffer of its own, which is filled with NaN before each step."""

    reuses_buffers = False

    @abstractmethod
    def partials(self) -> Floats | None:
        """(slices, n, m): the last step's partial sums, where the program is one matmul with k split."""


class Limits(NamedTuple):
    """The measured roofline."""

    bytes_per_second: float
    multiply_adds_per_second: float


class Backend(ABC):
    name: str  # "cpu", "vulkan" or "reference"
    description: str  # one line about the hardware
    threads: int = 1
    failure: str | None = None  # why it can never run a step again, such as a lost GPU

    @abstractmethod
    def bind(self, program: Program, context: int) -> Engine: ...

    def bind_beside(self, program: Program, context: int) -> Engine:
        """A second program that serves the model, such as its image encoder."""
        return self.bind(program, context)

    @property
    def only(self) -> "Backend | None":
        """The one backend that does all the work; None where a model is split."""
        return self

    def replacement(self, failed: Engine, error: BackendError) -> Engine | None:
        """An engine to go on with, where there is a fallback."""
        return None

    def logit_finder(self) -> Finder:
        """The quickest way to a row's likeliest tokens."""
        return likeliest

    def measure_limits(self) -> Limits | None:
        return None

    def close(self) -> None:  # noqa: B027
        """End the backend's threads now. Dropping it and its engines does so too."""


class KernelBackend(Backend):
    """A backend whose matmul kernels compete, so that `tune`, `bench` and `selftest` can work on it."""

    family: str  # names the shipped profile: an instruction set, or a class of GPU
    hardware: str  # names the user's profile: the exact processor or device
    identity: str  # changes with whatever could change its speed
    workers: int  # tiles that can run at once: threads, or workgroups
    attention_rounding = 0.0  # the most that a softmax weight errs, as a share of its page's, if they become integers

    @abstractmethod
    def bind_trial(self, program: Program, context: int, force: Candidate | None = None) -> TrialEngine:
        """It may use kernels that failed their checks. `force` replaces the picker for matmuls of its type."""

    @abstractmethod
    def variants(self, type_name: str) -> list[Candidate]:
        """Every matmul kernel that this hardware can run for a fast type, right or wrong. `force` takes any."""

    @abstractmethod
    def candidates(self, type_name: str) -> list[Candidate]:
        """The variants that passed their check against the reference. Only these are picked."""

    @abstractmethod
    def time_matmul(self, shape: Shape, candidates: Sequence[Candidate], rounds: int) -> list[float]:
        """Seconds for each candidate with cold weights, from `rounds` rounds that alternate between them."""

    @abstractmethod
    def measure_limits(self) -> Limits: ...

    @abstractmethod
    def activation_block(self, type_name: str) -> int:
        """How many activations share an int8 scale in this type's matmuls; 0 if they stay floats."""
