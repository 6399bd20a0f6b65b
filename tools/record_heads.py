"""Record llama.cpp's logits for the prediction heads of tests/arch/head_cases.py. Needs llama-cpp-python.

Run it from the checkout: python -m tools.record_heads

Only a sample of the logits is kept, so this also prints the reference backend's error over all of them.
"""

import ctypes
import json
import tempfile

import llama_cpp as llama
import numpy as np

from minillm.backends.reference import ReferenceBackend
from tests.arch.cases import CONTEXT, worst_error
from tests.arch.head_cases import GUESSED, HEAD_CASES, READ, RECORDED, SAMPLE, guessed_logits, with_head
from tools.peer import VERSION


def context_of(path, target=None):
    settings, options = llama.llama_model_default_params(), llama.llama_context_default_params()
    settings.load_mtp = True
    options.n_ctx, options.n_threads, options.n_threads_batch = CONTEXT, 1, 1
    if target:
        options.ctx_type, options.ctx_other = llama.LLAMA_CONTEXT_TYPE_MTP, target
    context = llama.llama_init_from_model(llama.llama_model_load_from_file(bytes(path), settings), options)
    llama.llama_set_embeddings_nextn(context, True, True)
    return context


def decode(context, tokens, start, states=()):
    """The last token's logits, and every token's hidden row."""
    batch, model = llama.llama_batch_ext_init(context), llama.llama_get_model(context)
    for index, token in enumerate(tokens):
        llama.llama_batch_ext_add_token(batch, 0, token)
        llama.llama_batch_ext_set_pos(batch, index, (llama.llama_pos * 4)(*[start + index] * 4))
        llama.llama_batch_ext_set_output_logits(batch, index, True)
    for index, row in enumerate(states):
        state = llama.llama_embd(row.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), 1, len(row))
        assert llama.llama_batch_ext_set_embd_state(batch, index, state)
    assert llama.llama_process(context, llama.LLAMA_PROCESS_TYPE_DECODE, batch) == 0
    width, vocabulary = (
        llama.llama_model_n_embd_out(model),
        llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model)),
    )
    hidden = [llama.llama_get_embeddings_nextn_ith(context, index)[:width] for index in range(len(tokens))]
    return llama.llama_get_logits_ith(context, len(tokens) - 1)[:vocabulary], np.array(hidden, np.float32)


def peer_guesses(model_path, head_path, shares_cache):
    """Driven as llama.cpp's own speculation drives a head."""
    model = context_of(model_path)
    head, hidden, logits = context_of(head_path, model), decode(model, READ, 0)[1], []
    if not shares_cache:
        decode(head, READ[1:], 1, hidden[:-1])
    for ahead, token in enumerate(GUESSED):
        row, hidden = decode(head, [token], len(READ) + ahead * (not shares_cache), hidden[-1:])
        logits.append(row)
    return np.array(logits)


def main():
    recorded = {"made by": f"tools/record_heads.py with {VERSION}"}
    for name in HEAD_CASES:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            paths = with_head(folder, name)
            theirs, ours = peer_guesses(*paths, name == "gemma4"), guessed_logits(ReferenceBackend(), *paths)
        print(f"{name:24} {worst_error(ours, theirs):8.3%}", flush=True)
        recorded[name] = [[float(f"{logit:.4g}") for logit in row] for row in theirs[SAMPLE]]
    lines = [f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in recorded.items()]
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
