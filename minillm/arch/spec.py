"""What a model is, apart from its weights. A family reads these from a file's metadata."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from minillm.program import Activation, Gating, Op, Pooling


@dataclass(frozen=True)
class RopeSpec:
    size: int  # the leading columns of a head that are turned
    base: float
    neox: bool  # pairs the two halves, and not neighbours
    stretch: float = 1.0  # positions are divided by this
    yarn_turns: tuple[float, float] | None = None  # turns in the original context: faster pairs are not stretched
    whole_pairs: bool = True  # YaRN's blend starts and ends at whole pairs
    magnitude: float = 1.0
    original_context: int = 1  # the length trained on before any stretching
    query_growth: float = 0.0  # queries grow with the log of the number of original contexts passed
    divisors: bool = True  # the file may hold a divisor for each frequency
    planar_pairs: tuple[int, int] | None = None  # in a picture, how many follow its row, and how many its column


class Mixer:
    """How a layer lets a token see the others."""

    kind: ClassVar[str]  # as transformers' `layer_types` names it


@dataclass(frozen=True)
class AttentionSpec(Mixer):
    kind = "attention"
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: RopeSpec | None
    window: int = 0  # a token sees only those less than this far away; 0 for all
    causal: bool = True
    softcap: float = 0.0
    head_norms: bool = False  # on each query and key head

    def with_rope(self, **changes: Any) -> "AttentionSpec":
        return replace(self, rope=self.rope and replace(self.rope, **changes))


@dataclass(frozen=True)
class ExpertsSpec:
    count: int
    used: int  # by each token
    hidden: int
    gating: Gating = "softmax"
    biased: bool = False  # the choice of experts has a bias
    shared: int = 0  # the hidden width of one more expert, which every token uses
    normalised: bool = True  # the chosen experts' shares are divided by their sum
    scale: float = 1.0  # and then multiplied by this
    groups: int = 1  # of neighbouring experts
    groups_used: int = 1  # by each token


@dataclass(frozen=True)
class LayerSpec:
    mixer: Mixer
    hidden: int  # the width inside the feed-forward network
    experts: ExpertsSpec | None = None


@dataclass(frozen=True)
class PoolingSpec:
    """How a whole text becomes one vector, or a pair of texts a score."""

    kind: Pooling
    dense: tuple[tuple[int, Activation], ...] = ()  # the rows and activation of each further projection
    labels: tuple[str, ...] = ()  # a ranking head's outputs
    longest: int = 0  # the most tokens that its makers give it, where that is less than the context


@dataclass(frozen=True)
class ModelSpec:
    architecture: str
    context: int  # the length that the model was trained for
    vocabulary: int
    width: int
    layers: tuple[LayerSpec, ...]
    epsilon: float
    forward: Callable[[Any], Op]  # from the model's Parameters to its output
    pooling: PoolingSpec | None = None  # in place of logits
    scored: int = 0  # if not 0, only so many of the first tokens get logits
    draft_layers: int = 0  # blocks after the last layer that are a prediction head's
    deepstack: int = 0  # so many of the first layers have more of a picture's rows added after them

    @property
    def causal(self) -> bool:
        """Only then can it generate."""
        return all(layer.mixer.causal for layer in self.layers if isinstance(layer.mixer, AttentionSpec))

    def with_experts(self, dense_layers: int = 0, **changes: Any) -> "ModelSpec":
        layers = [replace(layer, experts=layer.experts and replace(layer.experts, **changes)) for layer in self.layers]
        layers[:dense_layers] = [replace(layer, experts=None) for layer in layers[:dense_layers]]
        return replace(self, layers=tuple(layers))
