"""Qwen3-VL and Qwen3.5: the picture at about its own size, with RoPE over rows and columns here and in the decoder.

In Qwen3-VL some inner layers also give rows (deepstack), which are added after the decoder's first layers.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from minillm.arch.images import IMAGE
from minillm.arch.parameters import Linear
from minillm.arch.vision.keys import VisionKeys
from minillm.arch.vision.pixels import Layout, Tile, blended, nearest_grid, resized
from minillm.arch.vision.projector import Projector
from minillm.arch.vision.recipe import Settings, VisionRecipe
from minillm.arch.vision.tower import Tower, two_layers, vit_layer
from minillm.errors import ModelError
from minillm.program import Op, OutputRows
from minillm.quant.weights import Floats, Weights

if TYPE_CHECKING:
    from PIL.Image import Image

# The models allow 16,384 tokens, but attention's time grows with their square. This is two million pixels.
MOST_TOKENS = 2048
_FRAMES = ("v.patch_embd.weight", "v.patch_embd.weight.1")


def _keys(settings: Settings) -> dict[str, Any]:
    _, vision, processor = settings
    patch, merge, depth = vision.integer("patch_size"), vision.integer("spatial_merge_size", 2), vision.integer("depth")
    size, limit = processor.get("size") or {}, MOST_TOKENS * (patch * merge) ** 2
    return {
        "block_count": depth,
        "attention.head_count": vision.integer("num_heads"),
        "image_size": int(vision.integer("num_position_embeddings") ** 0.5) * patch,
        "spatial_merge_size": merge,
        "image_min_pixels": processor.integer("min_pixels", size.get("shortest_edge")),
        "image_max_pixels": min(processor.integer("max_pixels", size.get("longest_edge", limit)), limit),
        "is_deepstack_layers": np.isin(range(min(depth, 1024)), vision["deepstack_visual_indexes"]),
    }


def _change(tensors: dict[str, Callable[[], Floats]], settings: Settings) -> None:
    """Each frame of the convolution is a tensor, and a deepstack merger is numbered by its layer."""
    if both := tensors.get(_FRAMES[0]):
        tensors |= {_FRAMES[0]: lambda: both()[:, :, 0], _FRAMES[1]: lambda: both()[:, :, 1]}
    mergers = {name: tensors.pop(name) for name in list(tensors) if name.startswith("v.deepstack.")}
    for name, tensor in mergers.items():
        _, _, number, rest = name.split(".", 3)
        tensors[f"v.deepstack.{settings.vision['deepstack_visual_indexes'][int(number)]}.{rest}"] = tensor


class Qwen3Vl(Projector):
    type, decoders = "qwen3vl_merger", ("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe")
    placeholder, token = "<|vision_start|><|image_pad|><|vision_end|>", "<|image_pad|>"
    usual_merge, merge_key = 2, "spatial_merge_size"
    recipe = VisionRecipe(
        ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
        _keys,
        {
            "patch_embed.proj": "v.patch_embd",
            "pos_embed": "v.position_embd",
            **{f"blocks.#.norm{number}": f"v.blk.#.ln{number}" for number in "12"},
            "blocks.#.attn.qkv": "v.blk.#.attn_qkv",
            "blocks.#.attn.proj": "v.blk.#.attn_out",
            "blocks.#.mlp.linear_fc1": "v.blk.#.ffn_up",
            "blocks.#.mlp.linear_fc2": "v.blk.#.ffn_down",
            "merger.norm": "v.post_ln",
            "merger.linear_fc1": "mm.0",
            "merger.linear_fc2": "mm.2",
            "deepstack_merger_list.#.norm": "v.deepstack.#.norm",
            **{f"deepstack_merger_list.#.linear_fc{number}": f"v.deepstack.#.fc{number}" for number in "12"},
        },
        defaults={"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "patch_size": 16}
        | {"num_position_embeddings": 2304, "deepstack_visual_indexes": []},
        requires={"resample": 3, "temporal_patch_size": 2},
        change=_change,
    )

    def read(self, keys: VisionKeys) -> None:
        area = self.unit**2
        self.most_tokens = min(keys.count("image_max_pixels", MOST_TOKENS * area, most=2**32) // area, MOST_TOKENS)
        self.least = min(max(keys.count("image_min_pixels", 64 * area) // area, 1), self.most_tokens)
        self.deep = [layer for layer in keys.layers if f"v.deepstack.{layer}.fc1.weight" in keys.shapes]
        if len(self.deep) != self.decoder.deepstack:
            raise ModelError(f"it has {len(self.deep)} deepstack layers, and the model takes {self.decoder.deepstack}")

    def lay_out(self, image: "Image") -> Layout:
        rows, columns = nearest_grid(image.size, self.unit, self.least, self.most_tokens)
        pixels = resized(lambda: image, (columns * self.unit, rows * self.unit), "bicubic")
        return ["<|vision_start|>", Tile(pixels, rows, columns, planar=True), "<|vision_end|>"]

    def patch_embedding(self, tower: Tower) -> Linear:
        """It is made for two frames of a video, and a picture is both."""
        first, second = (tower.convolution(name, self.patch) for name in _FRAMES)
        return replace(first, weights=Weights.from_floats(first.weights.to_floats() + second.weights.to_floats()))

    def places(self, rows: int, columns: int) -> Floats:
        """The table is stretched so that its corners are the grid's."""
        table = self.table
        for count in (rows, columns):
            table = blended(table, np.arange(count) * (len(table) - 1) / max(count - 1, 1)).swapaxes(0, 1)
        return table

    def forward(self, x: Op, tower: Tower) -> dict[str, Op]:
        def merged(x: Op) -> Op:
            return OutputRows(x, "joined", self.merge**2)

        outputs, hidden, width = dict[str, Op](), x.width * self.merge**2, self.decoder.width
        for index, block in enumerate(tower.blocks):
            x = vit_layer(x, block, rope_base=10_000)
            if index in self.deep:
                norm, first, second = (f"v.deepstack.{index}.{part}" for part in ("norm", "fc1", "fc2"))
                normed = tower.layer_norm(norm, merged(x))
                outputs[f"deepstack {len(outputs)}"] = two_layers(normed, tower, first, second, hidden, width)
        x = merged(tower.layer_norm("v.post_ln", x))
        return {IMAGE: two_layers(x, tower, "mm.0", "mm.2", hidden, width), **outputs}
