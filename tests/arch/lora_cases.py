"""Seeded LoRA adapters for the small models. tools/record_adapters.py records llama.cpp's logits with them."""

import zlib
from pathlib import Path

import numpy as np

from minillm.arch import build_program, read_spec
from minillm.arch.adapters import Adapter
from minillm.files.gguf import read_gguf
from minillm.files.writer import write_gguf
from minillm.quant.weights import Weights
from tests.arch.cases import case_model

RECORDED = Path(__file__).with_name("llama_cpp_adapted.json")
EMBEDDING = "token_embd.weight"
RECORDED_CASES = ["llama", "llama-tensor-scales", "llama-odd-sizes", "qwen2", "phi3", "gemma3", "qwen35", "lfm2"]
RECORDED_CASES += ["llama-mixtral", "qwen35moe-stacked", "gpt-oss", "gemma4-experts"]


def projections(model):
    """The shape of each matrix that multiplies, or stack of them."""
    shapes = {name: tensor.shape for name, tensor in read_gguf(model).tensors.items() if len(tensor.shape) > 1}
    others = (
        EMBEDDING,
        "position_embd.weight",
        "bias",
        "conv1d.weight",
        "conv.weight",
        "ssm_a",
        "ssm_d",
        "norm.weight",
    )
    return {name: shape for name, shape in shapes.items() if not name.endswith(others)}


def factors(shapes, rank, seed=0):
    """As arrays, laid out as in a file. B A is about a fifth of a small model's matrix."""
    arrays = {}
    for name, (columns, rows, *experts) in shapes.items():
        rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
        a, b = (
            ((rows, rank), (columns, rank))
            if name.endswith(EMBEDDING)
            else ((*experts, rank, columns), (*experts, rows, rank))
        )
        arrays[f"{name}.lora_a"] = (rng.random(a) - 0.5) * np.sqrt(12 / columns)
        arrays[f"{name}.lora_b"] = (rng.random(b) - 0.5) * np.sqrt(0.5 / rank)
    return arrays


def write_adapter(path, arrays, architecture="llama", type_name="F32", **keys):
    """A key given as None is left out."""
    metadata = {"general.architecture": architecture, "general.type": "adapter", "adapter.type": "lora"} | keys
    write_gguf(
        path,
        {key: value for key, value in metadata.items() if value is not None},
        {name: values.shape[::-1] for name, values in arrays.items()},
        dict.fromkeys(arrays, type_name),
        lambda name: [Weights.from_floats(arrays[name].reshape(-1, arrays[name].shape[-1]), type_name)],
    )
    return path


def recorded_case(folder, name):
    """A model, and two adapters with their scales. They differ in rank, type, alpha and the tensors that they adapt."""
    file = read_gguf(model := case_model(folder, name))
    shapes, architecture = projections(model), file.metadata["general.architecture"]
    # llama.cpp passes over this tensor's adapter, and aborts on the embedding's where the head is tied to it.
    shapes.pop("per_layer_model_proj.weight", None)
    shapes |= {EMBEDDING: file.tensors[EMBEDDING].shape} if "output.weight" in shapes else {}
    # With other seeds two experts can nearly tie at some position, and then rounding tips the choice.
    first = write_adapter(
        Path(folder, "a.gguf"), factors(shapes, 4, seed=2), architecture, **{"adapter.lora.alpha": 6.0}
    )
    second = write_adapter(Path(folder, "b.gguf"), factors(dict([*shapes.items()][::2]), 7, 1), architecture, "F16")
    return model, [(first, 0.75), (second, -0.5)]


def adapted_program(model, lora):
    file = read_gguf(model)
    adapters = [Adapter(read_gguf(path), path.name, scale) for path, scale in lora]
    return build_program(read_spec(file), file, adapters=adapters)
