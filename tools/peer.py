"""Logits from llama.cpp, through llama-cpp-python."""

import ctypes

import llama_cpp
import numpy as np

VERSION = f"llama-cpp-python {llama_cpp.__version__}"


def peer_logits(path, tokens, context, batch=512, threads=1, cache_type="f16", lora=()):
    """Every token's logits, in steps of `batch` tokens. `lora` pairs adapters' paths with their scales."""
    # The binding's YaRN defaults would replace the file's own values; negative ones leave those alone.
    yarn = {"yarn_attn_factor": -1.0, "yarn_beta_fast": -1.0, "yarn_beta_slow": -1.0}
    options = {"n_threads": threads, "n_threads_batch": threads}
    eight_bits = {"type_k": llama_cpp.GGML_TYPE_Q8_0, "type_v": llama_cpp.GGML_TYPE_Q8_0, "flash_attn": True}
    options |= eight_bits if cache_type == "q8_0" else {}
    model = llama_cpp.Llama(str(path), n_ctx=context, logits_all=True, verbose=False, **options, **yarn)
    adapters = [llama_cpp.llama_adapter_lora_init(model.model, bytes(adapter)) for adapter, _ in lora]
    pointers = (llama_cpp.llama_adapter_lora_p_ctypes * len(lora))(*adapters)
    scales = (ctypes.c_float * len(lora))(*(scale for _, scale in lora))
    assert all(adapters) and not llama_cpp.llama_set_adapters_lora(model.ctx, pointers, len(lora), scales)
    for at in range(0, len(tokens), batch):
        model.eval(tokens[at : at + batch])
    logits = np.array(model.scores[: len(tokens)])
    model.close()
    return logits


def peer_rows(path, texts, width, ranks):
    """The pooled row of each list of tokens, not normalised."""
    ranking = {"pooling_type": llama_cpp.LLAMA_POOLING_TYPE_RANK} if ranks else {}
    model = llama_cpp.Llama(str(path), embedding=True, n_threads=1, n_threads_batch=1, verbose=False, **ranking)
    rows = []
    for tokens in texts:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(model.ctx), True)
        ids = (llama_cpp.llama_token * len(tokens))(*tokens)
        assert llama_cpp.llama_decode(model.ctx, llama_cpp.llama_batch_get_one(ids, len(tokens))) == 0
        rows.append(llama_cpp.llama_get_embeddings_seq(model.ctx, 0)[:width])
    model.close()
    return np.array(rows)
