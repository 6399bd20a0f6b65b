"""Seeded checkpoints of models that see, as transformers saves them. tools/check_projectors.py records their logits."""

from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from minillm.convert.model import convert
from minillm.convert.projector import convert_projector
from tests.files.checkpoints import write_model
from tests.files.samples import byte_level_tokenizer, write_json
from tests.projectors import MARKERS, picture

RECORDED = Path(__file__).with_name("transformers_image_logits.json")
FIRST_MARKER = 262
# A wide picture that is large enough to be tiled, and a small tall one.
CONTENT = ("See ", picture(75, 43), " and", picture(13, 22), "\nWhat are these?")


def sample(logits):
    """The logits that are recorded: those of a dozen positions, of which the last is the prompt's."""
    return logits[np.linspace(0, len(logits) - 1, 13).astype(int)[1:], 3:512:40]


def _tamed(name, values, case):
    """At their seeded sizes, some tensors would magnify f16's rounding a hundred times."""
    if name.endswith(("_min", "_max")):  # limits that a few values pass
        return np.asarray(values + 1 if name.endswith("_max") else -1 - values)
    is_convolution = "patch_embed" in name and values.ndim > 3
    scales_scores = name.endswith("q_norm.weight") and case["type"] == "gemma4v"
    adds_to_one = name.endswith("layernorm.weight") and case["config"]["model_type"] == "qwen3_5"
    leaves_memory = "linear_attn.out_proj" in name
    return values / 4 if is_convolution or scales_scores or adds_to_one or leaves_memory else values


def write_vision_model(folder, case):
    write_model(folder, case)
    tensors = load_file(path := folder / "model.safetensors")
    save_file({name: _tamed(name, values, case) for name, values in tensors.items()}, path, {"format": "pt"})
    tokenizer = byte_level_tokenizer()
    markers = enumerate(MARKERS[case["type"]], FIRST_MARKER)
    tokenizer["added_tokens"] += [{"id": index, "content": text, "special": True} for index, text in markers]
    write_json(folder / "tokenizer.json", tokenizer)
    write_json(folder / "preprocessor_config.json", case["processor"])
    return folder


def converted_pair(folder, type_name="F16"):
    """The decoder's file and the projector's."""
    convert(folder, model := folder / "model.gguf", type_name, "tiny", threads=1)
    convert_projector(folder, projector := folder / "mmproj.gguf", type_name, "tiny")
    return model, projector
