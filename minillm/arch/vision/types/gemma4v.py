"""Gemma 4: the picture scaled to a fixed area, through layers like its decoder's, with RoPE over columns and rows."""

import math
from collections.abc import Callable
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from minillm.arch.vision.keys import VisionKeys
from minillm.arch.vision.pixels import Layout, Tile, resized, within
from minillm.arch.vision.projector import POSITIONS, Projector
from minillm.arch.vision.recipe import Settings, VisionRecipe, patches_as_convolution
from minillm.arch.vision.tower import Tower, turned
from minillm.errors import ModelError
from minillm.program import Add, Affine, Attention, Clamp, Gate, KVCache, Matmul, Norm, Op, OutputRows
from minillm.quant.weights import Floats, Weights

if TYPE_CHECKING:
    from PIL.Image import Image

_WIDTHS_OF_E2B_AND_E4B = (1536, 2560)  # llama.cpp's files do not say that only these two are causal
_LARGEST = float(np.finfo(np.float32).max)


def _keys(settings: Settings) -> dict[str, Any]:
    model, vision, processor = settings
    merge = vision.integer("pooling_kernel_size", 3)
    return {
        "image_size": 224,  # llama.cpp requires one
        "image_mean": [0.0] * 3,
        "image_std": [1.0] * 3,
        "projector.scale_factor": merge,
        "attention.layer_norm_epsilon": vision.number("rms_norm_eps", 1e-6),
        "image_max_pixels": processor.integer("max_soft_tokens", 280) * (merge * vision.integer("patch_size")) ** 2,
        "rope.freq_base": float((vision.get("rope_parameters") or {}).get("rope_theta", 100)),
        "decoder_causal": model["text_config"].get("use_bidirectional_attention") != "vision",
    }


def _change(tensors: dict[str, Callable[[], Floats]], settings: Settings) -> None:
    patches_as_convolution(tensors, settings)
    for name, limit in tensors.items():
        if name.endswith(("_min", "_max")):  # which may be infinite
            tensors[name] = lambda limit=limit: limit().clip(-_LARGEST, _LARGEST)  # type: ignore[misc]


_LAYER_NAMES = {
    "input_layernorm": "ln1",
    "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "ln2",
    "post_feedforward_layernorm": "ffn_post_norm",
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"self_attn.{part[0]}_proj": f"attn_{part}" for part in ("q", "k", "v", "out")},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}


class Gemma4(Projector):
    type, decoders, usual_merge = "gemma4v", ("gemma4",), 3
    placeholder = token = "<|image|>"
    recipe = VisionRecipe(
        ("gemma4",),
        _keys,
        {
            "patch_embedder.input_proj": "v.patch_embd",
            "patch_embedder.position_embedding_table": POSITIONS,
            "std_bias": "v.std_bias",
            "std_scale": "v.std_scale",
            "embedding_projection": "mm.input_projection",
            **{f"encoder.layers.#.{own}": f"v.blk.#.{name}" for own, name in _LAYER_NAMES.items()},
        },
        defaults={"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16, "num_attention_heads": 12}
        | {"patch_size": 16},
        requires={"resample": 3, "do_normalize": False, "hidden_activation": "gelu_pytorch_tanh"},
        change=_change,
    )

    def read(self, keys: VisionKeys) -> None:
        self.most_tokens = keys.count("image_max_pixels", 280 * self.unit**2) // self.unit**2
        self.causal = keys.flag("decoder_causal", self.decoder.width in _WIDTHS_OF_E2B_AND_E4B)
        self.rope_base = keys.number("rope.freq_base", 100, least=2)
        self.deviation /= 2  # which with the next line takes levels from 0 to 1 to those from -1 to 1
        self.mean += self.deviation

    def lay_out(self, image: "Image") -> Layout:
        (width, height), most = image.size, self.most_tokens
        scale = math.sqrt(most * self.unit**2 / (width * height))
        rows, columns = within(int(scale * height / self.unit), int(scale * width / self.unit), most)
        pixels = resized(lambda: image, (columns * self.unit, rows * self.unit), "bicubic")
        return ["<|image>", Tile(pixels, rows, columns, self.causal), "<image|>"]

    def position_table(self, tower: Tower) -> Floats:
        """One for columns, and one for rows."""
        longest = self.most_tokens * self.merge
        if (count := self.keys.size(POSITIONS, 1, longest)) < longest:
            raise ModelError(f"its position table has {count} rows, and a thin picture needs {longest}")
        table = tower.matrix(POSITIONS, tower.spec.width, count, 2)
        return np.stack([table.take(slice(first, first + longest)).to_floats() for first in (0, count)])

    def places(self, rows: int, columns: int) -> Floats:
        return self.table[0, None, :columns] + self.table[1, :rows, None]

    def forward(self, x: Op, tower: Tower) -> Op:
        x = Affine(OutputRows(reduce(self._layer, tower.blocks, x), "mean", self.merge**2), x.width**0.5)
        if "v.std_bias" in tower:  # no operation scales each column alone, and these are few rows
            bias, scale = (tower.vector(f"v.std_{part}", x.width) for part in ("bias", "scale"))
            x = Matmul(Affine(x, bias=-bias), Weights.from_floats(np.diag(scale)))
        x = Norm(x, np.ones(x.width, np.float32), tower.spec.epsilon)
        return tower.project("mm.input_projection", x, self.decoder.width)

    def _layer(self, x: Op, block: Tower) -> Op:
        project = _Clamped(block)
        x = Add(x, block.norm("attn_post_norm", self._attention(block.norm("ln1", x), block, project)))
        normed = block.norm("ln2", x)
        gate, up = (project(f"ffn_{part}", normed, block.layer.hidden) for part in ("gate", "up"))
        return Add(x, block.norm("ffn_post_norm", project("ffn_down", Gate(gate, up, "gelu"), x.width)))

    def _attention(self, x: Op, block: Tower, project: "_Clamped") -> Op:
        size, epsilon = block.attention.head_size, block.spec.epsilon
        # Each half of a head is paired within itself. With its middle quarters swapped, the halves are paired.
        order = np.argsort(np.array([0, 2, 1, 3])[np.arange(size) * 4 // size], kind="stable")
        rows = (np.arange(0, x.width, size)[:, None] + order).ravel()

        def positioned(name: str) -> Op:
            heads = Norm(project(name, x, x.width, rows), block.vector(f"{name}_norm.weight", size)[order], epsilon)
            return turned(heads, block, self.rope_base, ("column", "row"))

        values = Norm(project("attn_v", x, x.width), np.ones(size, np.float32), epsilon)
        mixed = Attention(positioned("attn_q"), KVCache(positioned("attn_k"), values, size), scale=1.0, causal=False)
        return project("attn_out", mixed, x.width)


class _Clamped:
    """Projections with limits on their inputs and outputs. Those that clamp an input alike share the result."""

    def __init__(self, block: Tower) -> None:
        self._block, self._made = block, dict[tuple[Op, float, float], Op]()

    def __call__(self, name: str, x: Op, width: int, order: Any = slice(None)) -> Op:
        linear = self._block.linear(name, x.width, width).take(order)
        return self._clamp(f"{name}.output", linear(self._clamp(f"{name}.input", x)))

    def _clamp(self, name: str, x: Op) -> Op:
        if f"{name}_min" not in self._block:
            return x
        low, high = (float(self._block.vector(f"{name}_{end}", 1)[0]) for end in ("min", "max"))
        if not low <= high:
            raise ModelError(f"the limits of {self._block.prefix}{name} are {low} and {high}; the file is damaged")
        return self._made.setdefault((x, low, high), Clamp(x, low, high))
