"""Every family's recipe, against logits that tools/check_converted.py recorded from transformers and peft."""

import json
from copy import deepcopy

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from minillm.arch import read_spec
from minillm.arch.families import FAMILIES, RECIPES
from minillm.backends.reference import ReferenceBackend
from minillm.convert import model as conversion
from minillm.convert import peft
from minillm.errors import ModelError
from minillm.files.gguf import read_gguf
from minillm.hub.conversions import converted_adapter
from minillm.text.tokenizer import Tokenizer
from tests.arch.cases import worst_error
from tests.arch.head_cases import guessed_logits
from tests.files.checkpoints import (
    RECORDED,
    SAMPLE,
    add_prediction_head,
    logits_of,
    vector_of,
    write_adapter,
    write_model,
)
from tests.files.samples import byte_level_tokenizer, write_json

CASES = {name: case for name, case in json.loads(RECORDED.read_text()).items() if "logits" in case}
ENCODERS = {name: case for name, case in json.loads(RECORDED.read_text()).items() if "vector" in case}
ADAPTED = [name for name in CASES if "adapter" in CASES[name]]


def converted(folder, name, type_name="F16", threads=None):
    output = folder / f"{name}-{type_name}-{threads}.gguf"
    conversion.convert(write_model(folder / name, CASES[name]), output, type_name, "tiny", threads)
    return output


def error_against(record, logits):
    return worst_error(logits[SAMPLE], np.reshape(record["logits"], logits[SAMPLE].shape))


def test_every_family_is_recorded():
    assert set(FAMILIES) <= {*CASES, *ENCODERS}


@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoders_vector_is_that_of_transformers(tmp_path, name):
    conversion.convert(write_model(tmp_path, ENCODERS[name]), tmp_path / "m.gguf", "F16", "tiny")
    assert worst_error(vector_of(tmp_path / "m.gguf"), np.array([ENCODERS[name]["vector"]])) < 0.01


@pytest.mark.parametrize("name", CASES)
def test_logits_are_those_of_transformers(tmp_path, name):
    path = converted(tmp_path, name)
    assert name.startswith(read_gguf(path).metadata["general.architecture"])
    assert error_against(CASES[name], logits_of(path)) < 0.01  # the KV cache is f16


@pytest.mark.parametrize(
    ("name", "lost"), [("granite", "orders"), ("qwen35", "orders"), ("qwen35", "values"), ("gemma2", "values")]
)
def test_a_wrong_recipe_would_show(tmp_path, monkeypatch, name, lost):
    module = f"minillm.arch.families.{name.replace('-', '_')}"
    monkeypatch.setattr(f"{module}.RECIPE", RECIPES[name]._replace(**{lost: {}}))
    assert not error_against(CASES[name], logits_of(converted(tmp_path, name))) < 0.05


def test_mxfp4_blocks_are_kept_exactly(tmp_path):
    tensor = read_gguf(converted(tmp_path, "gpt-oss-mxfp4", "Q4_K_M")).tensors["blk.1.ffn_up_exps.weight"]
    stored = load_file(tmp_path / "gpt-oss-mxfp4" / "model.safetensors")
    codes, exponents = (stored[f"model.layers.1.mlp.experts.gate_up_proj_{part}"] for part in ("blocks", "scales"))
    e2m1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()
    values = e2m1[np.stack([codes & 15, codes >> 4], -1)] * 2.0 ** (exponents[..., None, None] - 127.0)
    assert tensor.type.name == "MXFP4"
    assert np.array_equal(tensor.weights().to_floats().ravel(), values[:, 1::2].ravel())


def test_experts_convert_the_same_apart_or_stacked(tmp_path):
    """Qwen3.5's are published stacked, and transformers saves them apart."""
    apart, path = converted(tmp_path, "qwen35moe"), tmp_path / "qwen35moe" / "model.safetensors"
    tensors = load_file(path)
    for experts in (f"model.layers.{layer}.mlp.experts" for layer in range(4)):
        gate, up, down = (
            np.stack([tensors.pop(f"{experts}.{i}.{part}_proj.weight") for i in range(4)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{experts}.gate_up_proj": np.concatenate([gate, up], 1), f"{experts}.down_proj": down}
    save_file(tensors | {"mtp.fc.weight": down}, path)
    conversion.convert(path.parent, tmp_path / "stacked.gguf", "F16", "tiny")
    assert (tmp_path / "stacked.gguf").read_bytes() == apart.read_bytes()


@pytest.mark.parametrize("name", ["qwen35", "qwen35moe", "qwen3next"])
def test_a_prediction_head_is_kept_and_changes_no_other_tensor(tmp_path, name):
    plain = read_gguf(converted(tmp_path, name, "Q4_K_M"))
    add_prediction_head(tmp_path / name)
    conversion.convert(tmp_path / name, tmp_path / "whole.gguf", "Q4_K_M", "tiny")
    whole = read_gguf(tmp_path / "whole.gguf")
    assert all(np.array_equal(x.weights().data, whole.tensors[own].weights().data) for own, x in plain.tensors.items())
    assert read_spec(whole).layers == read_spec(plain).layers
    gain = load_file(tmp_path / name / "model.safetensors")["mtp.pre_fc_norm_hidden.weight"].astype(np.float32)
    assert np.array_equal(whole.tensors["blk.4.nextn.hnorm.weight"].weights().to_floats()[0], gain + 1)
    assert np.isfinite(guessed_logits(ReferenceBackend(), whole.path, whole.path)).all()


def test_glms_prediction_head_is_left_out(tmp_path):
    plain, path = converted(tmp_path, "deepseek2"), tmp_path / "deepseek2" / "model.safetensors"
    save_file(load_file(path) | {"model.layers.4.eh_proj.weight": np.ones((64, 128), np.float16)}, path)
    conversion.convert(path.parent, tmp_path / "whole.gguf", "F16", "tiny")
    assert (tmp_path / "whole.gguf").read_bytes() == plain.read_bytes()


def test_modern_bert_composes_accents_as_its_tokenizer_does(tmp_path):
    def ids(**steps):
        write_json(write_model(tmp_path, ENCODERS["modern-bert"]) / "tokenizer.json", byte_level_tokenizer() | steps)
        conversion.convert(tmp_path, tmp_path / "m.gguf", "F16", "tiny")
        return [*map(Tokenizer.from_gguf(tmp_path / "m.gguf").encode, ["caf\xe9", "cafe\u0301"])]

    composed, apart = ids()
    assert composed != apart and ids(normalizer={"type": "NFC"}) == [composed, composed]


def test_threads_and_passes_change_no_byte(tmp_path, monkeypatch):
    whole = converted(tmp_path, "qwen35moe", "Q4_K_M", threads=1)
    monkeypatch.setattr(conversion, "_WEIGHTS_A_PASS", 450)
    assert converted(tmp_path, "qwen35moe", "Q4_K_M", threads=5).read_bytes() == whole.read_bytes()
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(whole).tensors}
    assert [types[f"blk.0.ffn_{part}.weight"] for part in ("up_exps", "gate_inp")] == ["Q5_0", "F32"]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"model_type": "mamba"}, "is a 'mamba' model, which minillm cannot run; it runs bert, "),
        ("mistral3-vision", {"model_type": "mistral4"}, "is a 'mistral4' model"),
        ("qwen3", {"architectures": ["Qwen3ForSequenceClassification"]}, "is a Qwen3ForSequenceClassification"),
        ("granite", {"layer_types": ["attention", "mamba"] * 2}, "has 'mamba' as layer 1"),
        ("granitehybrid", {"mamba_n_groups": 2}, "sets mamba_n_groups to 2"),
        ("granitehybrid", {"time_step_limit": [0.0, 0.1]}, "sets time_step_limit"),
        ("nemotron_h", {"hybrid_override_pattern": "ME*-"}, "layer of kind '-'"),
        ("nemotron_h", {"mlp_hidden_act": "gelu"}, "sets mlp_hidden_act to 'gelu'"),
        ("nemotron_h", {"n_groups": 3}, "8 heads in 3 groups"),
        ("granitemoe", {"num_experts_per_tok": 5}, "expert_used_count is 5"),
        ("gemma2", {"layer_types": ["full_attention"] * 4}, "has 'full_attention' as layer 0"),
        ("gemma3", {"query_pre_attn_scalar": 20}, "sets query_pre_attn_scalar to 20"),
        ("gemma3", {"use_bidirectional_attention": True}, "sets use_bidirectional_attention"),
        ("gemma3", {"hidden_activation": "relu"}, "sets hidden_activation to 'relu'"),
        ("qwen3moe", {"norm_topk_prob": False}, "sets norm_topk_prob to False"),
        ("smollm3", {"no_rope_layers": [1, 0, 1, 0]}, "no_rope_layers"),
        ("gpt-oss", {"swiglu_limit": 9.0}, "sets swiglu_limit to 9.0"),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "beta_fast": 8}}, "its own beta_fast"),
    ],
)
def test_what_would_not_run_is_refused_from_its_config(name, changes, message):
    config = deepcopy(CASES[name]["config"])
    conversion.check_config(config, "m")
    config.get("text_config", config).update(changes)
    with pytest.raises(ModelError, match=message) as raised:
        conversion.check_config(config, "m")
    assert "download" not in str(raised.value)


@pytest.mark.parametrize(
    "name", ["gemma4-experts", "qwen35moe-vision", "lfm2", "phi3", "gpt-oss-mxfp4", "nemotron_h_moe", "deepseek2-lite"]
)
def test_any_wrong_setting_passes_or_is_refused(name):
    refused, config = 0, deepcopy(CASES[name]["config"])
    settings = config.get("text_config", config)
    for key, right in list(settings.items()):
        for settings[key] in [None, 0, -1, 2**70, 1e300, "a", [], [1, "a"], {"a": None}]:
            try:
                conversion.check_config(config, "m")
            except ModelError:
                refused += 1
        settings[key] = right
    assert refused


@pytest.mark.parametrize("name", ADAPTED)
def test_adapted_logits_are_those_of_peft(tmp_path, name):
    base, record = converted(tmp_path, name), CASES[name]["adapter"]
    peft.convert_adapter(write_adapter(tmp_path / "a", record), tmp_path / "a.gguf", read_gguf(base).metadata, "a")
    assert error_against(record, logits_of(base, tmp_path / "a.gguf")) < 0.01
    assert np.abs(np.subtract(record["logits"], CASES[name]["logits"])).max() > 0.05 * np.abs(record["logits"]).max()


def test_an_adapter_is_converted_once_for_each_shape_of_base(tmp_path, monkeypatch):
    monkeypatch.setenv("MINILLM_CACHE", str(tmp_path / "cache"))
    base = read_gguf(converted(tmp_path, "llama")).metadata
    folder = write_adapter(tmp_path / "a", CASES["llama"]["adapter"])
    path = converted_adapter(folder, base, "user/a")
    written = path.stat().st_mtime_ns
    assert converted_adapter(folder, base, "user/a") == path and path.stat().st_mtime_ns == written
    base["llama.attention.head_count_kv"] = 4
    with pytest.raises(ModelError, match=r"another model: .*'blk.0.attn_k.weight' \[64, 32\], .* is \[64, 64\]"):
        converted_adapter(folder, base, "user/a")


UP = "base_model.model.model.layers.#.mlp.up_proj"


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"use_dora": True}, {}, "is a DoRA adapter"),
        ({"peft_type": "IA3"}, {}, "is a 'IA3' adapter"),
        ({"bias": "all"}, {}, "biases"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "'pissa_niter_4' may have changed"),
        ({"init_lora_weights": "astra"}, {}, "'astra' may have changed"),
        ({"init_lora_weights": "OLoRA"}, {}, "'OLoRA' may have changed"),
        ({"init_lora_weights": "yet_to_be_invented"}, {}, "init_lora_weights"),
        ({"kasa_config": {"beta": 1e-4}}, {}, "sets 'kasa_config'.*merge"),
        ({"alpha_pattern": {"(": 1}}, {}, "alpha_pattern cannot be matched"),
        ({"lora_alpha": "6"}, {}, "'lora_alpha' should be a finite number"),
        ({}, {f"{UP}.lora_A.weight 4 64": "7"}, "needs an A and a B"),
        (
            {},
            {f"{UP}.lora_A.weight 4 64": "7", f"{UP}.lora_B.weight 128 4": "7"},
            "adapts 'model.layers.7.mlp.up_proj'",
        ),
        ({}, {f"{UP}.lora_magnitude_vector 128": "0"}, "lora_magnitude_vector', which is not a LoRA factor"),
        ({"modules_to_save": ["score"]}, {"base_model.model.score.weight 2 64": "-"}, "holds 'score.weight'"),
        ({}, {"base_model.model.lm_head.weight 512 32": "-"}, r"another model: .*\(512, 32\).*\(512, 64\)"),
    ],
)
def test_an_adapter_that_is_not_plain_lora_is_refused(tmp_path, settings, tensors, message):
    record, base = deepcopy(CASES["llama"]["adapter"]), read_gguf(converted(tmp_path, "llama")).metadata
    record["config"] |= settings
    record["tensors"] |= {key: record["tensors"].get(key, "") + layers for key, layers in tensors.items()}
    with pytest.raises(ModelError, match=message):
        peft.convert_adapter(write_adapter(tmp_path / "a", record), tmp_path / "a.gguf", base, "a")
    assert not (tmp_path / "a.gguf").exists()


@pytest.mark.parametrize("start", [True, False, "gaussian", "eva", "orthogonal", "mica", "nora"])
def test_a_start_that_leaves_the_base_alone_is_plain_lora(tmp_path, start):
    record, model = deepcopy(CASES["llama"]["adapter"]), converted(tmp_path, "llama")
    record["config"] |= {"init_lora_weights": start, "a_later_option": None}
    peft.convert_adapter(write_adapter(tmp_path / "a", record), tmp_path / "a.gguf", read_gguf(model).metadata, "a")
    assert error_against(record, logits_of(model, tmp_path / "a.gguf")) < 0.01
