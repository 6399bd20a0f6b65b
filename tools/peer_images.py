"""A question about an image, put to llama.cpp through its libmtmd, and to transformers in f32."""

import ctypes
import io

import llama_cpp
import numpy as np
from llama_cpp import mtmd_cpp as mtmd
from PIL import Image

_SILENT = llama_cpp.llama_log_callback(lambda *_: None)


class LlamaCpp:
    def __init__(self, model, projector, threads, flash=True):
        options = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": flash}
        self.llama = llama_cpp.Llama(str(model), n_ctx=4096, verbose=False, **options)
        mtmd.mtmd_helper_log_set(_SILENT, None)
        settings = mtmd.mtmd_context_params_default()
        settings.use_gpu, settings.n_threads, settings.flash_attn_type, settings.warmup = False, threads, flash, False
        self.context = mtmd.mtmd_init_from_file(bytes(projector), self.llama.model, settings)
        assert self.context

    def ask(self, before, data, after):
        """The logits after a prompt that has this image file between two texts. `tokens` is then its length."""
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.llama.ctx), True)
        buffer = (ctypes.c_uint8 * len(data)).from_buffer_copy(data)
        bitmap = mtmd.mtmd_helper_bitmap_init_from_buf(self.context, buffer, len(data), False)
        prompt = before.encode() + mtmd.mtmd_default_marker() + after.encode()
        text, chunks = mtmd.mtmd_input_text(prompt, len(prompt), False, True), mtmd.mtmd_input_chunks_init()
        assert not mtmd.mtmd_tokenize(self.context, chunks, text, (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap), 1)
        end = llama_cpp.llama_pos()
        assert not mtmd.mtmd_helper_eval_chunks(self.context, self.llama.ctx, chunks, 0, 0, 512, True, end)
        mtmd.mtmd_input_chunks_free(chunks)
        mtmd.mtmd_bitmap_free(bitmap)
        self.tokens = end.value
        return self._logits()

    def then(self, token):
        batch = llama_cpp.llama_batch_get_one((llama_cpp.llama_token * 1)(token), 1)
        assert not llama_cpp.llama_decode(self.llama.ctx, batch)
        return self._logits()

    def _logits(self):
        row = llama_cpp.llama_get_logits_ith(self.llama.ctx, -1)
        return np.ctypeslib.as_array(row, (self.llama.n_vocab(),)).copy()


class Transformers:
    def __init__(self, repository, threads, resizer="torchvision"):
        import torch
        from transformers import AutoModelForImageTextToText, AutoProcessor

        torch.set_num_threads(threads)
        self.processor = AutoProcessor.from_pretrained(repository, backend=resizer)
        self.model = AutoModelForImageTextToText.from_pretrained(repository, dtype=torch.float32)

    def prompt(self, question):
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
        return self.processor.apply_chat_template(messages, add_generation_prompt=True)

    def answer(self, data, question, length):
        """The prompt's ids, those of the likeliest answer, and the logits before each of these."""
        inputs = self.processor(text=self.prompt(question), images=[Image.open(io.BytesIO(data))], return_tensors="pt")
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "use_cache": True}
        result = self.model.generate(**inputs, max_new_tokens=length, **options)
        prompt, ids = inputs["input_ids"][0].tolist(), result.sequences[0].tolist()
        return prompt, ids[len(prompt) :], np.concatenate([row.numpy() for row in result.logits])
