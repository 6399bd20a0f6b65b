"""Files as they really come: each is run correctly, reported, or refused by name."""

import contextlib
import re
import warnings

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minillm import program as ops
from minillm.arch import FAMILIES, build_program, read_spec
from minillm.backends import bind
from minillm.errors import ModelError
from minillm.files.gguf import GgufFile, read_gguf
from minillm.files.metadata import Metadata
from tests.arch.cases import CONTEXT, TOKENS, program_of, run
from tests.models import ENCODERS, TINY, tiny_model


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {architecture: read_gguf(tiny_model(folder, architecture)) for architecture in TINY | ENCODERS}


def changed(file, keys=None, tensors=None):
    metadata = {key: value for key, value in (dict(file.metadata) | (keys or {})).items() if value is not None}
    return GgufFile(file.path, file.version, Metadata(metadata), file.tensors if tensors is None else tensors)


def build(file):
    return build_program(read_spec(file), file)


def test_every_family_has_a_tiny_model():
    assert set(TINY | ENCODERS) == set(FAMILIES)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"general.architecture": "clip"}, "vision projector"),
        ({"general.type": "mmproj"}, "vision projector"),
        ({"general.type": "adapter"}, "LoRA adapter"),
        ({"general.type": "imatrix"}, "importance matrix"),
        ({"general.architecture": None}, "general.architecture"),
        ({"general.architecture": "mamba2"}, "unsupported architecture 'mamba2'"),
        ({"general.architecture": "\x1b[2J"}, r"'\x1b[2J'"),
        ({"llama.expert_count": 8}, "llama.expert_used_count"),
        ({"llama.expert_count": 8, "llama.expert_used_count": 9}, "expert_used_count is 9; it must be from 1 to 8"),
        ({"llama.expert_count": 2**20, "llama.expert_used_count": 2}, "llama.expert_count"),
        ({"llama.expert_count": 8, "llama.expert_used_count": 2}, "no tensor 'blk.0.ffn_gate_inp.weight'"),
        ({"llama.expert_count": 8, "llama.expert_group_count": 2}, "llama.expert_group_used_count"),
        ({"llama.pooling_type": 5}, "llama.pooling_type"),
        ({"llama.rope.global.freq_base": 1e6}, "Ollama"),
        ({"prism.hadamard.version": 1}, "Hadamard"),
        ({"llama.attention.layer_norm_rms_epsilon": None}, "llama.attention.layer_norm_rms_epsilon"),
        ({"llama.block_count": 3}, "no tensor 'blk.2."),
        ({"llama.block_count": 2**40}, "llama.block_count"),
        ({"llama.context_length": 0}, "llama.context_length"),
        ({"llama.embedding_length": 128}, "has shape [64, 512]"),
        ({"llama.attention.head_count": 0}, "llama.attention.head_count"),
        ({"llama.attention.head_count_kv": 3}, "4 query heads cannot share 3"),
        ({"llama.attention.head_count_kv": np.array([2, 2, 2])}, "one integer for each of 2 layers"),
        ({"llama.attention.head_count_kv": np.array([2.0, 2.0])}, "one integer for each of 2 layers"),
        ({"llama.attention.value_length": 8}, "key and value heads differ"),
        ({"llama.rope.dimension_count": 7}, "pairs"),
        ({"llama.rope.dimension_count": 18}, "llama.rope.dimension_count"),
        ({"llama.rope.freq_base": float("nan")}, "llama.rope.freq_base"),
        ({"llama.rope.scaling.type": "dynamic"}, "RoPE scaling 'dynamic'"),
    ],
)
def test_refused_by_name(files, keys, message):
    with pytest.raises(ModelError, match=re.escape(message)):
        build(changed(files["llama"], keys))


def test_a_vocabulary_alone_is_named(files):
    with pytest.raises(ModelError, match="vocabulary-only"):
        read_spec(changed(files["llama"], tensors={}))


def test_bundled_vision_tensors_are_named(tmp_path):
    with pytest.raises(ModelError, match=r"Ollama.*vision"):
        program_of(tiny_model(tmp_path, "gemma3", tensors={"v.blk.0.attn_q.weight": np.ones((4, 4))}))


@pytest.mark.parametrize("architecture", TINY | ENCODERS)
def test_every_tensor_is_used_and_its_shape_is_checked(files, architecture):
    file = files[architecture]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        build_program(read_spec(file), file)
    for name, tensor in file.tensors.items():
        wrong = type(tensor)(**vars(tensor) | {"shape": (tensor.shape[0] + 1, *tensor.shape[1:])})
        with pytest.raises(ModelError, match=re.escape(f"{name!r} has shape")):
            build(changed(file, tensors=file.tensors | {name: wrong}))


def test_a_type_that_cannot_be_read_is_named(tmp_path):
    path = tiny_model(tmp_path)
    field = next(tensor.field for tensor in gguf.GGUFReader(path, "r+").tensors if tensor.name == "output.weight")
    field.parts[-2][0] = gguf.GGMLQuantizationType.I32
    with pytest.raises(ModelError, match=r"output\.weight.*I32"):
        program_of(path)


def test_rope_factors_of_zero_are_refused(tmp_path):
    with pytest.raises(ModelError, match="RoPE factors"):
        program_of(tiny_model(tmp_path, tensors={"rope_freqs.weight": np.zeros(8)}))


@pytest.mark.parametrize(("architecture", "name"), [("llama", "blk.1.attn_sinks.weight"), ("bert", "dense_9.weight")])
def test_a_tensor_that_the_model_would_not_use_is_refused(tmp_path, architecture, name):
    with pytest.raises(ModelError, match=f"no step for .'{name}'"):
        program_of(tiny_model(tmp_path, architecture, tensors={name: np.ones(4)}))


@pytest.mark.filterwarnings("error")
def test_an_embedder_may_keep_its_pooler(tmp_path):
    program_of(tiny_model(tmp_path, "bert", tensors={"cls.weight": np.ones((64, 64)), "cls.bias": np.ones(64)}))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("qwen3", {"tensors": {"dense_2.weight": np.ones((8, 64)), "cls.output.bias": np.ones(2)}}),
        ("gemma4", {"optional": [*TINY["gemma4"][2], "attn_k.weight", "attn_k_norm.weight"]}),
        (
            "qwen35",
            {
                "after": {"block_count": 6, "nextn_predict_layers": 1},
                "tensors": {"blk.5.nextn.enorm.weight": np.ones(64), "blk.5.attn_norm.weight": np.ones(64)},
            },
        ),
    ],
)
def test_spare_tensors_that_published_files_carry_change_nothing(files, tmp_path, architecture, changes):
    paths = files[architecture].path, tiny_model(tmp_path, architecture, **changes)
    assert len(read_gguf(paths[1]).tensors) > len(files[architecture].tensors)
    plain, spare = (run(bind(program_of(path), CONTEXT, "reference")[1], 10, TOKENS[:10]) for path in paths)
    np.testing.assert_array_equal(spare, plain)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8"])
def test_per_layer_arrays_of_any_integer_type(files, dtype):
    counts = {"attention.head_count": 4, "attention.head_count_kv": 2}
    arrays = {f"llama.{key}": np.full(2, count, dtype) for key, count in counts.items()}
    assert read_spec(changed(files["llama"], arrays)) == read_spec(files["llama"])


@pytest.mark.parametrize("architecture", TINY)
def test_the_last_layer_projects_only_the_output_rows(files, architecture):
    program = program_of(files[architecture].path)
    output_only = [op.weights.name for op in program.ops if isinstance(op, ops.Matmul) and op in program.output_only]
    # What follows the mixer, the gate of its output where it has one, and the head.
    usual = 3 if "expert_count" in TINY[architecture][1] else 5
    expected = {"gemma4": 7, "gpt2": 4, "qwen35": 6, "qwen35moe": 8, "lfm2": 6, "lfm2moe": 4}
    expected |= {"granitehybrid": 6, "nemotron_h": 5, "nemotron_h_moe": 5, "qwen3next": 8, "deepseek2": 6}
    assert len(output_only) == expected.get(architecture, usual), output_only


MORE_KEYS = [
    *("nextn_predict_layers", "attention.key_length", "attention.scale", "attention.sliding_window_pattern"),
    *("attention.recurrent_layers", "rope.dimension_count", "rope.freq_base", "rope.scaling.factor"),
    *("rope.scaling.yarn_beta_fast", "rope.scaling.original_context_length", "final_logit_softcapping"),
]
VALUES = st.one_of(
    st.sampled_from([None, True, "yarn", ["a"], [], 2**31, 2**64 - 1, 1e-300]),
    st.integers(-1, 70),
    st.floats(),
    st.lists(st.integers(-1, 8), max_size=6).map(lambda values: np.array(values, np.int32)),
)


@settings(max_examples=1000)
@given(architecture=st.sampled_from(list(TINY)), data=st.data())
def test_any_metadata_gives_a_clean_error_or_a_program_that_runs(files, architecture, data):
    file = files[architecture]
    keys = [key for key in file.metadata if key.startswith(architecture)] + [f"{architecture}.{k}" for k in MORE_KEYS]
    file = changed(file, data.draw(st.dictionaries(st.sampled_from(keys), VALUES, min_size=1, max_size=2)))
    with contextlib.suppress(ModelError):
        program = build_program(read_spec(file), file)
        assert run(bind(program, CONTEXT, "reference")[1], 3, TOKENS[:3]).shape == (3, 512)
