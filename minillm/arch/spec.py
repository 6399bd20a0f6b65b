"""What a model is, apart from its weights. A family fills these in, and the decoder follows them."""

from dataclasses import dataclass, replace
from typing import Any

from minillm.program import Activation, Gating, Pooling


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


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: RopeSpec | None
    window: int = 0  # a token sees only those less than this far away; 0 for all
    causal: bool = True
    softcap: float = 0.0
    head_norms: bool = False  # on each query and key head
    value_norm: bool = False
    gated: bool = False  # each query head is followed by a gate for its output
    keys_as_values: bool = False  # allowed where the file has no value projection
    sinks: bool = False  # each head can also attend to nothing
    borrows: int | None = None  # the earlier layer whose keys and values this one reads

    def with_rope(self, **changes: Any) -> "AttentionSpec":
        return replace(self, rope=self.rope and replace(self.rope, **changes))


@dataclass(frozen=True)
class DeltaNetSpec:
    key_heads: int
    value_heads: int
    head_size: int
    taps: int

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of the queries, the keys and the values."""
        keys = self.key_heads * self.head_size
        return keys, keys, self.value_heads * self.head_size


@dataclass(frozen=True)
class ConvSpec:
    taps: int


Mixer = AttentionSpec | DeltaNetSpec | ConvSpec  # how a layer lets a token see earlier ones


@dataclass(frozen=True)
class ExpertsSpec:
    count: int
    used: int  # by each token
    hidden: int
    gating: Gating = "softmax"
    biased: bool = False  # the choice of experts has a bias
    shared: int = 0  # the hidden width of one more expert, which every token uses
    shared_gate: bool = False
    beside_dense: bool = False  # the layer's dense network runs too, and each branch has norms of its own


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
    activation: Activation = "silu"
    gate_limit: float = 0.0  # both sides of the gate are clamped to this, and 1 is added to the gated one
    post_norms: bool = False  # each branch is normalised again before it joins the residual stream
    layer_norms: bool = False  # as in BERT, the stream itself is normalised, after each branch has joined it
    gated: bool = True
    fused_gate: bool = False  # ffn_up holds the gate's rows and then its own
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_softcap: float = 0.0
    learned_positions: bool = False
    segments: int = 0  # rows of the table that tells a pair's texts apart
    pooling: PoolingSpec | None = None  # in place of logits
    layer_embedding: int = 0  # the width of the embedding that each layer has of its own
    draft_layers: int = 0  # blocks after the last layer that predict further tokens, and are not run
    ffn_norm: str = "ffn_norm"  # tensor names that differ between families
    output_norm: str = "output_norm"

    @property
    def causal(self) -> bool:
        """Only then can it generate."""
        return all(layer.mixer.causal for layer in self.layers if isinstance(layer.mixer, AttentionSpec))

    def with_experts(self, dense_layers: int = 0, **changes: Any) -> "ModelSpec":
        layers = [replace(layer, experts=layer.experts and replace(layer.experts, **changes)) for layer in self.layers]
        layers[:dense_layers] = [replace(layer, experts=None) for layer in layers[:dense_layers]]
        return replace(self, layers=tuple(layers))
