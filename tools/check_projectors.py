"""Check each type of projector, with its decoders, against transformers and llama.cpp's converter.

It needs torch, torchvision, transformers and a llama.cpp checkout:

    PYTHONPATH=LLAMA_CPP:LLAMA_CPP/gguf-py python -m tools.check_projectors [--record] [CASE]...

Each small random model reads a prompt with two pictures that are not square. A figure is the relative error of the
logits at the worst position. `--record` keeps a sample of transformers' logits for the tests.
"""

import json
import re

import gguf
import numpy as np
import tokenizers
import transformers as tf
from conversion import get_model_class
from safetensors.numpy import load_file, save_file

from minillm.backends.reference import ReferenceBackend
from minillm.files.gguf import read_gguf
from tests.arch.cases import worst_error
from tests.files.checkpoints import folded
from tests.files.samples import byte_level_tokenizer
from tests.files.vision_checkpoints import (
    CONTENT,
    FIRST_MARKER,
    RECORDED,
    converted_pair,
    sample,
    write_vision_model,
)
from tests.projectors import MARKERS, Seeing
from tools.check_converted import (
    GEMMA3,
    GEMMA4_LARGE,
    GEMMA4_SMALL,
    MODELS,
    NARROW_EXPERTS,
    QWEN35,
    SHARED,
    run_cases,
    shapes_in,
)

SIGLIP = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.5, 0.3, 0.4]}
LFM2 = {"encoder_patch_size": 4, "tile_size": 16, "min_image_tokens": 2, "max_image_tokens": 8, "max_tiles": 6}


def qwen(wrapper, text, deepstack, sections):
    vision = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 4}
    vision |= {"out_hidden_size": 64, "num_position_embeddings": 25, "deepstack_visual_indexes": deepstack}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections, "mrope_interleaved": True}
    processor = COLOURS | {"patch_size": 4, "size": {"shortest_edge": 8 * 64, "longest_edge": 30 * 64}}
    return "qwen3vl_merger", wrapper, text | {"rope_parameters": rope}, vision, {}, processor


def gemma4(text, **vision):
    vision |= SIGLIP | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 210}
    processor = {"patch_size": 4, "max_soft_tokens": 70}
    return "gemma4v", "Gemma4", text | {"sliding_window": 80}, vision, {}, processor


# The projector's type, the model's class, and settings for its text model, vision tower, wrapper and image processor.
CASES = {
    "idefics3": (
        *("idefics3", "Idefics3", {"model_type": "llama"}, SIGLIP | {"image_size": 18}, {"scale_factor": 2}),
        COLOURS | {"size": {"longest_edge": 50}, "max_image_size": {"longest_edge": 18}},
    ),
    "qwen3vl": qwen("Qwen3VL", {"head_dim": 32}, [0, 2], [6, 5, 5]),
    "qwen3vlmoe": qwen("Qwen3VLMoe", NARROW_EXPERTS | {"head_dim": 32, "moe_intermediate_size": 96}, [1], [8, 5, 3]),
    "qwen35": qwen("Qwen3_5", QWEN35, [], [2, 1, 1]),
    "gemma3": (
        *("gemma3", "Gemma3", GEMMA3 | {"final_logit_softcapping": None, "sliding_window": 20}),
        *(SIGLIP | {"image_size": 32}, {"mm_tokens_per_image": 16}, COLOURS | {"size": {"height": 32, "width": 32}}),
    ),
    "gemma4": gemma4(GEMMA4_SMALL, use_clipped_linears=True),
    "gemma4-large": gemma4(GEMMA4_LARGE | {"use_bidirectional_attention": "vision"}, standardize=True),
    "lfm2": (
        *(
            "lfm2",
            "Lfm2Vl",
            MODELS["lfm2"][1],
            SIGLIP | {"num_hidden_layers": 3, "num_patches": 25, "vision_use_head": False},
        ),
        *({"projector_hidden_size": 96}, COLOURS | LFM2),
    ),
}


def saved_layout(name, folder):
    kind, wrapper, text, vision, settings, processor = CASES[name]
    text = SHARED | text | {"max_position_embeddings": 1024}
    token = {"image_token_index" if kind == "gemma3" else "image_token_id": FIRST_MARKER}
    config = getattr(tf, f"{wrapper}Config")(text_config=text, vision_config=dict(vision), **settings, **token)
    tf.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    stated, shapes = json.loads((folder / "config.json").read_text()), shapes_in(folder / "model.safetensors")
    return {"type": kind, "config": stated, "tensors": folded(shapes), "processor": processor}


def processor_of(record):
    """With Pillow's resizing, which is what the models were trained on, wherever transformers still has it."""
    kind, settings, plain = record["type"], record["processor"], byte_level_tokenizer()
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(plain["model"]["vocab"], [("h", "e"), ("Ġ", "he")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.add_special_tokens([*(token["content"] for token in plain["added_tokens"]), *MARKERS[kind]])
    named = dict(zip(("image_token", "boi_token", "eoi_token"), MARKERS[kind], strict=False))
    named |= dict.fromkeys(("audio_token", "boa_token", "eoa_token"), "<s>")  # Gemma 4's processor requires them
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=named, pad_token="<s>")
    match kind:
        case "idefics3":
            return tf.Idefics3Processor(tf.Idefics3ImageProcessorPil(**settings), tokenizer, image_seq_len=4)
        case "gemma3":
            return tf.Gemma3Processor(tf.Gemma3ImageProcessorPil(**settings), tokenizer, image_seq_length=16)
        case "gemma4v":
            images = tf.Gemma4ImageProcessorPil(**settings)
            return tf.Gemma4Processor(tf.Gemma4AudioFeatureExtractor(), images, tokenizer, tf.Gemma4VideoProcessor())
        case "lfm2":
            return tf.Lfm2VlProcessor(tf.Lfm2VlImageProcessor(**settings), tokenizer)
    return tf.Qwen3VLProcessor(tf.Qwen2VLImageProcessorPil(**settings), tokenizer, tf.Qwen3VLVideoProcessor())


def by_llama_cpp(folder, record):
    """Its converter takes some sizes of the real models for granted, which these lack."""
    config, stated = record["config"], {"image_seq_length": 16, "image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(stated | record["processor"]))
    # The published SigLIP towers have one more level than transformers now saves.
    tensors = load_file(path := folder / "model.safetensors")
    renamed = {
        re.sub(r"tower\.(?=embeddings|encoder|post|head)", "tower.vision_model.", name): tensors[name]
        for name in tensors
    }
    save_file(tensors if record["type"] == "gemma4v" else renamed, path)
    converter = get_model_class(config["architectures"][0], mmproj=True)
    if record["type"] == "lfm2":

        class converter(converter):
            def modify_tensors(self, data, name, layer):
                if "patch_embedding.weight" not in name:
                    return super().modify_tensors(data, name, layer)
                return [("v.patch_embd.weight", data.view(data.shape[0], 4, 4, 3).permute(0, 3, 1, 2))]

    converter(folder, gguf.LlamaFileType.ALL_F32, path := folder / "theirs.gguf").write()
    return path


def differing_tensors(ours, theirs):
    first, second = (read_gguf(path).tensors for path in (ours, theirs))

    def same(name):
        pair = [file[name].weights().to_floats() for file in (first, second)]
        return first[name].shape == second[name].shape and np.allclose(*pair, rtol=1e-3, atol=1e-7)

    return sorted(first.keys() ^ second.keys()) + [name for name in first.keys() & second.keys() if not same(name)]


def differing_keys(ours, theirs):
    first, second = (read_gguf(path).metadata for path in (ours, theirs))
    keys = (key for key in second if key.startswith("clip.") and key in first)
    return [key for key in keys if not np.array_equal(first[key], second[key])]


def check(name, folder):
    record = saved_layout(name, folder)
    write_vision_model(folder, record)
    model = tf.AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager").float().eval()
    seeing = Seeing(ReferenceBackend(), *(files := converted_pair(folder)))
    text = "".join(part if isinstance(part, str) else seeing.projector.placeholder for part in CONTENT)
    images = [part for part in CONTENT if not isinstance(part, str)]
    inputs = processor_of(record)(text=[text], images=[images], return_tensors="pt")
    expected, ids, prompt = model(**inputs).logits[0].numpy(), inputs["input_ids"][0].tolist(), seeing.prompt(*CONTENT)
    assert prompt.tokens == ids, (prompt.tokens, ids)
    theirs = by_llama_cpp(folder, record)
    error = f"{worst_error(seeing.logits(prompt), expected):.2%}"
    print("|", name, "|", error, "|", differing_tensors(files[1], theirs), "|", differing_keys(files[1], theirs), "|")
    return record | {"ids": ids, "logits": [float(f"{value:.5g}") for value in sample(expected).ravel()]}


if __name__ == "__main__":
    heading = "| Case | Against transformers | Tensors that differ from llama.cpp's | Keys that differ |"
    run_cases(__doc__, CASES, check, RECORDED, heading)
