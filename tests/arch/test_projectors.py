"""Projector files, the layout of pictures, and how their rows enter a decoder."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from minillm.arch import read_spec
from minillm.arch.vision import TYPES, Tile, read_projector
from minillm.backends import open_backend
from minillm.backends.placement import Placement
from minillm.backends.spans import Span
from minillm.errors import BackendError, ModelError
from minillm.files.gguf import read_gguf
from minillm.program import RoundedMatmul
from minillm.quant.weights import Weights
from minillm.runtime.prompt import Chunk, positions
from minillm.runtime.sequence import Sequence
from tests.arch.cases import worst_error
from tests.arch.recorded_bits import SEEING
from tests.models import tiny_model
from tests.projectors import Seeing, finished, picture, write_projector

CONTENT = ("a", picture(75, 43), "b", picture(13, 22), "some more")


def files(folder, kind, type_name="F32", **changes):
    changes = {"deepstack": int(kind == "qwen3vl_merger")} | changes
    projector = write_projector(folder / "mmproj.gguf", kind, type_name=type_name, **changes)
    return tiny_model(folder, SEEING[kind], type_name, context=1024), projector


def projector_of(model, projector):
    return read_projector(read_gguf(projector), read_spec(read_gguf(model)))


def logits(backend, paths):
    seeing = Seeing(backend, *paths)
    return seeing.logits(seeing.prompt(*CONTENT))


@pytest.mark.parametrize("kind", TYPES)
def test_any_size_is_laid_out_within_the_limit_without_reading_a_pixel(tmp_path, kind):
    projector = projector_of(*files(tmp_path, kind))
    sides = (1, 2, 7, 16, 33, 500, 4001, 10**8)
    for size in ((width, height) for width in sides for height in sides):
        tiles = [part for part in projector.lay_out(SimpleNamespace(size=size)) if isinstance(part, Tile)]
        assert tiles and all(0 < tile.tokens <= projector.most_tokens for tile in tiles), size


@pytest.mark.parametrize("kind", TYPES)
def test_the_thinnest_pictures_are_encoded(tmp_path, kind):
    seeing = Seeing(open_backend("cpu", threads=1), *files(tmp_path, kind))
    assert np.isfinite(seeing.logits(seeing.prompt(picture(1, 1), picture(3000, 1), picture(1, 3000)))).all()


@pytest.mark.parametrize("kind", ["qwen3vl_merger", "gemma4v"])
def test_threads_steps_and_a_reused_prefix_change_no_bit(tmp_path, kind):
    paths = files(tmp_path, kind, "Q8_0")
    expected, seeing = logits(open_backend("cpu", threads=3), paths), Seeing(open_backend("cpu", threads=1), *paths)
    seeing.runner.engine.batch = 3  # which cuts a causal tile, and is too few for one that is not
    prompt, sequence = seeing.prompt(*CONTENT), Sequence(seeing.runner)
    assert np.array_equal(seeing.logits(prompt), expected)
    sequence.start(prompt, sequence, [0])
    sequence.compute(1)
    sequence.rewind(prompt.chunks[1].start + 2)
    sequence.extend(prompt.tokens[len(sequence.tokens) :])
    assert np.array_equal(sequence.compute(2), expected[-2:])


def test_a_tile_that_is_not_causal_fits_the_small_steps_of_a_large_model(tmp_path, monkeypatch):
    paths = files(tmp_path, "gemma3", after={"projector.scale_factor": 1})  # of 64 tokens
    expected = logits(open_backend("cpu", threads=1), paths)
    monkeypatch.setattr("minillm.backends.cpu.engine._MULTIPLY_ADDS_A_THREAD", 1)
    assert np.array_equal(logits(open_backend("cpu", threads=1), paths), expected)


def test_tiles_are_encoded_in_pieces_and_may_interrupt_each_other(tmp_path, monkeypatch):
    seeing = Seeing(open_backend("cpu", threads=1), *files(tmp_path, "gemma3"))
    first, second = (seeing.projector.lay_out(picture(20, 30, seed))[1] for seed in range(2))
    expected = [finished(seeing.encoder.encode(tile))["image"] for tile in (first, second)]
    monkeypatch.setattr("minillm.runtime.encoder.PIECE_SECONDS", 0)
    shares = list(seeing.encoder.encode(first))
    assert len(shares) > 10 and shares == sorted(set(shares)) and 0 <= shares[0] < shares[-1] < 1
    work = seeing.encoder.encode(first)
    for _ in range(5):
        next(work)
    assert np.array_equal(finished(seeing.encoder.encode(second))["image"], expected[1])
    assert np.array_equal(finished(work)["image"], expected[0])
    assert not np.array_equal(*expected)


@pytest.mark.parametrize("type_name", ["Q8_0", "F16"])
def test_a_large_tile_goes_through_each_stage_in_parts_with_the_same_bits(tmp_path, type_name):
    paths = files(tmp_path, "qwen3vl_merger", type_name, after={"image_max_pixels": 600 * 64})
    projector, backend = projector_of(*paths), open_backend("cpu", threads=2)
    inputs, engine = (
        projector.encoder_inputs(projector.lay_out(picture(232, 152))[1]),
        backend.bind(projector.program, 2400),
    )
    spans = [Span(engine.new_state(), 0, [0] * 2204, 2204, inputs)]
    in_parts, whole = finished(engine.run_gradually(spans)), engine.run(spans)
    assert all(np.array_equal(in_parts[name], whole[name]) for name in ("image", "deepstack 0"))


def test_rounding_the_products_of_16_bit_weights_costs_little(tmp_path):
    paths = files(tmp_path, "gemma4v", "F16")
    assert any(isinstance(op, RoundedMatmul) for op in projector_of(*paths).program.ops)
    found, exact = (Seeing(open_backend(name, threads=1), *paths).prompt(*CONTENT) for name in ("cpu", "reference"))
    assert worst_error(found.chunks[0].inputs["image"], exact.chunks[0].inputs["image"]) < 0.003


def test_a_model_that_is_split_sees_as_a_whole_one_does(tmp_path, vulkan):
    paths = files(tmp_path, "qwen3vl_merger")
    split = Placement(vulkan, threads=1, layers=1, falls_back=False)
    assert worst_error(logits(split, paths), logits(open_backend("reference"), paths)) < 0.01
    assert split.only is None


def test_text_after_a_grid_goes_on_from_its_longer_side():
    chunks = (Chunk(2, 8, "a", {}, grid=(2, 3)), Chunk(9, 13, "b", {}, grid=(4, 1)))

    def placed(start, stop):
        return {name: values.tolist() for name, values in positions(chunks, start, stop).items()}

    assert placed(0, 2) == {}
    assert placed(4, 7) == {"position": [2, 2, 2], "row": [2, 3, 3], "column": [4, 2, 3]}
    assert placed(8, 9) == {"position": [5]}
    assert placed(13, 15) == {"position": [10, 11]}


def test_old_files_with_the_feed_forward_names_swapped_give_the_same(tmp_path):
    def swap(tensors):
        for up in [name for name in tensors if "ffn_up" in name]:
            tensors[up], tensors[down] = tensors[down := up.replace("up", "down")], tensors[up]

    expected = logits(open_backend("reference"), files(tmp_path, "gemma3"))
    (tmp_path / "old").mkdir()
    assert np.array_equal(logits(open_backend("reference"), files(tmp_path / "old", "gemma3", edit=swap)), expected)


def filled(name, value, size=32):
    return lambda tensors: tensors.update({name: ((size,), Weights.from_floats(np.full(size, value)))})


def test_an_audio_encoder_in_the_same_file_is_passed_over(tmp_path):
    keys = {"clip.projector_type": None, "clip.vision.projector_type": "gemma4v"}
    assert projector_of(*files(tmp_path, "gemma4v", after=keys, edit=filled("a.blk.0.ln1.weight", 1))).type == "gemma4v"


@pytest.mark.parametrize(("width", "causal"), [(1536, True), (2816, False)])
def test_only_the_small_gemma_4_models_are_causal_in_a_picture(tmp_path, width, causal):
    decoder = replace(read_spec(read_gguf(tiny_model(tmp_path, "gemma4"))), width=width)
    projector = read_projector(read_gguf(write_projector(tmp_path / "p.gguf", "gemma4v", width)), decoder)
    assert projector.lay_out(picture(9, 9))[1].causal == causal


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("idefics3", {"after": {"clip.projector_type": "pixtral"}}, "its type is 'pixtral', and minillm runs"),
        ("idefics3", {"after": {"clip.projector_type": "gemma3"}}, "for gemma3 models, not llama"),
        ("idefics3", {"after": {"clip.has_vision_encoder": False}}, "is not a vision projector"),
        ("idefics3", {"decoder_width": 96}, "for a model of width 96, not 64"),
        ("idefics3", {"decoder_width": 96, "after": {"projection_dim": None}}, "'mm.model.fc.weight' has shape"),
        ("idefics3", {"after": {"patch_size": 0}}, "patch_size is 0"),
        ("idefics3", {"after": {"image_size": 32}}, "position table disagree"),
        ("idefics3", {"after": {"projector.scale_factor": 3}}, "position table disagree"),
        ("idefics3", {"after": {"preproc_image_size": 2**20}}, "preproc_image_size is 1048576"),
        ("idefics3", {"after": {"preproc_image_size": 4096}}, "preproc_image_size is 4096; it must be from 1 to 256"),
        ("idefics3", {"after": {"attention.head_count": 3}}, "among 3 heads"),
        ("idefics3", {"after": {"image_std": np.zeros(3)}}, "image_std must hold three numbers"),
        ("idefics3", {"after": {"image_mean": np.full(3, np.nan)}}, "image_mean must hold three numbers"),
        ("idefics3", {"after": {"block_count": 3}}, "no tensor 'v.blk.2.ln1.weight'"),
        ("idefics3", {"edit": filled("v.pre_ln.weight", 1)}, "'v.pre_ln.weight' that minillm's idefics3 has no step"),
        ("qwen3vl_merger", {"deepstack": 2}, "2 deepstack layers, and the model takes 1"),
        ("qwen3vl_merger", {"after": {"image_max_pixels": 1}}, "tiles of 0 tokens"),
        ("qwen3vl_merger", {"after": {"attention.head_count": 16}}, "cannot turn heads of 2"),
        ("gemma4v", {"after": {"image_max_pixels": 400 * 144}}, "tiles of 400 tokens"),
        ("gemma4v", {"after": {"image_max_pixels": 21 * 144}}, "position table has 60 rows"),
        ("gemma4v", {"edit": filled("v.blk.0.attn_q.input_max", np.nan, 1)}, "limits of v.blk.0.attn_q.input"),
        ("lfm2", {"after": {"image_resize_algo": "nearest"}}, "the filter 'nearest'"),
        ("lfm2", {"after": {"preproc_min_tiles": 5}}, "preproc_max_tiles is 4"),
    ],
)
def test_a_projector_that_is_damaged_or_another_models_is_refused(tmp_path, kind, changes, message):
    with pytest.raises(ModelError, match=message):
        projector_of(*files(tmp_path, kind, **changes))


def test_weights_that_are_not_numbers_stop_with_an_error(tmp_path):
    paths = files(tmp_path, "idefics3", edit=filled("v.post_ln.bias", np.nan))
    with pytest.raises(BackendError, match="projector file is damaged"):
        logits(open_backend("cpu", threads=1), paths)
