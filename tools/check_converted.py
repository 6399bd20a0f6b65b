"""Check each family end to end: a random transformers model, llama.cpp's converter, then the reference backend.

This meets the keys and tensors that published files really hold. It needs torch, transformers and a llama.cpp checkout:

    PYTHONPATH=LLAMA_CPP:LLAMA_CPP/gguf-py python -m tools.check_converted
"""

import json
import sys
import tempfile
import warnings
from pathlib import Path

import gguf
import torch
import transformers
from conversion import get_model_class

from minillm.backends import bind
from tests.arch.cases import CONTEXT, TOKENS, program_of, run, worst_error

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
MODELS = {
    "llama": ("LlamaConfig", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0)),
    "qwen2": ("Qwen2Config", rope("yarn")),
    "qwen3": ("Qwen3Config", {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen35": (
        "Qwen3_5TextConfig",
        {"head_dim": 32, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    ),
    "gemma2": ("Gemma2Config", GEMMA | {"query_pre_attn_scalar": 32, "attn_logit_softcapping": 2.0}),
    "gemma3": ("Gemma3TextConfig", GEMMA | {"query_pre_attn_scalar": 32, "num_hidden_layers": 6}),
    "gemma4": (
        "Gemma4TextConfig",
        GEMMA
        | {"global_head_dim": 64, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"vocab_size_per_layer_input": 512, "hidden_size_per_layer_input": 32}
        | {"layer_types": 2 * ["sliding_attention", "full_attention"]},
    ),
    "phi3": (
        "Phi3Config",
        rope("longrope", short_factor=6 * [1.5], long_factor=6 * [3.0], partial_rotary_factor=0.75)
        | {"original_max_position_embeddings": 16},
    ),
    "granite": (
        "GraniteConfig",
        {"embedding_multiplier": 12.0, "residual_multiplier": 0.3, "attention_multiplier": 0.1, "logits_scaling": 4.0},
    ),
    "smollm3": ("SmolLM3Config", {}),
    "mistral3": (
        "Ministral3Config",
        {"head_dim": 32}
        | rope("yarn", beta_fast=32.0, beta_slow=1.0, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.5),
    ),
    "lfm2": ("Lfm2Config", {"full_attn_idxs": [1, 3], "block_ff_dim": 128, "block_auto_adjust_ff_dim": False}),
}


def random_model(config_name, settings):
    config = getattr(transformers, config_name)(**SHARED | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32)
    torch.manual_seed(0)
    for weights in model.parameters():
        if weights.ndim == 1:
            weights.add_(torch.rand_like(weights) - 0.7)
        else:
            weights.normal_(0, weights.shape[-1] ** -0.5)
    return model.eval()


def convert(model, folder):
    model.save_pretrained(folder)
    # There is no tokenizer, but Gemma's converter counts one's entries to trim the embedding.
    vocabulary = {"model": {"vocab": {str(i): i for i in range(SHARED["vocab_size"])}}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(vocabulary))
    converter = get_model_class(type(model).__name__)
    converter.set_vocab = lambda self: None
    converter.no_mtp = True
    path = folder / "model.gguf"
    converter(folder, gguf.LlamaFileType.ALL_F32, path).write()
    return path


@torch.no_grad()
def main():
    warnings.filterwarnings("error", ".*unused")
    for name in sys.argv[1:] or MODELS:
        model = random_model(*MODELS[name])
        expected = model(torch.tensor([TOKENS])).logits[0].numpy()
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            ours = run(bind(program_of(convert(model, Path(folder))), CONTEXT, "reference")[1], len(TOKENS))
        print(f"{name:10} {worst_error(ours, expected):.3%}", flush=True)


if __name__ == "__main__":
    main()
