"""LFM2-VL: SigLIP2 on the picture at about its own size; or for a large one, on square tiles and then a thumbnail."""

from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from minillm.arch.vision.keys import VisionKeys
from minillm.arch.vision.pixels import FILTERS, Layout, Tile, blended, nearest_grid, resized, squares
from minillm.arch.vision.projector import MAX_SIDE, Projector
from minillm.arch.vision.recipe import SIGLIP_DEFAULTS, SIGLIP_NAMES, Settings, VisionRecipe, patches_as_convolution
from minillm.arch.vision.tower import Tower, siglip, two_layers
from minillm.errors import ModelError
from minillm.program import Op, OutputRows
from minillm.quant.weights import Floats

if TYPE_CHECKING:
    from PIL.Image import Image

_MOST_TILES = 100  # its markers go up to ten rows and ten columns


def _keys(settings: Settings) -> dict[str, Any]:
    model, vision, processor = settings
    merge, splits = model.integer("downsample_factor", 2), processor.flag("do_image_splitting", True)
    token_pixels = (merge * vision.integer("patch_size")) ** 2
    return {
        "image_size": int(vision.integer("num_patches", 256) ** 0.5) * vision.integer("patch_size"),
        "projector.scale_factor": merge,
        "image_resize_algo": {number: name for name, number in FILTERS.items()}[processor.integer("resample", 2)],
        "image_min_pixels": processor.integer("min_image_tokens", 64) * token_pixels,
        "image_max_pixels": processor.integer("max_image_tokens", 256) * token_pixels,
        "preproc_min_tiles": processor.integer("min_tiles", 2) if splits else 1,
        "preproc_max_tiles": processor.integer("max_tiles", 10) if splits else 1,
        "preproc_tile_size": processor.integer("tile_size", 512),
        "preproc_max_pixels_tolerance": processor.number("max_pixels_tolerance", 2.0),
        "preproc_thumbnail": processor.flag("use_thumbnail", True),
    }


class Lfm2(Projector):
    type, decoders, usual_merge = "lfm2", ("lfm2", "lfm2moe"), 2
    placeholder = token = "<image>"
    recipe = VisionRecipe(
        ("lfm2_vl",),
        _keys,
        SIGLIP_NAMES | {"layer_norm": "mm.input_norm", "linear_1": "mm.1", "linear_2": "mm.2"},
        defaults=SIGLIP_DEFAULTS,
        requires={"projector_hidden_act": "gelu", "vision_feature_layer": -1},
        change=patches_as_convolution,
    )

    def read(self, keys: VisionKeys) -> None:
        area, self.side = self.unit**2, keys.count("preproc_tile_size", 512, most=MAX_SIDE)
        self.least = keys.count("image_min_pixels", 64 * area, least=area) // area  # tokens, of an untiled picture
        self.most = keys.count("image_max_pixels", 256 * area, least=self.least * area) // area
        self.tolerance = keys.number("preproc_max_pixels_tolerance", 2.0)
        self.filter, self.thumbnail = keys.text("image_resize_algo", "bilinear"), keys.flag("preproc_thumbnail", True)
        fewest = keys.count("preproc_min_tiles", 2, most=_MOST_TILES)
        self.tiles = range(fewest, keys.count("preproc_max_tiles", 10, least=fewest, most=_MOST_TILES) + 1)
        if self.filter not in FILTERS or self.side % self.unit:
            raise ModelError(f"minillm cannot cut tiles of {self.side} pixels with the filter {self.filter[:40]!r}")
        self.most_tokens = max(self.most, self.side**2 // area)

    def lay_out(self, image: "Image") -> Layout:
        rows, columns = nearest_grid(image.size, self.unit, self.least, self.most, least_side=1)
        whole = Tile(resized(lambda: image, (columns * self.unit, rows * self.unit), self.filter), rows, columns)
        width, height = (max(self.patch, round(side / self.unit) * self.unit) for side in image.size)
        is_large = width * height > self.most * self.unit**2 * self.tolerance and self.tiles[-1] > 1
        return ["<|image_start|>", *(self._tiled(image, whole) if is_large else [whole]), "<|image_end|>"]

    def _tiled(self, image: "Image", thumbnail: Tile) -> Layout:
        """In the grid whose shape is nearest the picture's; of several, the largest that it would half fill."""
        (width, height), side, across = image.size, self.side, self.side // self.unit

        def rank(grid: tuple[int, ...]) -> tuple[float, float]:
            count = grid[0] * grid[1]
            return abs(width / height - grid[1] / grid[0]), -count if 2 * width * height > count * side**2 else count

        grids = product(range(1, self.tiles.stop), repeat=2)
        rows, columns = min((grid for grid in grids if grid[0] * grid[1] in self.tiles), key=rank)
        stretched, parts = resized(lambda: image, (columns * side, rows * side), self.filter), Layout()
        if rows * columns == 1:
            return [Tile(stretched, across, across)]
        for row, column, pixels in squares(stretched, rows, columns, side):
            parts += [f"<|img_row_{row}_col_{column}|>", Tile(pixels, across, across)]
        return [*parts, "<|img_thumbnail|>", thumbnail] if self.thumbnail else parts

    def places(self, rows: int, columns: int) -> Floats:
        """The table is resized as a picture would be."""
        table = self.table
        for count in (rows, columns):
            scale = len(table) / count
            table = blended(table, (np.arange(count) + 0.5) * scale - 0.5, max(scale, 1)).swapaxes(0, 1)
        return table

    def forward(self, x: Op, tower: Tower) -> Op:
        x = OutputRows(siglip(x, tower), "joined", self.merge**2)
        if "mm.input_norm.weight" in tower:
            x = replace(tower, spec=replace(tower.spec, epsilon=1e-5)).layer_norm("mm.input_norm", x)
        return two_layers(x, tower, "mm.1", "mm.2", self.keys.size("mm.1.weight", 1, x.width), self.decoder.width)
