"""Small GGUF files spelled out byte by byte, and small Hugging Face folders."""

import json
import struct

import numpy as np
from safetensors.numpy import save_file

U32, STRING, ARRAY = 4, 8, 9


def string(text):
    data = text.encode() if isinstance(text, str) else text
    return struct.pack("<Q", len(data)) + data


def key(name, kind, payload):
    return string(name) + struct.pack("<I", kind) + payload


def integer_key(name, value):
    return key(name, U32, struct.pack("<I", value))


def array_key(name, kind, count, payload=b""):
    return key(name, ARRAY, struct.pack("<IQ", kind, count) + payload)


def tensor(name="t", shape=(8,), kind=0, offset=0):
    return string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def gguf_bytes(keys=(), tensors=(), data=b"", version=3, alignment=32):
    header = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(keys)) + b"".join([*keys, *tensors])
    return header + bytes(-len(header) % alignment) + data


CONFIG = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 80,  # not whole blocks of 32
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "vocab_size": 264,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
}
LAYER_SHAPES = {
    "input_layernorm": (64,),
    "self_attn.q_proj": (64, 64),
    "self_attn.k_proj": (32, 64),
    "self_attn.v_proj": (32, 64),
    "self_attn.o_proj": (64, 64),
    "post_attention_layernorm": (64,),
    "mlp.gate_proj": (80, 64),
    "mlp.up_proj": (80, 64),
    "mlp.down_proj": (64, 80),
}


def checkpoint_weights(tied=False, biases=False):
    shapes = {f"model.layers.{i}.{name}.weight": shape for i in range(2) for name, shape in LAYER_SHAPES.items()}
    if biases:
        shapes |= {name.replace("weight", "bias"): shape[:1] for name, shape in shapes.items() if "_proj" in name}
    shapes |= {"model.embed_tokens.weight": (264, 64), "model.norm.weight": (64,)}
    shapes |= {} if tied else {"lm_head.weight": (264, 64)}
    rng = np.random.default_rng(0)
    return {name: rng.normal(len(shape) == 1, 0.2, shape).astype(np.float16) for name, shape in shapes.items()}


def byte_level_tokenizer():
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [*map(chr, visible), *map(chr, range(256, 256 + 68)), "he", "Ġhe"]
    return {
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
        "added_tokens": [
            {"id": 258, "content": "<s>", "special": True},
            {"id": 259, "content": "</s>", "special": True},
            {"id": 260, "content": "<|turn|>", "special": False},
            {"id": 261, "content": "<think>", "special": False},
        ],
        "model": {"type": "BPE", "vocab": {text: i for i, text in enumerate(tokens)}, "merges": ["h e", ["Ġ", "he"]]},
    }


def write_json(path, value):
    path.write_text(json.dumps(value), "utf-8")


def checkpoint(folder, weights=None, shards=1, **config):
    folder.mkdir(parents=True, exist_ok=True)
    weights = weights or checkpoint_weights()
    write_json(folder / "config.json", CONFIG | config)
    write_json(folder / "tokenizer.json", byte_level_tokenizer())
    settings = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": "{{ messages[0].content }}"}
    write_json(folder / "tokenizer_config.json", settings)
    files = (
        [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    homes = {name: files[i % shards] for i, name in enumerate(weights)}
    for file in files:
        save_file({name: values for name, values in weights.items() if homes[name] == file}, folder / file)
    if shards > 1:
        write_json(folder / "model.safetensors.index.json", {"weight_map": homes})
    return folder
