"""Small models with prediction heads, whose logits are recorded from llama.cpp by tools/record_heads.py."""

from pathlib import Path

import numpy as np

from minillm.arch import read_spec, tensor_shapes
from minillm.arch.prediction import head_program, head_spec
from minillm.backends.spans import Span
from minillm.files.gguf import read_gguf
from minillm.files.writer import write_gguf
from minillm.quant.weights import Weights
from tests.arch.cases import CONTEXT, TOKENS, program_of
from tests.models import _floats, tiny_model

RECORDED = Path(__file__).with_name("llama_cpp_heads.json")
SAMPLE = np.s_[:, 3:512:32]
READ, GUESSED = TOKENS[:40], TOKENS[40:44]  # by the model; and then by the head, each from the hidden row before
NORM = "nextn.shared_head_norm.weight"
# Each name begins with its architecture: whether the head has a file of its own, and its optional tensors.
HEAD_CASES = {
    "qwen35": (False, [NORM]),
    "qwen35-sibling": (True, []),
    "qwen35-own-tables": (False, [NORM, "nextn.embed_tokens.weight", "nextn.shared_head_head.weight"]),
    "qwen35moe": (False, [NORM]),
    "qwen3next": (False, [NORM]),
    "gemma4": (True, ["rope_freqs.weight", "layer_output_scale.weight"]),
}


def with_head(folder, name, changes=(), **keys):
    """The paths of the model and of its head. `changes` are to the head's metadata."""
    architecture, (apart, optional) = name.partition("-")[0], HEAD_CASES[name]
    model = read_gguf(tiny_model(folder, architecture, **keys))
    spec, metadata = read_spec(model), dict(model.metadata)
    if architecture == "gemma4":
        metadata = {key.replace("gemma4.", "gemma4-assistant."): value for key, value in metadata.items()}
        own = {"block_count": 3, "nextn_predict_layers": 3, "embedding_length": 32, "embedding_length_out": spec.width}
        own |= {"attention.sliding_window_pattern": np.array([True, True, False]), "attention.shared_kv_layers": 3}
        own |= {"embedding_length_per_layer_input": 0}
        metadata["general.architecture"], kept = "gemma4-assistant", []
    else:
        own = {"block_count": len(spec.layers) + 1, "nextn_predict_layers": 1}
        kept = [each for each in model.tensors if not (apart and each.startswith("blk."))]
    prefix = metadata["general.architecture"]
    metadata |= {f"{prefix}.{key}": value for key, value in (own | dict(changes)).items()}
    shapes = tensor_shapes(
        head_spec(spec, metadata), {*optional, *(f"blk.{i}.{each}" for i in range(9) for each in optional)}
    )
    rng = np.random.default_rng(1)
    values = {each: model.tensors[each].weights().to_floats().copy() for each in kept}
    values |= {each: _floats(architecture, each, rng.random(shape[::-1])) for each, shape in shapes.items()}
    shapes = {each: tuple(model.tensors[each].shape) for each in kept} | shapes
    path = Path(folder) / (f"mtp-{architecture}.gguf" if apart else f"{architecture}-whole.gguf")

    def rows(each):
        return [Weights.from_floats(values[each].reshape(-1, shapes[each][0]))]

    write_gguf(path, metadata, shapes, dict.fromkeys(shapes, "F32"), rows)
    return model.path if apart else path, path


def guessed_logits(backend, model_path, head_path):
    """The head's, for each of GUESSED."""
    file, program = read_gguf(model_path), program_of(model_path)
    model = backend.bind(program.with_hidden(), CONTEXT)
    head = backend.bind(head_program(read_gguf(head_path), file, read_spec(file), program), CONTEXT)
    state, count, logits = model.new_state(), len(READ), []
    hidden = model.run([Span(state, 0, READ, count)])["hidden"]
    if head.program.windows:
        head.step([Span(state := head.new_state(), 0, READ[1:], 1, {"hidden": hidden[:-1]})])
    for ahead, token in enumerate(GUESSED):
        inputs = {"hidden": hidden[-1:]} | ({} if head.program.windows else {"position": np.array([count])})
        row, hidden = head.run(
            [Span(state, count - 1 + ahead * bool(head.program.windows), [token], 1, inputs)]
        ).values()
        logits += [*row]
    return np.array(logits)
