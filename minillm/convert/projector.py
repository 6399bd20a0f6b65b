"""Converts a checkpoint's vision tower to a projector file (mmproj), which llama.cpp loads too."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from minillm.arch.parameters import Outlines
from minillm.arch.vision import TYPES, Projector
from minillm.arch.vision.keys import VisionKeys
from minillm.arch.vision.recipe import Settings
from minillm.convert.checkpoint import read_json, read_tensors
from minillm.convert.model import explained, rounder
from minillm.convert.model_keys import describe
from minillm.errors import ModelError
from minillm.files.gguf import Tensor
from minillm.files.metadata import Metadata
from minillm.files.writer import write_gguf
from minillm.quant.formats import FLOAT_TYPES
from minillm.quant.weights import Floats, Weights

_TOWER = re.compile(
    r"(model\.)?(?=connector\.|vision_|visual\.|embed_vision\.|multi_modal_projector\.)"
    r"((vision_tower|vision_model|visual|embed_vision|multi_modal_projector)\.)*"
)
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_REQUIRED = {"hidden_act": "gelu_pytorch_tanh", "num_channels": 3, "in_channels": 3, "do_resize": True}
_REQUIRED |= {"do_rescale": True, "do_normalize": True}


def _kind(config: Mapping[str, Any]) -> type[Projector] | None:
    kinds = (kind for kind in TYPES.values() if config.get("model_type") in kind.recipe.model_types)
    return next(kinds, None) if config.get("vision_config") else None


def has_projector(config: Mapping[str, Any]) -> bool:
    """Whether config.json is that of a model whose vision tower converts."""
    return _kind(config) is not None


def convert_projector(folder: Path, output: Path, type_name: str, name: str) -> None:
    """Write it whole or not at all. Beside any quantised model it is Q8_0, since fewer bits spoil an encoder."""
    type_name = type_name if type_name == "F16" else "Q8_0"
    with explained(str(folder)):
        config = read_json(folder / "config.json")
        if not (kind := _kind(config)):
            raise ModelError(f"{folder} has no vision tower that minillm can convert")
        decoder, settings = describe(config, name, pools=False).spec, _settings(folder, config, kind)
        metadata = _metadata(kind, settings, decoder.width) | {
            "general.name": name,
            "general.file_type": gguf.LlamaFileType[f"MOSTLY_{type_name}"].value,
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
        }
        stored = _renamed(read_tensors(folder), kind)
        readers = {own: partial(_floats, tensor) for own, tensor in stored.items()}
        tensors: dict[str, Callable[[], Floats]] = dict(readers)
        if kind.recipe.change:
            kind.recipe.change(tensors, settings)
        shapes = {
            own: stored[own].shape if read is readers.get(own) else read().shape[::-1] for own, read in tensors.items()
        }
        kind(VisionKeys(Metadata(metadata), shapes), outlines := Outlines(shapes), decoder)
        for own, shape in outlines.shapes.items():
            if shapes.get(own) != shape:
                raise ModelError(
                    f"the vision tower's {own!r} is missing, or is not {shape[::-1]} as config.json implies"
                )
        types = {own: _stored_type(type_name, own, shape) for own, shape in shapes.items()}

        def rows_of(own: str) -> Iterator[Weights]:
            try:
                yield rounder(types[own], searches=False)(tensors[own]().reshape(-1, shapes[own][0]))
            except FloatingPointError as error:
                raise ModelError(f"tensor {own!r} holds values that are NaN, or too large for {error}") from None

        write_gguf(output, metadata, shapes, types, rows_of)


def _settings(folder: Path, config: dict[str, Any], kind: type[Projector]) -> Settings:
    processor = read_json(folder / "preprocessor_config.json")
    processor |= read_json(folder / "processor_config.json").get("image_processor", {})
    settings = Settings(*map(Metadata, (config, {**kind.recipe.defaults, **config["vision_config"]}, processor)))
    for key, value in {**_REQUIRED, **kind.recipe.requires}.items():
        for stated in (settings.vision, settings.processor, *[settings.model] * (key not in _REQUIRED)):
            if stated.get(key) not in (value, None):
                raise ModelError(f"{folder} sets {key} to {stated[key]!r:.60} for images, which minillm cannot run")
    return settings


def _metadata(kind: type[Projector], settings: Settings, width: int) -> dict[str, Any]:
    _, vision, processor = settings
    keys = {
        "projection_dim": width,
        "image_size": vision.integer("image_size", None),
        "patch_size": vision.integer("patch_size"),
        "embedding_length": vision.integer("hidden_size"),
        "feed_forward_length": vision.integer("intermediate_size"),
        "block_count": vision.integer("num_hidden_layers", None),
        "attention.head_count": vision.integer("num_attention_heads", None),
        "attention.layer_norm_epsilon": vision.number("layer_norm_eps", 1e-6),
        **{key: processor.get(key) or 0.5 for key in ("image_mean", "image_std")},
        **kind.recipe.keys(settings),
    }
    keys |= {key: np.broadcast_to(np.array(keys[key], float), 3) for key in ("image_mean", "image_std")}
    return {
        "general.architecture": "clip",
        "general.type": "mmproj",
        "clip.has_vision_encoder": True,
        "clip.projector_type": kind.type,
        "clip.use_gelu": True,
        **{f"clip.vision.{key}": value for key, value in keys.items() if value is not None},
    }


def _renamed(tensors: dict[str, Tensor], kind: type[Projector]) -> dict[str, Tensor]:
    """The tower's. SigLIP's own pooling head is never run."""
    names, found = kind.recipe.names, {}
    for name, tensor in tensors.items():
        if not (tower := _TOWER.match(name)) or (own := name[tower.end() :]).startswith("head."):
            continue
        pattern = _NUMBER.sub("#", own).replace(".linear.", ".")
        module, _, part = pattern.rpartition(".")
        if pattern not in names and module not in names:
            raise ModelError(f"the model has a tensor {name!r} that {kind.type} lacks")
        if tensor.type.name not in FLOAT_TYPES:
            raise ModelError(f"{name!r} should hold F32, F16 or BF16 weights")
        found[(names.get(pattern) or f"{names[module]}.{part}").replace("#", "".join(_NUMBER.findall(own)))] = tensor
    return found


def _floats(tensor: Tensor) -> Floats:
    values = np.array((weights := tensor.weights()).to_floats()).reshape(tensor.shape[::-1])
    weights.release()
    return values


def _stored_type(type_name: str, name: str, shape: tuple[int, ...]) -> str:
    """Rows that are not whole blocks stay F16, as in llama.cpp's files."""
    if len(shape) != 2 or "position_embd" in name:
        return "F16" if type_name == "F16" and name.startswith("v.patch_embd.weight") else "F32"
    return "F16" if type_name == "Q8_0" and shape[0] % 32 else type_name
