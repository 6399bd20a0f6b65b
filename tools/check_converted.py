"""Check conversion of each family against transformers, peft and llama.cpp, on small random models.

It needs torch, transformers, peft, llama-cpp-python and a llama.cpp checkout:

    PYTHONPATH=LLAMA_CPP:LLAMA_CPP/gguf-py python -m tools.check_converted [--record] [CASE]...

Each figure is the relative error of the logits, at the worst position, against transformers'. `--record` keeps a sample
of those for the tests.
"""

import argparse
import json
import tempfile
import warnings
from pathlib import Path

import gguf
import numpy as np
import peft
import torch
import transformers
from conversion import get_model_class
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from minillm.convert.model import convert
from minillm.convert.peft import convert_adapter
from minillm.files.gguf import read_gguf
from tests.arch.cases import CONTEXT, TOKENS, worst_error
from tests.files.checkpoints import RECORDED, SAMPLE, folded, logits_of, vector_of, write_adapter, write_model
from tools.peer import peer_logits, peer_rows

SHARED = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def rope(kind, **settings):
    stretch = {"factor": CONTEXT / 16, "original_max_position_embeddings": 16}
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **stretch, **settings}}


GEMMA = {"head_dim": 32, "sliding_window": 8, "final_logit_softcapping": 3.0}
GEMMA3 = GEMMA | {"query_pre_attn_scalar": 32, "num_hidden_layers": 6}
GEMMA4 = GEMMA | {"global_head_dim": 64, "layer_types": 2 * ["sliding_attention", "full_attention"]}
GEMMA4_SMALL = GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA4_SMALL |= {"vocab_size_per_layer_input": 512, "hidden_size_per_layer_input": 32}
GEMMA4_LARGE = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
QWEN35 = {"head_dim": 32, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
QWEN35 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
GRANITE = {"embedding_multiplier": 2, "residual_multiplier": 0.6, "attention_multiplier": 0.4, "logits_scaling": 4}
GRANITE4 = GRANITE | {"layer_types": 4 * ["attention"], "position_embedding_type": "rope", "mamba_n_heads": 8}
GRANITE4 |= {"shared_intermediate_size": 96}
MISTRAL3 = {"head_dim": 32}
MISTRAL3 |= rope("yarn", beta_fast=32.0, beta_slow=1.0, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.5)
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
NARROW_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GPT_OSS = EXPERTS | {"head_dim": 32, "sliding_window": 8} | rope("yarn", truncate=False)
QWEN3VL = {"head_dim": 32, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}}
MAMBA = GRANITE4 | {
    "layer_types": ["mamba", "attention", "mamba", "mamba"],
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
}
MAMBA |= {"position_embedding_type": "nope"}
NEMOTRON = {"head_dim": 32, "mamba_num_heads": 8, "mamba_head_dim": 24, "n_groups": 2, "ssm_state_size": 16}
NEMOTRON_MOE = NEMOTRON | {"hybrid_override_pattern": "ME*E", "n_routed_experts": 4, "routed_scaling_factor": 2.5}
NEMOTRON_MOE |= {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 96}
LATENT = {"kv_lora_rank": 32, "qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 16, "q_lora_rank": 48}
LATENT |= {"num_key_value_heads": 4, "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LITE = LATENT | {"q_lora_rank": None, "first_k_dense_replace": 1, "n_routed_experts": 6}  # with 8, a router ties
GROUPS = {"first_k_dense_replace": 1, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
MODELS = {
    "llama": ("Llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0) | {"attention_bias": True}),
    "llama-mixtral": ("Mixtral", EXPERTS),
    "qwen2": ("Qwen2", rope("yarn")),
    "qwen3": ("Qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3moe": ("Qwen3Moe", NARROW_EXPERTS | {"head_dim": 32, "norm_topk_prob": True}),
    "qwen35": ("Qwen3_5Text", QWEN35),
    "qwen35moe": ("Qwen3_5MoeText", QWEN35 | NARROW_EXPERTS | {"shared_expert_intermediate_size": 96}),
    "gemma2": ("Gemma2", GEMMA | {"query_pre_attn_scalar": 32, "attn_logit_softcapping": 2.0}),
    "gemma3": ("Gemma3Text", GEMMA3),
    "gemma4": ("Gemma4Text", GEMMA4_SMALL),
    "gemma4-experts": ("Gemma4Text", GEMMA4_LARGE | NARROW_EXPERTS | {"enable_moe_block": True, "top_k_experts": 2}),
    "phi3": (
        "Phi3",
        rope("longrope", short_factor=6 * [1.5], long_factor=6 * [3.0], partial_rotary_factor=0.75)
        | {"original_max_position_embeddings": 16},
    ),
    "granite": ("Granite", GRANITE),
    "granite-4": (
        "GraniteMoeHybrid",
        GRANITE4 | {"num_local_experts": 0, "num_experts_per_tok": 0, "intermediate_size": 96},
    ),
    "granitemoe": ("GraniteMoe", GRANITE | EXPERTS),
    "granitemoe-4": ("GraniteMoeHybrid", GRANITE4 | EXPERTS),
    "granitehybrid": (
        "GraniteMoeHybrid",
        MAMBA | {"num_local_experts": 0, "num_experts_per_tok": 0, "intermediate_size": 96},
    ),
    "granitehybrid-experts": ("GraniteMoeHybrid", MAMBA | EXPERTS),
    "nemotron_h": ("NemotronH", NEMOTRON | {"hybrid_override_pattern": "M*M-"}),
    "nemotron_h_moe": ("NemotronH", NEMOTRON_MOE),
    "nemotron_h_moe-latent": ("NemotronH", NEMOTRON_MOE | {"moe_latent_size": 32}),
    "qwen3next": ("Qwen3Next", QWEN35 | NARROW_EXPERTS | {"shared_expert_intermediate_size": 96}),
    "gpt2": ("GPT2", {"n_ctx": CONTEXT, "num_key_value_heads": 4}),
    "smollm3": ("SmolLM3", {}),
    "mistral3": ("Ministral3", MISTRAL3),
    "lfm2": ("Lfm2", {"full_attn_idxs": [1, 3], "block_ff_dim": 128, "block_multiple_of": 32}),
    "lfm2moe": ("Lfm2Moe", NARROW_EXPERTS | {"layer_types": 2 * ["conv", "full_attention"], "num_dense_layers": 1}),
    "gpt-oss": ("GptOss", GPT_OSS),
    "gpt-oss-mxfp4": ("GptOss", GPT_OSS | rope("yarn") | {"sliding_window": 6}),  # with 8, a router ties
    "qwen3vl": ("Qwen3VLText", QWEN3VL),
    "qwen3vlmoe": ("Qwen3VLMoeText", QWEN3VL | NARROW_EXPERTS | {"moe_intermediate_size": 96}),
    "deepseek2": ("Glm4MoeLite", LATENT),
    "deepseek2-lite": ("DeepseekV2", LITE | rope("yarn", mscale=0.707, mscale_all_dim=0.707)),
    "deepseek2-v2": ("DeepseekV2", LATENT | GROUPS | {"topk_method": "group_limited_greedy"}),
    "deepseek2-v3": ("DeepseekV3", LATENT | GROUPS | rope("yarn", mscale=1.0, mscale_all_dim=1.0)),
    "gemma3-vision": ("Gemma3Text", GEMMA3 | {"final_logit_softcapping": None}),
    "gemma4-vision": ("Gemma4Text", GEMMA4_LARGE),
    "qwen35moe-vision": ("Qwen3_5MoeText", QWEN35 | NARROW_EXPERTS | {"shared_expert_intermediate_size": 96}),
    "mistral3-vision": ("Ministral3", MISTRAL3),
}
ENCODERS = {
    "bert": ("Bert", {}),
    "bert-roberta": ("XLMRoberta", {"pad_token_id": 1, "type_vocab_size": 1}),
    "nomic-bert": ("NomicBert", {"num_key_value_heads": 4}),
    "modern-bert": ("ModernBert", {"local_attention": 8, "cls_token_id": 1, "sep_token_id": 2}),
    "gemma-embedding": ("Gemma3Text", GEMMA3 | {"use_bidirectional_attention": True, "final_logit_softcapping": None}),
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
VISION |= {"depth": 1, "num_heads": 1, "out_hidden_size": 64, "image_size": 32, "patch_size": 4}
WRAPPERS = {"gemma3-vision": "Gemma3", "gemma4-vision": "Gemma4", "qwen35moe-vision": "Qwen3_5Moe"}
WRAPPERS |= {"mistral3-vision": "Mistral3", "qwen3vl": "Qwen3VL", "qwen3vlmoe": "Qwen3VLMoe"}
# Published checkpoints, many older than version 5 of transformers, state these otherwise. None removes a setting.
AS_PUBLISHED = {
    "deepseek2": {"first_k_dense_replace": 1, "mlp_layer_types": None},
    **{name: {"layer_types": 4 * ["attention"]} for name in ("granite-4", "granitemoe-4")},
    **{name: {"layer_types": MAMBA["layer_types"]} for name in ("granitehybrid", "granitehybrid-experts")},
    "nemotron_h": dict.fromkeys(("layers_block_type", "num_experts_per_tok", "n_routed_experts"))
    | {"hybrid_override_pattern": "M*M-", "num_hidden_layers": 4},
    "gemma3-vision": dict.fromkeys(("rope_parameters", "layer_types", "_sliding_window_pattern"))
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma4-vision": {"per_layer_config": None, "global_head_dim": 64, "num_global_key_value_heads": 1},
}
LINEAR = {"target_modules": "all-linear", "r": 4, "lora_alpha": 6}
ADAPTERS = {
    "llama": LINEAR | {"use_rslora": True, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {r"layers\.1\..*": 12}},
    "deepseek2": LINEAR | {"target_modules": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]},
    "qwen2": LINEAR | {"target_modules": ["embed_tokens", "lm_head"], "lora_alpha": 16},
    "qwen3": LINEAR | {"modules_to_save": ["lm_head"]},  # which is tied to the embedding
    "gemma3": LINEAR | {"modules_to_save": ["embed_tokens", "input_layernorm"]},
    **dict.fromkeys(("qwen35", "phi3", "granite-4", "lfm2", "gemma3-vision"), LINEAR),
    "granitehybrid": LINEAR | {"target_modules": ["in_proj", "q_proj", "input_linear", "output_linear"]},
    "nemotron_h": LINEAR | {"target_modules": ["in_proj", "q_proj", "up_proj"]},
    "qwen3next": LINEAR | {"target_modules": ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj"]},
}


def shapes_in(path):
    with safe_open(path, "pt") as file:
        return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118


def model_class(name):
    return transformers.AutoModelForImageTextToText if name in WRAPPERS else transformers.AutoModelForCausalLM


def saved_layout(name, folder):
    """The config and tensor shapes that transformers saves."""
    kind, settings = MODELS[name]
    config = getattr(transformers, f"{kind}Config")(**SHARED | settings)
    if name in WRAPPERS:
        wrapper = getattr(transformers, f"{WRAPPERS[name]}Config")
        deepstack = {"deepstack_visual_indexes": [0]} if name.startswith("qwen3vl") else {}
        config = wrapper(text_config=config.to_dict(), vision_config=VISION | deepstack)
    model_class(name).from_config(config).save_pretrained(folder)
    stated, shapes = json.loads((folder / "config.json").read_text()), shapes_in(folder / "model.safetensors")
    text = stated.get("text_config", stated)
    for key, value in AS_PUBLISHED.get(name, {}).items():
        text.pop(key, None) if value is None else text.update({key: value})
    if name == "qwen3vlmoe":  # its experts are published transposed
        shapes |= {key: [shape[0], *shape[:0:-1]] for key, shape in shapes.items() if ".experts." in key}
    if name.endswith("-mxfp4"):
        stated["quantization_config"] = {"quant_method": "mxfp4", "dequantize": True}
        for tensor in [tensor for tensor in shapes if tensor.endswith("_proj")]:
            count, columns, rows = shapes.pop(tensor)
            blocks = [count, rows, columns // 32]
            shapes |= {f"{tensor}_blocks": [*blocks, 16], f"{tensor}_scales": blocks}
    return {"config": stated, "tensors": folded(shapes)}


def by_llama_cpp(folder, class_name):
    # The tokenizer is not converted, but Gemma's converter counts its entries to trim the embedding.
    vocabulary = {"model": {"vocab": {str(i): i for i in range(SHARED["vocab_size"])}}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(vocabulary))
    # It would add to norms, and take exponentials, in the checkpoint's own precision.
    tensors = load_file(path := folder / "model.safetensors")
    save_file({name: x.astype(np.float32) if x.dtype == np.float16 else x for name, x in tensors.items()}, path)
    converter = get_model_class(class_name)
    getattr(converter, "Ministral3Model", converter).set_vocab = lambda self: None
    converter.no_mtp = True
    # Read through transformers, a dense Nemotron's config gains experts, and the converter believes in them.
    stated = json.loads((folder / "config.json").read_text())
    own_config = {"hparams": stated} if "hybrid_override_pattern" in stated else {}
    converter(folder, gguf.LlamaFileType.ALL_F32, folder / "theirs.gguf", **own_config).write()
    return folder / "theirs.gguf"


def differing_tensors(ours, theirs):
    """Of those that both files have; llama.cpp's converter stacks some that minillm keeps apart."""
    first, second = (read_gguf(path).tensors for path in (ours, theirs))
    pairs = {
        name: [file[name].weights().to_floats().ravel() for file in (first, second)] for name in first & second.keys()
    }
    return sum(not np.allclose(*pair, rtol=1e-5, atol=0) for pair in pairs.values())


def expected_logits(model, record):
    logits = model.eval()(torch.tensor([TOKENS])).logits[0].numpy()
    record["logits"] = [float(f"{value:.5g}") for value in logits[SAMPLE].ravel()]
    return logits


def check_adapter(name, model, base, folder):
    adapted = peft.get_peft_model(model, peft.LoraConfig(**ADAPTERS[name]))
    adapted.save_pretrained(folder)
    stated = json.loads((folder / "adapter_config.json").read_text()) | {"base_model_name_or_path": None}
    saved = shapes_in(folder / "adapter_model.safetensors")
    shapes = {key: shape for key, shape in saved.items() if "base_layer" not in key}
    record = {"config": stated | {"target_modules": sorted(stated["target_modules"])}, "tensors": folded(shapes)}
    expected = expected_logits(peft.PeftModel.from_pretrained(adapted.unload(), write_adapter(folder, record)), record)
    convert_adapter(folder, path := folder / "adapter.gguf", read_gguf(base).metadata, name)
    found = [logits_of(base, path)]
    # llama.cpp takes no whole tensors, and cannot adapt latent attention's projections.
    if not (stated["modules_to_save"] or name.startswith("deepseek2")):
        found.append(peer_logits(base, TOKENS, CONTEXT, lora=[(path, 1.0)]))
    return record, " and ".join(f"{worst_error(logits, expected):.2%}" for logits in found)


def check_encoder(name, folder):
    """The mean of its last layer."""
    kind, settings = ENCODERS[name]
    shared = {key: value for key, value in SHARED.items() if "Gemma" in kind or key != "num_key_value_heads"}
    transformers.AutoModel.from_config(getattr(transformers, f"{kind}Config")(**shared | settings)).save_pretrained(
        folder
    )
    stated = json.loads((folder / "config.json").read_text())
    record = {"config": stated, "tensors": folded(shapes_in(folder / "model.safetensors"))}
    model = transformers.AutoModel.from_pretrained(write_model(folder, record), attn_implementation="eager").float()
    # RoBERTa gives a padding token no position, and no text holds one.
    positions = torch.arange(len(TOKENS))[None] + 2 * name.endswith("roberta")
    expected = model.eval()(torch.tensor([TOKENS]), position_ids=positions).last_hidden_state.mean(1).numpy()
    convert(folder, path := folder / "ours.gguf", "F16", "tiny")
    found = vector_of(path), peer_rows(path, [TOKENS], expected.size, ranks=False)
    print("|", " | ".join([name, *(f"{worst_error(vector, expected):.2%}" for vector in found)]), "|", flush=True)
    return record | {"vector": [float(f"{value:.5g}") for value in expected[0]]}


def check(name, folder):
    if name in ENCODERS:
        return check_encoder(name, folder)
    record = saved_layout(name, folder)
    model = model_class(name).from_pretrained(write_model(folder, record), attn_implementation="eager").float()
    expected, ours, quantised = expected_logits(model, record), folder / "ours.gguf", folder / "quantised.gguf"
    convert(folder, ours, "F16", "tiny")
    convert(folder, quantised, "Q6_K", "tiny")
    theirs = by_llama_cpp(folder, type(model).__name__)
    found = logits_of(ours), peer_logits(ours, TOKENS, CONTEXT), logits_of(theirs)
    cells = [f"{worst_error(logits, expected):.2%}" for logits in found] + [differing_tensors(ours, theirs)]
    cells.append(np.isfinite(peer_logits(quantised, TOKENS, CONTEXT)).all())
    if name in ADAPTERS:
        record["adapter"], errors = check_adapter(name, model, ours, folder / "adapter")
        cells.append(errors)
    print("|", " | ".join(map(str, [name, *cells])), "|", flush=True)
    return record


@torch.no_grad()
def run_cases(description, cases, check, recorded, heading):
    """The command line: `check(name, folder)` prints a case's row, and returns what is recorded of it."""
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=list(cases))
    parser.add_argument("--record", action="store_true")
    options = parser.parse_args()
    warnings.filterwarnings("error", ".*unused")
    transformers.logging.disable_progress_bar()
    records = json.loads(recorded.read_text()) if recorded.exists() else {}
    print(heading)
    for name in options.cases:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            records[name] = check(name, Path(folder))
        if options.record:
            lines = (f'"{case}":{json.dumps(records[case], separators=(",", ":"))}' for case in sorted(records))
            recorded.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    heading = "| Case | minillm | llama.cpp on minillm's file | minillm on llama.cpp's file | Tensors that differ |"
    heading += " llama.cpp runs Q6_K | With an adapter: minillm and llama.cpp |"
    run_cases(__doc__, [*MODELS, *ENCODERS], check, RECORDED, heading)


if __name__ == "__main__":
    main()
