"""Kernels have no bounds checks, so any shape that read_spec accepts must run correctly."""

import numpy as np
import pytest

from minillm.backends import bind, open_backend
from minillm.standin import delta_net, head_size
from tests.arch.cases import TOKENS, program_of, run, worst_error
from tests.models import tiny_model


def odd_model(folder, seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    architecture = ("llama", "gemma2", "gemma4", "qwen35", "lfm2", "phi3")[seed % 6]
    kv_heads, size = pick(1, 2, 3), pick(2, 6, 10, 24, 34, 80, 130)
    keys = head_size(size) | {"rope.dimension_count": pick(2, size), "attention.sliding_window": pick(1, 2, 17, 2**24)}
    if architecture == "qwen35":
        keys |= delta_net(pick(1, 2, 3), pick(1, 3, 5), pick(3, 8, 20, 33), turned=2)
        keys |= {"ssm.conv_kernel": pick(2, 5, 16)}
    if architecture == "lfm2":
        keys |= {"shortconv.l_cache": pick(2, 16), "attention.head_count_kv": [0, kv_heads, 0, pick(0, kv_heads)]}
    if architecture == "gemma4":
        keys |= {"embedding_length_per_layer_input": pick(1, 5, 33)}
    sizes = {"width": pick(9, 31, 65), "hidden": pick(1, 7, 33), "vocabulary": pick(509, 513)}
    return tiny_model(folder, architecture, heads=kv_heads * pick(1, 3, 5, 17), kv_heads=kv_heads, **sizes, **keys)


@pytest.mark.parametrize("seed", range(36))
def test_odd_shapes_match_the_reference_on_the_cpu(tmp_path, seed):
    program, tokens = program_of(odd_model(tmp_path, seed)), TOKENS[:21]
    engine = open_backend("cpu", threads=2).bind_trial(program, len(tokens))
    expected = run(bind(program, len(tokens), "reference")[1], len(tokens), tokens)
    assert worst_error(run(engine, 10, tokens), expected) < 0.01
    engine.close()
