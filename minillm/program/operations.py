"""The few operations that a forward pass is made of.

An operation is also its result: a float32 matrix with one row a token and `width` columns, never changed afterwards.
`backends/reference.py` defines what each one means. Constructors check every shape, because kernels do not.
"""

from dataclasses import dataclass, field
from math import prod
from typing import Any, ClassVar, Literal

from typing_extensions import dataclass_transform

from minillm.errors import ModelError
from minillm.program.rotation import Rotation
from minillm.quant.weights import Floats, Weights

# gelu is the tanh form, and relu2 the square of ReLU
Activation = Literal["identity", "silu", "gelu", "sigmoid", "quick_gelu", "exact_gelu", "tanh", "relu2"]
Pooling = Literal["mean", "first", "last", "joined"]  # the last puts rows side by side
Gating = Literal["softmax", "sigmoid"]
CacheType = Literal["f16", "q8_0"]
WHOLE_SPAN = 320  # so many tokens fit in a step of any engine, since a span that is not causal cannot be cut
MAX_EXPERTS, MAX_EXPERTS_USED, MAX_GROUPS = 1024, 128, 128


@dataclass_transform(eq_default=False)
class Op:
    """Each subclass is a dataclass, whose `__post_init__` checks its shapes and sets `width`."""

    width: int
    row_wise: ClassVar[bool] = True  # each row of the result depends on nothing but the same row of the inputs

    def __init_subclass__(cls) -> None:
        dataclass(eq=False, repr=False)(cls)

    def __post_init__(self) -> None:
        self._shape(self.inputs[0].width)

    @property
    def inputs(self) -> list["Op"]:
        return [value for value in vars(self).values() if isinstance(value, Op)]

    @property
    def position_bytes(self) -> float:
        """What a sequence keeps for it at each position. A backend's layout may take a few percent more."""
        return 0

    @property
    def memory_floats(self) -> int:
        """Its recurrent state: what a sequence keeps for it whatever its length, and only a snapshot can rewind."""
        return 0

    def _shape(self, width: int, fits: bool = True, what: str = "") -> None:
        if not fits or width <= 0:
            raise ModelError(f"the model's shapes disagree at {what or type(self).__name__}; the file is damaged")
        self.width = width


class Embed(Op):
    """Each token's row of the table, which the step's input of this name gives."""

    table: Weights
    by: str = "token"
    row_wise = False

    def __post_init__(self) -> None:
        self._shape(self.table.columns)


class Input(Op):
    """Rows that come with each step under this name: an image's, say, or those of a model's earlier layers."""

    name: str
    columns: int
    row_wise = False

    def __post_init__(self) -> None:
        self._shape(self.columns)


class Overlay(Op):
    """x, but for the tokens whose input `by` is not 0. Their rows come with the step, under `name`."""

    x: Op
    name: str
    by: str
    row_wise = False


class Matmul(Op):
    """x @ weights.T"""

    x: Op
    weights: Weights

    def __post_init__(self) -> None:
        self._shape(self.weights.rows, self.x.width == self.weights.columns, repr(self.weights.name))


class RoundedMatmul(Matmul):
    """The same, for many tokens and weights of 16 bits. A backend may round the activations to as many bits."""

    COLUMNS: ClassVar[int] = 16  # rows are a multiple of this

    def __post_init__(self) -> None:
        self._shape(self.weights.rows, self.x.width == self.weights.columns and self.takes(self.weights))

    @classmethod
    def takes(cls, weights: Weights) -> bool:
        return weights.type.name in ("F16", "BF16") and weights.columns % cls.COLUMNS == 0


class Route(Op):
    """Chooses `used` experts for each token: their numbers in rising order, and then their shares of the result.

    The gating turns logits into shares. The greatest win once the bias is added, and ties go to the lower number.
    Whatever the logits hold, the numbers are distinct and in range, since kernels index by them.

    With groups of neighbouring experts, only those in the best groups can win. A group is as good as its best expert
    under a softmax, and as its best two together under a sigmoid.
    """

    logits: Op
    used: int
    gating: Gating = "softmax"
    bias: Floats | None = None  # sways the choice, but not the shares
    normalised: bool = True  # the chosen shares are divided by their sum
    groups: int = 1
    groups_used: int = 1

    def __post_init__(self) -> None:
        fits = 0 < self.groups_used <= self.groups <= MAX_GROUPS and self.experts % self.groups == 0
        fits = fits and self.used <= min(self.experts // self.groups * self.groups_used, MAX_EXPERTS_USED)
        fits &= self.experts <= MAX_EXPERTS and (self.groups == 1 or self.experts > self.groups)
        self._shape(2 * self.used, fits and (self.bias is None or self.bias.shape == (self.experts,)))

    @property
    def experts(self) -> int:
        return self.logits.width


class ExpertMatmul(Op):
    """x @ weights.T * scale + bias for each expert of the route, side by side, each in its slot.

    x is one input for them all, or has a slot for each.
    """

    x: Op
    route: Route
    experts: tuple[Weights, ...]
    scales: Floats | None = None  # (experts,)
    biases: Floats | None = None  # (experts, m)

    def __post_init__(self) -> None:
        first, count, used = self.experts[0], self.route.experts, self.route.used
        fits = (
            len(self.experts) == count
            and len({(each.type, each.rows, each.columns) for each in self.experts}) == 1
            and self.x.width in (first.columns, used * first.columns)
            and (self.scales is None or self.scales.shape == (count,))
            and (self.biases is None or self.biases.shape == (count, first.rows))
        )
        self._shape(used * first.rows, fits, repr(first.name))


class Combine(Op):
    """The sum of x's slots, each times its share. The order is the route's, so batching cannot change it."""

    x: Op
    route: Route

    def __post_init__(self) -> None:
        self._shape(self.x.width // self.route.used, self.x.width % self.route.used == 0)


class Norm(Op):
    """RMS norm over each run of `size` columns (a whole row, or a head), times the gain."""

    x: Op
    gain: Floats
    epsilon: float
    centred: bool = False  # the run's mean is taken off first, as in LayerNorm
    groups: int = 1  # the gain covers this many runs

    def __post_init__(self) -> None:
        fits = self.gain.ndim == 1 and self.gain.size > 0 and self.x.width % self.gain.size == 0
        self._shape(self.x.width, fits and self.groups > 0 and self.gain.size % self.groups == 0)

    @property
    def size(self) -> int:
        return len(self.gain) // self.groups


class Affine(Op):
    """x * scale + bias"""

    x: Op
    scale: float = 1.0
    bias: Floats | None = None

    def __post_init__(self) -> None:
        self._shape(self.x.width, self.bias is None or self.bias.shape == (self.x.width,))


class Add(Op):
    x: Op
    y: Op

    def __post_init__(self) -> None:
        self._shape(self.x.width, self.x.width == self.y.width)


class Gate(Op):
    """activation(gate) * x"""

    gate: Op
    x: Op
    activation: Activation

    def __post_init__(self) -> None:
        self._shape(self.x.width, self.x.width == self.gate.width)


class Activate(Op):
    x: Op
    activation: Activation


class Clamp(Op):
    """NaN survives."""

    x: Op
    low: float
    high: float


class Softcap(Op):
    """cap * tanh(x / cap)"""

    x: Op
    cap: float

    def __post_init__(self) -> None:
        self._shape(self.x.width, self.cap > 0)


class Slice(Op):
    """x[:, start:stop]"""

    x: Op
    start: int
    stop: int

    def __post_init__(self) -> None:
        self._shape(self.stop - self.start, self.start >= 0 and self.stop <= self.x.width)


class Rope(Op):
    """Turns each head by the angles of the step's input "position", or of its rotation's axes."""

    x: Op
    head_size: int
    rotation: Rotation
    row_wise = False

    def __post_init__(self) -> None:
        fits = 0 < 2 * len(self.rotation.frequencies) <= self.head_size and self.x.width % self.head_size == 0
        self._shape(self.x.width, fits)


class KVCache(Op):
    """Append keys and values to a sequence's cache, as f16 that saturates. Only Attention can read the result.

    As q8_0, each 32 values of a head are then rounded to int8 codes that share a scale. Keys have outliers, so a whole
    block of theirs is mixed by a Hadamard matrix first, which leaves a quarter of the error.

    A latent cache is for LatentAttention. It has one head, whose value may be of any width.
    """

    keys: Op
    values: Op
    head_size: int
    type: CacheType = "f16"
    latent: bool = False
    row_wise = False

    def __post_init__(self) -> None:
        fits = self.keys.width == (self.head_size if self.latent else self.values.width)
        self._shape(self.keys.width, fits and self.head_size > 0 and self.keys.width % self.head_size == 0)

    @property
    def heads(self) -> int:
        return self.width // self.head_size

    @property
    def value_size(self) -> int:
        return self.values.width // self.heads

    @property
    def position_bytes(self) -> float:
        return (self.width + self.values.width) * (2 if self.type == "f16" else 34 / 32)


class SharedCache(Op):
    """A cache of another program, which is only read. The spans bring that program's state."""

    program: Any
    index: int  # among its caches
    row_wise = False

    def __post_init__(self) -> None:
        source = self.source
        self.heads, self.head_size, self.type = source.heads, source.head_size, source.type
        self.value_size, self.latent = source.value_size, source.latent
        self._shape(source.width, not self.latent)

    @property
    def source(self) -> KVCache:
        return list(self.program.windows)[self.index]


class Attention(Op):
    """Query head h reads cache head h // group. Several layers may read one cache."""

    queries: Op
    cache: KVCache | SharedCache
    scale: float
    window: int = 0  # a token sees only those less than this far away; 0 for all
    softcap: float = 0.0  # applied to the scaled scores; 0 for none
    sinks: Floats | None = None  # (query heads,): one more score, which takes its share of the softmax and has no value
    causal: bool = True  # unless both this and its span are, a token sees the later ones of the span too
    always_causal: bool = False  # even in a span that is not
    row_wise = False

    def __post_init__(self) -> None:
        fits = self.queries.width % self.cache.width == 0 and 0 <= self.window < 2**31 and self.softcap >= 0
        fits &= self.sinks is None or self.sinks.shape == (self.queries.width // self.cache.head_size,)
        fits &= self.cache.latent == isinstance(self, LatentAttention)
        self._shape(self.heads * self.cache.value_size, fits)

    @property
    def heads(self) -> int:
        return self.queries.width // self.cache.head_size

    @property
    def group(self) -> int:
        return self.heads // self.cache.heads


class LatentAttention(Attention):
    """The values serve as keys too: a score is a query times the key, plus a latent query times the value."""

    latent_queries: Op = field(kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._shape(self.width, self.latent_queries.width == self.width and not self.softcap)


class ShortConv(Op):
    """A causal convolution of each column over time. The last tap meets the current token."""

    x: Op
    taps: Floats  # (taps, width)
    activation: Activation
    bias: Floats | None = None  # added before the activation
    row_wise = False

    def __post_init__(self) -> None:
        fits = self.taps.shape[1:] == (self.x.width,) and len(self.taps) >= 2
        self._shape(self.x.width, fits and (self.bias is None or self.bias.shape == (self.x.width,)))

    @property
    def memory_floats(self) -> int:
        return self.taps[1:].size


class Recurrence(Op):
    """Linear attention. Each value head has a (key size, value size) memory, which keys write and queries read.

    Value head h reads query and key head h // key_run % key_heads.
    """

    queries: Op
    keys: Op
    values: Op
    decay: Op  # a head's memory is multiplied by exp(decay_rate * softplus(decay))
    decay_rate: Floats  # (value heads,), negative
    key_heads: int
    key_run: int
    row_wise = False

    def _check(self, fits: bool) -> None:
        fits &= self.decay_rate.shape == (self.decay.width,) and self.values.width % self.decay.width == 0
        fits &= self.queries.width == self.keys.width and min(self.key_heads, self.key_run) > 0
        self._shape(self.values.width, fits and self.keys.width % self.key_heads == 0)

    @property
    def memory_shape(self) -> tuple[int, int, int]:
        """(value heads, key size, value size)"""
        return self.decay.width, self.keys.width // self.key_heads, self.width // self.decay.width

    @property
    def memory_floats(self) -> int:
        return prod(self.memory_shape)


class DeltaNet(Recurrence):
    """The gated delta rule, which writes only what the memory got wrong. Queries and keys arrive normalised."""

    strength: Op  # a head writes with strength sigmoid(strength)

    def __post_init__(self) -> None:
        self._check(self.strength.width == self.decay.width)


class StateSpace(Recurrence):
    """Mamba-2's selective scan, which writes the values times softplus(decay).

    Its paper calls the queries C, the keys B, the values x, the decay delta, its rate A and the skip D.
    """

    skip: Floats  # (value heads,): this share of the values is added to the result

    def __post_init__(self) -> None:
        self._check(self.skip.shape == self.decay_rate.shape)


class OutputRows(Op):
    """Only the rows that each span asks for. What follows must be row-wise.

    With pooling, each span is a whole text, and those rows become one. With a `run` too, the span is a picture's
    patches, and each so many of them become one.
    """

    x: Op
    pooling: Pooling | None = None
    run: int = 0
    row_wise = False

    def __post_init__(self) -> None:
        self._shape(self.x.width * (self.run if self.pooling == "joined" else 1))
