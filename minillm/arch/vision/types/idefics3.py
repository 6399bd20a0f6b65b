"""SmolVLM and granite-docling: SigLIP on square tiles and then on the whole picture, with neighbours side by side."""

from typing import TYPE_CHECKING, Any

from minillm.arch.vision.keys import VisionKeys
from minillm.arch.vision.pixels import Layout, Size, Tile, resized, squares
from minillm.arch.vision.projector import MAX_SIDE, Projector
from minillm.arch.vision.recipe import SIGLIP_DEFAULTS, SIGLIP_NAMES, Settings, VisionRecipe
from minillm.arch.vision.tower import Tower, siglip
from minillm.program import Op, OutputRows
from minillm.rounding import ceil_div

if TYPE_CHECKING:
    from PIL.Image import Image

_AROUND = "<fake_token_around_image>"
_MOST_ACROSS = 16  # tiles. Real models have four, and the size of the file does not bound them.


def _keys(settings: Settings) -> dict[str, Any]:
    splits = settings.processor.flag("do_image_splitting", True)
    return {
        "projector.scale_factor": settings.model.integer("scale_factor", 2),
        "preproc_image_size": settings.processor.get("size" if splits else "max_image_size", {}).get("longest_edge"),
    }


class Idefics3(Projector):
    type, decoders, usual_merge = "idefics3", ("llama",), 2
    placeholder = token = "<image>"
    recipe = VisionRecipe(
        ("idefics3", "smolvlm"),
        _keys,
        SIGLIP_NAMES | {"connector.modality_projection.proj": "mm.model.fc"},
        defaults=SIGLIP_DEFAULTS | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32},
        requires={"resample": 1},
    )

    def read(self, keys: VisionKeys) -> None:
        self.side, self.across = keys.count("image_size"), self.square_tokens(keys)
        most = min(_MOST_ACROSS * self.side, MAX_SIDE)
        self.longest = keys.count("preproc_image_size", min(4 * self.side, most), most=most)
        self.most_tokens = self.across**2

    def lay_out(self, image: "Image") -> Layout:
        width, height = size = self._scaled(*image.size)
        rows, columns, side = ceil_div(height, self.side), ceil_div(width, self.side), self.side
        # transformers keeps the proportions once more as it rounds the longer side up to whole tiles.
        if width >= height:
            rows = max(1, ceil_div(int(columns * side / (width / height)), side))
        else:
            columns = max(1, ceil_div(int(rows * side * (width / height)), side))
        whole = resized(resized(lambda: image, size, "lanczos"), (columns * side, rows * side), "lanczos")
        parts: Layout = []
        for row, column, pixels in squares(whole, rows, columns, side) if rows * columns > 1 else ():
            parts += [f"{_AROUND}<row_{row}_col_{column}>", Tile(pixels, self.across, self.across)]
            parts += ["\n\n" if row == rows else "\n"] * (column == columns)
        overview = Tile(resized(whole, (side, side), "lanczos"), self.across, self.across)
        return [*parts, f"{_AROUND}<global-img>", overview, _AROUND]

    def _scaled(self, width: int, height: int) -> Size:
        shorter = int(self.longest / (width / height) if width >= height else self.longest * (width / height))
        shorter = max(1, shorter + shorter % 2)
        return (self.longest, shorter) if width >= height else (shorter, self.longest)

    def forward(self, x: Op, tower: Tower) -> Op:
        return tower.project("mm.model.fc", OutputRows(siglip(x, tower), "joined", self.merge**2), self.decoder.width)
