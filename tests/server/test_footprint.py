"""The memory estimate counts all that a served model keeps."""

import pytest

import minillm
from minillm.files.gguf import read_gguf
from minillm.runtime.model_file import ModelFile
from minillm.runtime.options import LoadOptions
from minillm.runtime.speculation.controller import LARGEST_STEP
from minillm.server.footprint import footprint
from tests.arch.head_cases import HEAD_CASES, with_head
from tests.models import tiny_model
from tests.talk import runtime_of


def estimate(path, parallel=1, speculates=True, **options):
    file = ModelFile(read_gguf(path), None, None, "f16")
    return footprint(file, LoadOptions(**options), parallel, speculates).generating


def test_a_draft_model_counts_with_a_short_sequence_for_each_slot(tmp_path):
    path = tiny_model(tmp_path, context=16384)
    draft = ModelFile(read_gguf(path), 1536, None, "f16").memory()
    assert estimate(path, 3, draft=path) - estimate(path, 3) == draft["weights"] + 3 * draft["kv_cache"]
    assert estimate(path, 3, False, draft=path) - estimate(path, 3) == draft["weights"]


@pytest.mark.parametrize("name", HEAD_CASES)
def test_a_prediction_head_counts_once_it_may_be_used(tmp_path, name):
    path, head = with_head(tmp_path, name)
    own = sum(4 * each.size for key, each in read_gguf(head).tensors.items() if "nextn" in key and "proj" in key)
    assert estimate(path, 0) - estimate(path, 0, False) > own > 0
    assert estimate(path, 1) - estimate(path, 1, False) > estimate(path, 0) - estimate(path, 0, False)


def test_each_guess_of_a_recurrent_model_counts_as_a_state(tmp_path):
    with minillm.load(path := tiny_model(tmp_path, "lfm2"), backend="cpu") as model:
        state = runtime_of(model).runner.memory_bytes
    assert estimate(path) - estimate(path, speculates=False) == (LARGEST_STEP - 1) * state > 0
