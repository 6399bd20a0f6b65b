"""Tiny seeded projectors of every type, and pictures for them."""

import math
import zlib
from dataclasses import replace
from itertools import groupby

import numpy as np
from PIL import Image

from minillm.arch import build_program, read_spec, spec_of
from minillm.arch.parameters import Outlines
from minillm.arch.vision import TYPES, Tile, read_projector
from minillm.arch.vision.keys import VisionKeys
from minillm.files.gguf import read_gguf
from minillm.files.metadata import Metadata
from minillm.files.writer import write_gguf
from minillm.quant.random import random_weights
from minillm.quant.weights import Weights
from minillm.runtime.encoder import Encoder
from minillm.runtime.prompt import Chunk, Prompt
from minillm.runtime.sequence import Runner, Sequence
from minillm.standin import dimensions, model_metadata
from minillm.text.tokenizer import Tokenizer

_GRID = [(row, column) for row in range(1, 5) for column in range(1, 5)]
# The control tokens that a type's models have. The first stands for a picture's rows.
MARKERS = {
    "idefics3": ["<image>", "<fake_token_around_image>", "<global-img>", *(f"<row_{r}_col_{c}>" for r, c in _GRID)],
    "qwen3vl_merger": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"],
    "gemma3": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
    "gemma4v": ["<|image|>", "<|image>", "<image|>"],
    "lfm2": ["<image>", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>"]
    + [f"<|img_row_{row}_col_{column}|>" for row, column in _GRID],
}
# Patches are 4 pixels wide. A picture becomes at most 20 tokens, or with lfm2 24.
_KEYS = {
    "idefics3": {"preproc_image_size": 32},
    "qwen3vl_merger": {"image_min_pixels": 4 * 64, "image_max_pixels": 20 * 64},
    "gemma3": {"image_size": 32},
    "gemma4v": {"image_max_pixels": 20 * 144},
    "lfm2": {"image_min_pixels": 4 * 64, "image_max_pixels": 8 * 64, "preproc_tile_size": 16, "preproc_max_tiles": 4},
}


class _Optional:
    """Has every bias and clamp."""

    def __contains__(self, name):
        return name.endswith((".bias", "_min", "_max"))


def write_projector(path, kind, decoder_width=64, type_name="F32", *, deepstack=0, seed=0, after=None, edit=None):
    """Keys in `after` change once the shapes are settled, and `edit` may change the dict of tensors."""
    keys = {"block_count": 2, "embedding_length": 32, "feed_forward_length": 64, "attention.head_count": 2}
    keys |= {"attention.layer_norm_epsilon": 1e-6, "image_size": 16, "patch_size": 4, "projection_dim": decoder_width}
    keys |= {"image_mean": np.array([0.4, 0.5, 0.6]), "image_std": np.array([0.5, 0.3, 0.4]), **_KEYS[kind]}
    metadata = {"general.architecture": "clip", "clip.projector_type": kind}
    metadata |= {f"clip.vision.{key}": value for key, value in keys.items()}
    text = spec_of(model_metadata("llama", 512, dimensions(1, 2, 1, 1, 1, 1)))
    decoder = replace(text, architecture=TYPES[kind].decoders[0], width=decoder_width, deepstack=deepstack)
    stated = {f"v.deepstack.{layer}.fc1.weight": () for layer in range(deepstack)}
    TYPES[kind](VisionKeys(Metadata(metadata), stated), outlines := Outlines(_Optional()), decoder)
    tensors = {name: (shape, _weights(name, shape, type_name, seed)) for name, shape in outlines.shapes.items()}
    if edit:
        edit(tensors)
    metadata |= {key if "." in key[:8] else f"clip.vision.{key}": value for key, value in (after or {}).items()}
    metadata = {key: value for key, value in metadata.items() if value is not None}
    shapes, types = {name: x[0] for name, x in tensors.items()}, {name: x[1].type.name for name, x in tensors.items()}
    write_gguf(path, metadata, shapes, types, lambda name: [tensors[name][1]])
    return path


def _weights(name, shape, type_name, seed):
    rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
    if len(shape) == 2 and type_name != "F32" and "position" not in name:
        return random_weights(type_name, shape[1], shape[0], rng)
    uniform = rng.random((math.prod(shape[1:]), shape[0]))
    if name.endswith(("_min", "_max")):
        return Weights.from_floats((2 + uniform) * (1 if name.endswith("_max") else -1))
    if len(shape) > 1:
        return Weights.from_floats((uniform - 0.5) * np.sqrt(12 / math.prod(shape[:-1])))
    return Weights.from_floats(uniform - 0.5 + (not name.endswith("bias")))


def picture(width, height, seed=0):
    """Patches of colour with noise, so that both the filter and each pixel's place matter."""
    rng = np.random.default_rng([width, height, seed])
    patches = rng.integers(0, 192, (height // 5 + 1, width // 5 + 1, 3)).repeat(5, 0).repeat(5, 1)[:height, :width]
    return Image.fromarray((patches + rng.integers(0, 64, patches.shape)).astype(np.uint8))


def finished(work):
    """What a generator returns."""
    while True:
        try:
            next(work)
        except StopIteration as end:
            return end.value


class Seeing:
    """A decoder and its projector on a backend, with no more of the runtime than a prompt's logits need."""

    def __init__(self, backend, model, projector, context=1024):
        file = read_gguf(model)
        spec, self.tokenizer = read_spec(file), Tokenizer(file.metadata)
        self.runner = Runner(backend, backend.bind(build_program(spec, file), context))
        self.projector = read_projector(read_gguf(projector), spec)
        self.encoder = Encoder(self.projector, self.runner, backend)

    def prompt(self, *content):
        """Of strings and pictures."""
        parts = [x for each in content for x in ([each] if isinstance(each, str) else self.projector.lay_out(each))]
        tokens, chunks = [], []
        for is_tile, run in groupby(parts, lambda part: isinstance(part, Tile)):
            for part in run if is_tile else ["".join(run)]:
                start, text = len(tokens), self.projector.token if is_tile else part
                ids = self.tokenizer.encode(text, bos=False, special=True)
                tokens += ids[:1] * part.tokens if is_tile else ids
                if is_tile:
                    inputs = finished(self.encoder.encode(part))
                    chunks.append(Chunk(start, len(tokens), start, inputs, part.causal, part.grid))
        return Prompt(tokens, tuple(chunks))

    def logits(self, prompt, last=None):
        sequence = Sequence(self.runner)
        sequence.start(prompt, sequence, [0])
        return sequence.compute(last or len(prompt.tokens))

    def close(self):
        self.encoder.close()
        self.runner.close()
