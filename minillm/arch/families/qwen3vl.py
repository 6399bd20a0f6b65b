"""Qwen3-VL: Qwen3 with M-RoPE, and with more of a picture's rows added after its first layers (deepstack)."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from minillm.arch.keys import Keys
from minillm.arch.parameters import Parameters
from minillm.arch.recipe import Config, Recipe, decoder_keys
from minillm.arch.spec import AttentionSpec, ModelSpec
from minillm.arch.transformer import plain_layer, transformer
from minillm.program import Add, Input, Op


def read(keys: Keys) -> ModelSpec:
    spec = keys.model([attention(keys, layer) for layer in keys.layers], partial(transformer, layer=_layer))
    return replace(spec, deepstack=keys.count("n_deepstack_layers", 0, least=0, most=len(keys.layers)))


def attention(keys: Keys, layer: int) -> AttentionSpec:
    """RoPE's sections are the numbers of its pairs that follow a token's position, row and column."""
    _, rows, columns = keys.counts("rope.dimension_sections", 3)
    return keys.attention(layer, neox=True, head_norms=True).with_rope(planar_pairs=(rows, columns))


def _layer(x: Op, block: Parameters) -> Op:
    x = plain_layer(x, block)
    return Add(x, Input(f"deepstack {block.index}", x.width)) if block.index < block.spec.deepstack else x


def section_keys(config: Config, usual: list[int]) -> dict[str, Any]:
    return {"rope.dimension_sections": np.array([*config.rope().get("mrope_section", usual), 0][:4], int)}


def _keys(config: Config) -> dict[str, Any]:
    deepstack = len((config.get("vision_config") or {}).get("deepstack_visual_indexes", ()))
    return decoder_keys(config) | section_keys(config, [24, 20, 20]) | {"n_deepstack_layers": deepstack}


RECIPE = Recipe(("qwen3_vl", "qwen3_vl_text"), _keys, defaults={"head_dim": 128, "rope_theta": 5e5})
