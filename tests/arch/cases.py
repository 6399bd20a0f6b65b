"""The small models whose logits are recorded from llama.cpp, by tools/record_logits.py."""

from pathlib import Path

import numpy as np

from minillm.arch import build_program, read_spec
from minillm.backends.spans import Span
from minillm.files.gguf import read_gguf
from minillm.standin import head_size
from tests.models import ENCODERS, EXPERTS, QKV_BIASES, TINY, WINDOW, YARN, tiny_model

RECORDED = Path(__file__).with_name("llama_cpp_logits.json")
CONTEXT = 256
TOKENS = [(1 + 37 * i * i + 11 * i) % 509 for i in range(70)]  # far past every window and original context of 16
SAMPLE = np.s_[4::5, 3:512:32]  # the positions and the logits that are recorded

LONG_ROPE = {"rope.scaling.type": "longrope", "rope.scaling.original_context_length": 64}
OTHER_BIASES = ["attn_output.bias", "ffn_gate.bias", "ffn_up.bias", "ffn_down.bias"]
DEEPSEEK_LITE = YARN | {"rope.scaling.yarn_log_multiplier": 0.0707, "attention.q_lora_rank": 0}
DEEPSEEK_LITE |= dict.fromkeys(("expert_gating_func", "expert_weights_norm", "expert_weights_scale"))


def deep_gemma(layers):
    """Weak branches, or so many random layers would magnify llama.cpp's f16 GELU table to several percent."""
    gains = np.linspace(0.03, 0.2, 32)
    norms = {
        f"blk.{i}.{name}.weight": gains for i in range(layers) for name in ("post_attention_norm", "post_ffw_norm")
    }
    return {"layers": layers, "width": 32, "hidden": 32, "tensors": norms}


# Each name begins with its architecture. The values are tiny_model's keywords.
CASES = {architecture: {} for architecture in TINY} | {
    "llama-3": {"optional": ["rope_freqs.weight"], "rope.freq_base": 5e5},
    "llama-linear": {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0},
    "llama-old-linear": {"rope.scale_linear": 2.0, "attention.head_count_kv": None},
    "llama-unscaled": {"rope.scaling.type": "none", "rope.scaling.factor": 4.0},
    "llama-longrope": {"optional": ["rope_factors_long.weight", "rope_factors_short.weight"], **LONG_ROPE},
    "llama-biases": {"optional": QKV_BIASES + OTHER_BIASES},
    "llama-tensor-scales": {"optional": ["attn_q.scale", "attn_output.scale", "ffn_up.scale", "ffn_down.scale"]},
    "llama-odd-sizes": {"width": 140, "heads": 7, "kv_heads": 1, "hidden": 203, "vocabulary": 515},
    "qwen2-yarn": YARN,
    "qwen2-stacked": {"optional": ["attn_qkv.weight", "attn_qkv.bias", "output.weight", "output.bias"]},
    "qwen2-stacked-weights": {"optional": ["attn_qkv.weight", *QKV_BIASES]},
    "gemma2-27b": {"attn_logit_softcapping": None, "final_logit_softcapping": None, **deep_gemma(46)},
    "gemma3-27b": deep_gemma(62),
    "gemma3-no-window": {"layers": 2, "attention.sliding_window": None, "final_logit_softcapping": 3.0, **YARN},
    "gemma3-pattern": {"layers": 3, "attention.sliding_window_pattern": 3, "rope.freq_base_swa": 100.0},
    "phi3-short": {"rope.scaling.original_context_length": CONTEXT, "width": 192, "heads": 2, **WINDOW},
    "granite-no-rope": {"rope.scaling.finetuned": False},
    "mistral3-sharpened": {"rope.scaling.yarn_log_multiplier": 0.0, "rope.scaling.yarn_beta_slow": 0.1},
    "qwen35-draft-layer": {
        "layers": 4,
        "after": {"block_count": 5, "nextn_predict_layers": 1},
    },
    "qwen35-stacked": {"optional": ["attn_qkv_gate.weight", "ssm_beta_alpha.weight", "output.weight"]},
    "gemma4-double-wide": {"feed_forward_length": [128, 128, 128, 128, 256, 256]},
    "gemma4-keys-as-values": {
        "optional": ["rope_freqs.weight"],
        "attention.head_count_kv": [2, 1, 2, 1, 2, 1],
        "attention.shared_kv_layers": 0,
        "embedding_length_per_layer_input": 0,
    },
    "gemma4-published-heads": {
        "layers": 4,
        "heads": 2,
        "kv_heads": 1,
        "attention.sliding_window_pattern": [True, False, True, False],
        "rope.dimension_count": 512,
        "rope.dimension_count_swa": 256,
        "tensors": {"rope_freqs.weight": np.repeat([1, 1e30], [64, 192])},  # most pairs do not turn
        **head_size(512),
        **head_size(256, "_swa"),
    },
    "llama-mixtral": {"expert_count": 8, "expert_used_count": 2},
    "granitemoe-shared": {"expert_shared_feed_forward_length": 96, "hidden": 75},
    "qwen35moe-stacked": {"optional": ["ffn_gate_up_exps.weight"]},
    # With many seeds two experts nearly tie at one position, and llama.cpp's f16 GELU table tips the choice.
    "gemma4-experts": {
        "seed": 5,
        "optional": [*TINY["gemma4"][2], "ffn_gate_up_exps.weight", "ffn_down_exps.scale"],
        **EXPERTS,
    },
    "granitehybrid-experts": {"expert_count": 6, "expert_used_count": 3, "expert_shared_feed_forward_length": 96},
    "granitehybrid-bamba": {"rope.scaling.finetuned": True, "rope.dimension_count": 8, "logit_scale": None},
    "nemotron_h_moe-latent": {"moe_latent_size": 32, "expert_weights_norm": False},
    "qwen3next-stacked": {"optional": ["ssm_in.weight", "ffn_gate_up_exps.weight"]},
    "deepseek2-groups": {
        "expert_count": 12,
        "expert_used_count": 3,
        "expert_group_count": 4,
        "expert_group_used_count": 2,
    },
    "deepseek2-lite": DEEPSEEK_LITE,
    "deepseek2-lite-old": DEEPSEEK_LITE
    | head_size(None, "_mla")
    | {"attention.key_length": 48, "attention.value_length": 32, "attention.head_count_kv": 4}
    | {"optional": ["output.weight", "attn_kv_b.weight"]},
    "lfm2-window": {"attention.head_count_kv": [0, 2, 0, 2], **WINDOW},
}


# The same, for models that give a vector or a score for each of TEXTS.
_HEAD = ["cls.weight", "cls.bias", "cls.output.bias"]
POOLED = {architecture: {} for architecture in ENCODERS} | {
    "bert-first": {"pooling_type": 2, "tokenizer.ggml.token_type_count": 1},
    "bert-ranking": {"pooling_type": 4, "optional": [*ENCODERS["bert"][2], *_HEAD]},
    "modern-bert-silu": {"hidden_activation": "silu", "pooling_type": 2, "attention.sliding_window_pattern": 2},
    # With the usual seed one score is nearly 0, so its relative error says nothing.
    "modern-bert-ranking": {"seed": 1, "pooling_type": 4, "optional": ["cls.output.bias"]},
    "modern-bert-ranking-first": {"pooling_type": 4, "classifier.pooling_type": 2, "classifier.activation": "silu"},
    "gemma-embedding-dense": {
        "dense_2_feat_in": 64,
        "dense_2_feat_out": 96,
        "dense_3_feat_in": 96,
        "dense_3_feat_out": 64,
    },
    "qwen3-last": {"pooling_type": 3},
    "qwen3-mean": {"pooling_type": 1},
    "qwen3-ranking": {"pooling_type": 4, "classifier.output_labels": ["yes", "no"]},
    "llama-both-ways": {"pooling_type": 1, "attention.causal": False},
}
TEXTS = [TOKENS, TOKENS[5:6], TOKENS[20:43], TOKENS[::-1][:9]]


def case_model(folder, name, **changes):
    architecture = max((each for each in TINY | ENCODERS if f"{name}-".startswith(f"{each}-")), key=len)
    return tiny_model(folder, architecture, context=4 * CONTEXT, **((CASES | POOLED)[name] | changes))


def program_of(path):
    file = read_gguf(path)
    return build_program(read_spec(file), file)


def run(engine, batch, tokens=TOKENS, state=None, start=0):
    """Every token's logits, in steps of `batch` tokens. As in llama.cpp, the context chooses LongRoPE's factors."""
    state = state or engine.new_state()
    steps = [(start + at, tokens[at : at + batch]) for at in range(0, len(tokens), batch)]
    return np.concatenate([engine.step([Span(state, at, part, len(part), length=CONTEXT)]) for at, part in steps])


def pool(engine, texts=TEXTS):
    """A row for each text, from one step."""
    return engine.step([Span(engine.new_state(), 0, tokens, len(tokens)) for tokens in texts])


def worst_error(actual, expected):
    """Relative, at the worst position."""
    return (np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()
