"""Tiny models that see, each with its projector beside it."""

import numpy as np

from minillm.runtime.encoder import Encoder
from minillm.standin import model_metadata
from tests.models import tiny_model
from tests.projectors import MARKERS, write_projector
from tests.talk import LETTERS

GREEDY = {"temperature": 0, "max_tokens": 4, "logprobs": 0, "logit_bias": LETTERS}


def seeing_model(folder, architecture="llama", kind="idefics3", **keys):
    """The markers take the place of its last tokens."""
    usual, markers = model_metadata(architecture, 512, {}), MARKERS[kind]
    keys["tokenizer.ggml.tokens"] = usual["tokenizer.ggml.tokens"][: -len(markers)] + markers
    keys["tokenizer.ggml.token_type"] = np.where(
        np.arange(512) < 512 - len(markers), usual["tokenizer.ggml.token_type"], 3
    )
    path = tiny_model(folder, architecture, **keys)
    write_projector(path.with_name(f"mmproj-{path.name}"), kind)
    return path


def about(*images, question="what is it"):
    return [{"role": "user", "content": question, "images": list(images)}]


def bits(generation):
    """An answer's tokens with their log-probabilities, which any change to the picture changes."""
    generation.message()
    return [(each.token, each.logprob) for each in generation.logprobs]


def record_tiles(monkeypatch):
    """A list that gets each tile that is encoded from now on."""
    tiles, encode = [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda self, tile: tiles.append(tile) or encode(self, tile))
    return tiles
