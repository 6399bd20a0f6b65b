"""From a GGUF file to a Program: a family reads the metadata into a ModelSpec, whose forward pass asks for tensors."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

from minillm.arch.adapters import Adapter, Adapters
from minillm.arch.families import FAMILIES, HEADS
from minillm.arch.keys import Keys
from minillm.arch.parameters import FileTensors, Outlines, Parameters, TensorShape
from minillm.arch.prediction import is_head
from minillm.arch.spec import ModelSpec
from minillm.errors import ModelError
from minillm.files.gguf import GgufFile
from minillm.files.metadata import Metadata
from minillm.program import CacheType, Program

__all__ = ["FAMILIES", "HEADS", "ModelSpec", "build_program", "read_spec", "spec_of", "tensor_shapes"]

_SHOWN_NAMES = 3


def read_spec(file: GgufFile) -> ModelSpec:
    """Describe the model, or say why it cannot be run."""
    _refuse_other_kinds(file)
    keys = Keys(file.metadata, file.tensors)
    return FAMILIES[keys.architecture](keys)


def spec_of(metadata: Mapping[str, Any], vocabulary: int = 1) -> ModelSpec:
    """Of a model that has no file yet."""
    keys = Keys(Metadata(metadata), {})
    return replace(FAMILIES[keys.architecture](keys), vocabulary=vocabulary)


def build_program(
    spec: ModelSpec, file: GgufFile, cache_type: CacheType = "f16", adapters: Sequence[Adapter] = ()
) -> Program:
    """Checks each tensor as the forward pass asks for it."""
    tensors, lora = FileTensors(file), Adapters(adapters)
    lora.require_architecture(file.metadata.text("general.architecture"))
    program = Parameters(tensors, spec, cache_type, lora).program()
    idle = _idle_prefixes(spec)
    # A scale for rounding activations is for other engines' kernels.
    unused = [name for name in file.tensors if name not in tensors.taken and not name.endswith(".input_scale")]
    if unused := [name for name in unused if not name.startswith(idle)]:
        shown = ", ".join(repr(name[:80]) for name in unused[:_SHOWN_NAMES]) + ", ..." * (len(unused) > _SHOWN_NAMES)
        raise ModelError(
            f"the model has tensors that minillm's {file.metadata.text('general.architecture')} has no step for "
            f"({shown}), and would answer wrongly without them; use another GGUF of it, or a newer minillm"
        )
    lora.require_applied(file.tensors, idle)
    return program


def _idle_prefixes(spec: ModelSpec) -> tuple[str, ...]:
    """Of the tensors that cannot change this program's output: draft layers, and the heads for other purposes."""
    drafts = tuple(f"blk.{len(spec.layers) + i}." for i in range(spec.draft_layers))
    if not spec.pooling:
        return (*drafts, "cls.", "dense_")
    return (*drafts, "output.") if spec.pooling.labels else (*drafts, "output.", "cls.")


def tensor_shapes(spec: ModelSpec, optional: Container[str]) -> dict[str, TensorShape]:
    """What the forward pass asks for, in a file that has these of the optional tensors."""
    tensors = Outlines(optional)
    spec.forward(Parameters(tensors, spec))
    return tensors.shapes


def _refuse_other_kinds(file: GgufFile) -> None:
    metadata = file.metadata
    kind, architecture = metadata.text("general.type", "model"), metadata.text("general.architecture", "")
    if kind == "mmproj" or architecture == "clip":
        problem = "is a vision projector (mmproj); run the language model that came with it"
    elif kind == "adapter" or "adapter.type" in metadata:
        problem = "is a LoRA adapter; run its base model, and give this with --lora"
    elif kind == "imatrix":
        problem = "is an importance matrix (imatrix) for quantising, not a model"
    elif not file.tensors:
        what = "a vocabulary-only file" if "tokenizer.ggml.tokens" in metadata else "metadata alone"
        problem = f"is {what}: it has no weights to run"
    elif is_head(file):
        problem = "is a prediction head; run the model that it came with, and give this with -md"
    elif not architecture:
        problem = "does not name its architecture (general.architecture is missing)"
    elif architecture not in FAMILIES:
        problem = f"has the unsupported architecture {architecture[:40]!r}; minillm runs {', '.join(FAMILIES)}"
    elif "prism.hadamard.version" in metadata:
        problem = "has Hadamard-rotated weights, which minillm cannot run"
    elif f"{architecture}.rope.global.freq_base" in metadata or any(name.startswith("v.") for name in file.tensors):
        # Such files leave settings to Ollama's own code, so the defaults here would be silently wrong.
        problem = "is in Ollama's own layout (bundled vision tensors or its own keys); use a GGUF made for llama.cpp"
    else:
        return
    raise ModelError(f"{file.path} {problem}")
