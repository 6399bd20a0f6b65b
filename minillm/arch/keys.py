"""An architecture's metadata keys, read with bounds, and the parts of a ModelSpec that all families share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from minillm.arch.spec import AttentionSpec, ExpertsSpec, LayerSpec, Mixer, ModelSpec, PoolingSpec, RopeSpec
from minillm.arch.transformer import transformer
from minillm.errors import ModelError
from minillm.files.gguf import Tensor
from minillm.files.metadata import Metadata
from minillm.program import MAX_EXPERTS, MAX_EXPERTS_USED, MAX_GROUPS, Activation, Op, Pooling
from minillm.quant.maths import log

# Far above any real model. Widths are bounded again by the tensors, which must lie inside the file.
MAX_LAYERS = 1024
MAX_HEAD_SIZE = 1024
MAX_TAPS = 16
MAX_STATE_SIZE = 256  # it multiplies a recurrent memory, which the size of the file does not bound
MAX_COUNT = 1 << 24
MAX_NUMBER = 1e15
MEAN, RANKING = 1, 4  # as a pooling_type
TINY = 1e-15  # the least value for a number that must be positive
T = TypeVar("T")


class Keys:
    """Names are given without the architecture's prefix. One with no default is required."""

    def __init__(self, metadata: Metadata, tensors: Mapping[str, Tensor], *, of_head: bool = False) -> None:
        """In a file `of_head`, the blocks that predict further tokens are the layers."""
        self._metadata, self.tensors = metadata, tensors
        self.architecture = metadata.text("general.architecture")
        self._blocks = self.count("block_count", most=MAX_LAYERS)
        drafts = 0 if of_head else self.count("nextn_predict_layers", 0, least=0, most=self._blocks - 1)
        self.layers = range(self._blocks - drafts)
        self.context = self.count("context_length")
        self.width = self.count("embedding_length")

    def __contains__(self, key: str) -> bool:
        return self._full(key) in self._metadata

    def _full(self, key: str) -> str:
        return f"{self.architecture}.{key}"

    def _check(self, key: str, value: float, least: float, most: float) -> None:
        if not least <= value <= most:
            raise ModelError(f"the model's {self._full(key)} is {value}; it must be from {least} to {most}")

    def count(self, key: str, default: int | None = None, least: int = 1, most: int = MAX_COUNT) -> int:
        value = self._metadata.integer(self._full(key)) if default is None or key in self else default
        self._check(key, value, least, most)
        return value

    def number(self, key: str, default: float | None = None, least: float = 0.0) -> float:
        value = self._metadata.number(self._full(key)) if default is None or key in self else default
        self._check(key, value, least, MAX_NUMBER)
        return value

    def flag(self, key: str, default: bool) -> bool:
        return self._metadata.flag(self._full(key), default)

    def choice(self, key: str, options: Mapping[str, T], default: str) -> T:
        if (name := self._metadata.text(self._full(key), default)) not in options:
            raise ModelError(f"the model's {self._full(key)} is {name[:40]!r}; minillm runs {', '.join(options)}")
        return options[name]

    def segments(self) -> int:
        return min(max(self._metadata.integer("tokenizer.ggml.token_type_count", 0), 0), MAX_COUNT)

    def is_array(self, key: str) -> bool:
        return isinstance(self._metadata.get(self._full(key)), np.ndarray)

    def counts(self, key: str, length: int) -> list[int]:
        """The first few of an array, or zeros if there is none."""
        values = self._metadata.array(self._full(key), np.zeros(length, int))[:length]
        if values.dtype.kind not in "iu" or len(values) < length or values.min() < 0:
            raise ModelError(f"the model's {self._full(key)} must hold at least {length} counts")
        return values.tolist()

    def per_layer(self, key: str, layer: int, default: int | None = None, least: int = 1) -> int:
        """A count that is stored once for all layers, or as an array."""
        if not self.is_array(key):
            return self.count(key, default, least)
        values = self._metadata.array(self._full(key))
        if values.dtype.kind not in "biu" or len(values) not in (len(self.layers), self._blocks):
            raise ModelError(f"the model's {self._full(key)} must hold one integer for each of {self._blocks} layers")
        self._check(key, int(values[layer]), least, MAX_COUNT)
        return int(values[layer])

    def marked(self, layer: int, array_key: str, period_key: str, period: int) -> bool:
        """Whether an array of flags marks the layer. Without one, all but the last of each period are marked."""
        if self.is_array(array_key):
            return bool(self.per_layer(array_key, layer, least=0))
        period = self.count(period_key, period, least=0)
        return period == 0 or (layer + 1) % period != 0

    def slides(self, layer: int, period: int) -> bool:
        return self.marked(layer, "attention.sliding_window_pattern", "attention.sliding_window_pattern", period)

    def attention(self, layer: int, *, neox: bool, suffix: str = "", **changes: Any) -> AttentionSpec:
        """Plain attention, with a family's changes. `suffix` selects a second set of head sizes."""
        heads = self.per_layer("attention.head_count", layer)
        kv_heads = self.per_layer("attention.head_count_kv", layer, heads)
        size = self.count(f"attention.key_length{suffix}", self.width // heads, least=2, most=MAX_HEAD_SIZE)
        if heads % kv_heads:
            raise ModelError(f"the model's {heads} query heads cannot share {kv_heads} key heads evenly")
        if self.count(f"attention.value_length{suffix}", size) != size:
            raise ModelError("the model's key and value heads differ in size, which minillm cannot run")
        turned = self.count(f"rope.dimension_count{suffix}", size, least=2, most=size)
        scale = self.number("attention.scale", 0.0) or size**-0.5
        rope, causal = self.rope(turned, neox), self.flag("attention.causal", True)
        return replace(AttentionSpec(heads, kv_heads, size, scale, rope, causal=causal), **changes)

    def rope(self, size: int, neox: bool) -> RopeSpec:
        kind = self._metadata.text(self._full("rope.scaling.type"), "linear")
        if kind not in ("none", "linear", "yarn", "longrope"):
            raise ModelError(f"the model uses RoPE scaling {kind[:40]!r}, which minillm cannot run")
        if size % 2:
            raise ModelError(f"RoPE turns pairs of columns, but the model asks for {size} columns")
        stretch = 1.0 if kind == "none" else self.number("rope.scaling.factor", self.number("rope.scale_linear", 0.0))
        rope = RopeSpec(
            size,
            base=self.number("rope.freq_base", 10000.0, least=2),
            neox=neox,
            stretch=stretch or 1.0,
            magnitude=self.number("rope.scaling.attn_factor", 1.0),
            original_context=self.count("rope.scaling.original_context_length", 0, least=0) or self.context,
        )
        if kind != "yarn":
            return rope
        # YaRN sharpens attention to make up for the stretch. A file's log multiplier takes some of that back.
        sharpening = 0.1 * log(max(rope.stretch, 1))
        magnitude = (1 + sharpening) / (1 + sharpening * self.number("rope.scaling.yarn_log_multiplier", 0.0))
        fast = self.number("rope.scaling.yarn_beta_fast", 32.0, least=TINY)
        slow = self.number("rope.scaling.yarn_beta_slow", 1.0, least=TINY)
        whole_pairs = self.flag("rope.scaling.yarn_truncate", True)
        return replace(rope, yarn_turns=(fast, slow), whole_pairs=whole_pairs, magnitude=rope.magnitude * magnitude)

    def _layer(self, layer: int, mixer: Mixer) -> LayerSpec:
        if not (count := self.count("expert_count", 0, least=0, most=MAX_EXPERTS)):
            least = 0 if self.is_array("feed_forward_length") else 1  # 0 marks a layer that has none
            return LayerSpec(mixer, self.per_layer("feed_forward_length", layer, least=least))
        groups = self.count("expert_group_count", 0, least=0, most=MAX_GROUPS) or 1
        groups_used = self.count("expert_group_used_count", most=groups) if groups > 1 else 1
        used = self.count("expert_used_count", most=min(count, MAX_EXPERTS_USED))
        # A file whose layers all have experts may give either width alone.
        hidden = self.per_layer("expert_feed_forward_length", layer, 0, least=0)
        dense = self.per_layer("feed_forward_length", layer, 0, least=0) or hidden
        shared = self.count("expert_shared_feed_forward_length", 0, least=0)
        experts = ExpertsSpec(count, used, hidden or dense, shared=shared, groups=groups, groups_used=groups_used)
        return LayerSpec(mixer, dense, experts)

    def routing(self) -> dict[str, Any]:
        """For `with_experts`, in a family whose files say how the chosen experts are weighted."""
        scale = self.number("expert_weights_scale", 0.0) or 1.0
        return {"normalised": self.flag("expert_weights_norm", False), "scale": scale}

    def _pooling(self, causal: bool) -> PoolingSpec | None:
        """A model whose tokens see later ones cannot generate, so it pools even where the file does not say how."""
        labels = tuple(self._metadata.texts(self._full("classifier.output_labels"), ()))
        number = self.count("pooling_type", 0, least=0, most=RANKING)
        if causal and not number:
            return None
        kinds: list[Pooling] = ["mean", "mean", "first", "last", "last" if causal else "first"]
        dense: list[tuple[int, Activation]] = [
            (rows, "tanh" if self.flag(f"{name}_tanh", False) else "identity")
            for name in ("dense_2", "dense_3")
            if (rows := self.count(f"{name}_feat_out", 0, least=0))
        ]
        labels = (labels or ("score",)) * (number == RANKING)
        return PoolingSpec(kinds[number], tuple(dense), labels, self.count("text_length", 0, least=0))

    def model(
        self, mixers: Sequence[Mixer], forward: Callable[[Any], Op] = transformer, norm: str = "layer_norm_rms"
    ) -> ModelSpec:
        """One mixer a layer. `norm` names the key of its epsilon."""
        embedding = self.tensors.get("token_embd.weight")
        return ModelSpec(
            self.architecture,
            self.context,
            vocabulary=embedding.shape[1] if embedding and len(embedding.shape) > 1 else 1,
            width=self.width,
            layers=tuple(self._layer(layer, mixer) for layer, mixer in enumerate(mixers)),
            epsilon=self.number(f"attention.{norm}_epsilon"),
            forward=forward,
            pooling=self._pooling(all(mixer.causal for mixer in mixers if isinstance(mixer, AttentionSpec))),
            draft_layers=self._blocks - len(self.layers),
        )
