"""Seeded checkpoints and adapters, as transformers and peft save them. tools/check_converted.py records both."""

import re
import zlib
from collections import defaultdict
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from minillm.arch import build_program, read_spec
from minillm.arch.adapters import Adapter
from minillm.backends import bind
from minillm.backends.spans import Span
from minillm.files.gguf import read_gguf
from tests.arch.cases import CONTEXT, TOKENS, run
from tests.files.samples import byte_level_tokenizer, write_json

RECORDED = Path(__file__).with_name("transformers_logits.json")
SAMPLE = np.s_[9::10, 3:512:40]  # the positions and the logits that are recorded
_LAYER = re.compile(r"(?<=layers\.)\d+|(?<=layer\.)\d+")


def folded(shapes):
    """Tensors' names and shapes in less room: `NAME SHAPE` with # for the layer, and the layers that have it."""
    layers = defaultdict(str)
    for name, shape in sorted(shapes.items()):
        layers[" ".join([_LAYER.sub("#", name), *map(str, shape)])] += "".join(_LAYER.findall(name)) or "-"
    return dict(layers)


def _seeded(name, shape):
    """Values that F16 holds exactly."""
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    if name.endswith(("_blocks", "_scales")):
        return rng.integers(*((0, 256) if name.endswith("_blocks") else (120, 123)), shape, np.uint8)
    if len(shape) < 2:
        return np.asarray(rng.uniform(-0.5, 0.5, shape) + (0 if "bias" in name else 0.8), np.float16)
    return rng.normal(0, 0.05 if "lora" in name else shape[-1] ** -0.5, shape).astype(np.float16)


def write_weights(path, tensors):
    shapes = {
        name.replace("#", layer): tuple(map(int, shape))
        for (name, *shape), layers in zip(map(str.split, tensors), tensors.values(), strict=True)
        for layer in layers
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: _seeded(name, shape) for name, shape in shapes.items()}, path, {"format": "pt"})


def write_model(folder, case):
    write_weights(folder / "model.safetensors", case["tensors"])
    write_json(folder / "config.json", case["config"])
    write_json(folder / "tokenizer.json", byte_level_tokenizer())
    return folder


def add_prediction_head(folder):
    """To a Qwen3.5 checkpoint, whose fourth layer has attention. transformers itself saves none."""
    tensors = load_file(path := folder / "model.safetensors")
    shapes = {
        f"layers.0.{name.partition('layers.3.')[2]}": x.shape for name, x in tensors.items() if "layers.3." in name
    }
    (width,) = shapes["layers.0.input_layernorm.weight"]
    shapes |= {f"{name}.weight": (width,) for name in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")}
    shapes["fc.weight"] = (width, 2 * width)
    save_file(tensors | {f"mtp.{name}": _seeded(name, shape) for name, shape in shapes.items()}, path)


def write_adapter(folder, case):
    write_weights(folder / "adapter_model.safetensors", case["tensors"])
    write_json(folder / "adapter_config.json", case["config"])
    return folder


def logits_of(path, *adapters):
    file = read_gguf(path)
    applied = [Adapter(read_gguf(adapter), "adapter") for adapter in adapters]
    program = build_program(read_spec(file), file, adapters=applied)
    return run(bind(program, CONTEXT, "reference")[1], len(TOKENS))


def vector_of(path):
    file = read_gguf(path)
    engine = bind(build_program(read_spec(file), file), len(TOKENS), "reference")[1]
    return engine.step([Span(engine.new_state(), 0, TOKENS, len(TOKENS))])
