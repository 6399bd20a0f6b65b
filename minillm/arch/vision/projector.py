"""What all projectors share. A type says only how it lays a picture out, and what its encoder computes."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from minillm.arch.images import IMAGE, IS_IMAGE
from minillm.arch.keys import MAX_HEAD_SIZE
from minillm.arch.parameters import FileTensors, Linear, Outlines
from minillm.arch.spec import AttentionSpec, LayerSpec, ModelSpec
from minillm.arch.vision.keys import VisionKeys
from minillm.arch.vision.pixels import Layout, Tile, in_merging_order
from minillm.arch.vision.recipe import VisionRecipe
from minillm.arch.vision.tower import Tower
from minillm.errors import ModelError
from minillm.program import WHOLE_SPAN, Add, Input, Op, Program
from minillm.quant.weights import Floats

if TYPE_CHECKING:
    from PIL.Image import Image

# Well above any real model's. Unlike widths, the size of the file does not bound these.
MAX_PATCH, MAX_MERGE, MAX_SIDE, MAX_PATCHES = 64, 8, 4096, 16_384
POSITIONS = "v.position_embd.weight"
_AUDIO = ("a.", "mm.a.")


class Projector(ABC):
    type: ClassVar[str]
    recipe: ClassVar[VisionRecipe]
    decoders: ClassVar[tuple[str, ...]]  # their architectures
    placeholder: ClassVar[str]  # what a chat template writes for a picture, and the picture's layout replaces
    token: ClassVar[str]  # stands in the prompt for each of a tile's rows
    usual_merge: ClassVar[int]
    merge_key: ClassVar[str] = "projector.scale_factor"
    most_tokens: int  # of a tile
    causal = True  # of its tiles

    def __init__(self, keys: VisionKeys, tensors: FileTensors | Outlines, decoder: ModelSpec) -> None:
        self._require_decoder(keys, decoder)
        self.keys, self.decoder = keys, decoder
        self.patch = keys.count("patch_size", most=MAX_PATCH)  # pixels along its side
        self.merge = keys.count(self.merge_key, self.usual_merge, most=MAX_MERGE)  # patches along a token's side
        self.unit = self.patch * self.merge
        self.mean, self.deviation = keys.colour("image_mean", least=0), keys.colour("image_std", least=1e-3)
        self.read(keys)
        self.context = self.most_tokens * self.merge**2  # the most patches of a step
        if not 0 < self.context <= MAX_PATCHES or not (self.causal or self.most_tokens <= WHOLE_SPAN):
            raise ModelError(f"its keys ask for tiles of {self.most_tokens} tokens, which minillm cannot run")

        tower = self._tower(keys, tensors)
        self.table = self.position_table(tower)
        x = Add(self.patch_embedding(tower)(Input("pixels", 3 * self.patch**2)), Input("place", keys.width))
        outputs = self.forward(x, tower)
        self.program = Program({IMAGE: outputs} if isinstance(outputs, Op) else outputs)
        taken = tensors.shapes if isinstance(tensors, Outlines) else tensors.taken
        dropped = f"v.blk.{len(keys.layers)}."  # some models take their features from the last layer but one
        if unused := [name for name in keys.shapes if name not in taken and not name.startswith((*_AUDIO, dropped))]:
            raise ModelError(f"it has a tensor {unused[0][:80]!r} that minillm's {self.type} has no step for")

    def _require_decoder(self, keys: VisionKeys, decoder: ModelSpec) -> None:
        if decoder.pooling:
            raise ModelError("a model that embeds or reranks takes no images")
        advice = "use the one that was published with the model"
        if decoder.architecture not in self.decoders:
            raise ModelError(f"it is for {' or '.join(self.decoders)} models, not {decoder.architecture}; {advice}")
        if (width := keys.count("projection_dim", 0, least=0)) not in (0, decoder.width):
            raise ModelError(f"it is for a model of width {width}, not {decoder.width}; {advice}")

    def _tower(self, keys: VisionKeys, tensors: FileTensors | Outlines) -> Tower:
        heads = keys.count("attention.head_count")
        if keys.width % heads or keys.width > heads * MAX_HEAD_SIZE:
            raise ModelError(f"its width of {keys.width} cannot be divided among {heads} heads")
        attention = AttentionSpec(heads, heads, size := keys.width // heads, size**-0.5, rope=None, causal=False)
        # Converters have guessed the hidden width's key, so the tensors come first.
        swapped = keys.size("v.blk.0.ffn_up.weight", 0, keys.width) != keys.width
        hidden = keys.size("v.blk.0.ffn_up.weight", 0 if swapped else 1, 0) or keys.count("feed_forward_length")
        layers, epsilon = (
            (LayerSpec(attention, hidden),) * len(keys.layers),
            keys.number("attention.layer_norm_epsilon"),
        )
        spec = replace(self.decoder, width=keys.width, layers=layers, epsilon=epsilon)
        return Tower(tensors, spec, swapped=swapped)

    @abstractmethod
    def read(self, keys: VisionKeys) -> None:
        """The type's own keys, from which it sets `most_tokens`."""

    @abstractmethod
    def lay_out(self, image: "Image") -> Layout:
        """An upright RGB picture as markers and tiles. Only its size is read, until a tile's pixels are asked for."""

    @abstractmethod
    def forward(self, x: Op, tower: Tower) -> Op | dict[str, Op]:
        """From embedded patches to the decoder's rows; or to several of its inputs, by name."""

    def patch_embedding(self, tower: Tower) -> Linear:
        return tower.convolution("v.patch_embd.weight", self.patch)

    def position_table(self, tower: Tower) -> Floats:
        """A row for each patch of a square."""
        side = math.isqrt(self.keys.size(POSITIONS, 1, 0)) or self.keys.count("image_size") // self.patch
        return tower.matrix(POSITIONS, tower.spec.width, side**2).to_floats().reshape(side, side, -1).copy()

    def places(self, rows: int, columns: int) -> Floats:
        """What is added to each patch of a grid, to tell where it lies."""
        return self.table

    def square_tokens(self, keys: VisionKeys) -> int:
        """Along the side of a tile, for a type whose tiles are all the square that its position table covers."""
        patches = keys.count("image_size", most=MAX_SIDE) // self.patch
        if patches % self.merge or keys.size(POSITIONS, 1, patches**2) != patches**2:
            raise ModelError("its image size, patch size, scale factor and position table disagree")
        return patches // self.merge

    def encoder_inputs(self, tile: Tile) -> dict[str, NDArray[Any]]:
        """The program's, with an entry for each patch."""
        rows, columns, patch = tile.rows * self.merge, tile.columns * self.merge, self.patch
        pixels = np.asarray(tile.pixels())[: rows * patch, : columns * patch]  # a convolution drops what is left over
        patches = pixels.reshape(rows, patch, columns, patch, 3).transpose(0, 2, 4, 1, 3)
        row, column = np.indices((rows, columns))
        grids = {"pixels": patches, "place": self.places(rows, columns), "row": row, "column": column}
        inputs = {name: in_merging_order(grid, self.merge) for name, grid in grids.items()}
        levels = (inputs["pixels"] / np.float32(255) - self.mean[:, None, None]) / self.deviation[:, None, None]
        return inputs | {"pixels": levels.reshape(rows * columns, -1)}

    def decoder_inputs(self, tile: Tile, outputs: dict[str, Floats]) -> dict[str, NDArray[Any]]:
        """Where a decoder still looks the token up, as Gemma 4 does for each layer, it takes the padding token."""
        return {**outputs, IS_IMAGE: np.ones(tile.tokens, int), "token": np.zeros(tile.tokens, int)}
