"""Gemma 3: SigLIP on the picture as one square, then the mean of neighbours. Its tokens see each other."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from minillm.arch.vision.keys import VisionKeys
from minillm.arch.vision.pixels import Layout, Tile, resized
from minillm.arch.vision.projector import Projector
from minillm.arch.vision.recipe import SIGLIP_DEFAULTS, SIGLIP_NAMES, Settings, VisionRecipe
from minillm.arch.vision.tower import Tower, siglip
from minillm.program import Matmul, Op, OutputRows
from minillm.quant.weights import Floats, Weights

if TYPE_CHECKING:
    from PIL.Image import Image


def _keys(settings: Settings) -> dict[str, Any]:
    patches = settings.vision.integer("image_size") // settings.vision.integer("patch_size")
    return {"projector.scale_factor": patches // math.isqrt(settings.model.integer("mm_tokens_per_image", 256))}


def _change(tensors: dict[str, Callable[[], Floats]], settings: Settings) -> None:
    if gain := tensors.get("mm.soft_emb_norm.weight"):
        tensors["mm.soft_emb_norm.weight"] = lambda: gain() + 1


class Gemma3(Projector):
    type, decoders, usual_merge, causal = "gemma3", ("gemma3",), 4, False
    placeholder, token = "<start_of_image>", "<image_soft_token>"
    recipe = VisionRecipe(
        ("gemma3",),
        _keys,
        SIGLIP_NAMES
        | {"mm_input_projection_weight": "mm.input_projection.weight", "mm_soft_emb_norm": "mm.soft_emb_norm"},
        defaults=SIGLIP_DEFAULTS,
        requires={"resample": 2, "do_pan_and_scan": False},
        change=_change,
    )

    def read(self, keys: VisionKeys) -> None:
        self.side, self.across = keys.count("image_size"), self.square_tokens(keys)
        self.most_tokens = self.across**2

    def lay_out(self, image: "Image") -> Layout:
        tile = Tile(resized(lambda: image, (self.side, self.side), "bilinear"), self.across, self.across, self.causal)
        return ["\n\n<start_of_image>", tile, "<end_of_image>\n\n"]

    def forward(self, x: Op, tower: Tower) -> Op:
        x = tower.norm("mm.soft_emb_norm", OutputRows(siglip(x, tower), "mean", self.merge**2))
        transposed = tower.matrix("mm.input_projection.weight", self.decoder.width, x.width)
        return Matmul(x, Weights.from_floats(transposed.to_floats().T))
