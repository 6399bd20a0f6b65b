"""How a checkpoint's vision tower becomes a projector file, under the names that llama.cpp's converter gives."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from minillm.files.metadata import Metadata
from minillm.quant.weights import Floats

_NONE: Mapping[str, Any] = {}


class Settings(NamedTuple):
    model: Metadata  # config.json
    vision: Metadata  # its vision_config
    processor: Metadata  # the image processor's


def as_convolution(matrix: Floats) -> Floats:
    """A projection of patches whose pixels each have their three colours together."""
    side = round((matrix.shape[-1] / 3) ** 0.5)
    return matrix.reshape(len(matrix), side, side, 3).transpose(0, 3, 1, 2)


def patches_as_convolution(tensors: dict[str, Callable[[], Floats]], settings: Settings) -> None:
    if matrix := tensors.get("v.patch_embd.weight"):
        tensors["v.patch_embd.weight"] = lambda: as_convolution(matrix())


SIGLIP_NAMES = {
    "embeddings.patch_embedding": "v.patch_embd",
    "embeddings.position_embedding": "v.position_embd",
    "post_layernorm": "v.post_ln",
    **{f"encoder.layers.#.layer_norm{number}": f"v.blk.#.ln{number}" for number in "12"},
    **{f"encoder.layers.#.self_attn.{part}_proj": f"v.blk.#.attn_{part}" for part in ("q", "k", "v", "out")},
    "encoder.layers.#.mlp.fc1": "v.blk.#.ffn_up",
    "encoder.layers.#.mlp.fc2": "v.blk.#.ffn_down",
}
SIGLIP_DEFAULTS = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
SIGLIP_DEFAULTS |= {"patch_size": 16}


class VisionRecipe(NamedTuple):
    model_types: tuple[str, ...]
    keys: Callable[[Settings], dict[str, Any]]  # beside those that every type has, and without "clip.vision."
    names: Mapping[str, str]  # GGUF's for the checkpoint's modules or whole tensors, with # for a layer's number
    defaults: Mapping[str, Any] = _NONE  # for what vision_config leaves out
    requires: Mapping[str, Any] = _NONE  # settings that GGUF cannot state: the one value that runs, or none
    # Given every tensor under GGUF's name, as a function that reads it, this may add, change or remove any.
    change: Callable[[dict[str, Callable[[], Floats]], Settings], None] | None = None
