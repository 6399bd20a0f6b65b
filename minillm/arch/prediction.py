"""Prediction heads: a few layers that guess the next token from a model's latest token and the hidden row before it.

A head's program takes both, and gives logits and a hidden row of its own, from which it can guess further.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from minillm.arch.families import HEADS
from minillm.arch.parameters import FileTensors, Outlines, Parameters, Target
from minillm.arch.spec import ModelSpec
from minillm.errors import ModelError
from minillm.files.gguf import GgufFile
from minillm.files.metadata import Metadata
from minillm.program import Program


def is_head(file: GgufFile) -> bool:
    """Whether it holds a head and no model."""
    lacks_layers = "blk.0.attn_norm.weight" not in file.tensors
    return any(name.startswith("nextn.") or (lacks_layers and ".nextn." in name) for name in file.tensors)


def head_program(head: GgufFile, model: GgufFile, spec: ModelSpec, program: Program) -> Program:
    """`head` may be the model's own file. `spec` and `program` are the model's."""
    if spec.architecture not in HEADS or spec.pooling:
        raise ModelError(f"minillm runs prediction heads only for {', '.join(HEADS)} models that generate")
    target = Target(Parameters(FileTensors(model), spec), program)
    own = replace(HEADS[spec.architecture](target, head.metadata), scored=spec.scored)
    return Parameters(FileTensors(head), own).program().with_hidden()


def head_spec(spec: ModelSpec, metadata: Mapping[str, Any]) -> ModelSpec:
    """Of a head that has no file yet, for its tensors' shapes."""
    model = Parameters(Outlines(()), spec)
    return HEADS[spec.architecture](Target(model, model.program()), Metadata(metadata))
