"""Images in Python, from the message to the answer."""

import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest

import minillm
from minillm import ContextError, InputError, ModelError
from minillm.backends import bind
from minillm.images.picture import Picture
from minillm.runtime.chat import prepare_chat
from minillm.runtime.settings import Settings
from minillm.runtime.worker import Call
from tests.images.samples import noise, saved
from tests.images.seeing import GREEDY, about, bits, record_tiles, seeing_model
from tests.models import tiny_model
from tests.projectors import Seeing, write_projector
from tests.talk import runtime_of, user
from tests.test_prompt_cache import prompts  # noqa: F401

CAT, DOG = noise(seed=1), noise(seed=2)
KINDS = [("llama", "idefics3"), ("gemma3", "gemma3"), ("qwen35", "qwen3vl_merger")]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return seeing_model(tmp_path_factory.mktemp("model"))


def load(path, **options):
    return minillm.load(path, **{"backend": "cpu", "threads": 1} | options)


def alone(path, messages, **options):
    with load(path, **options) as model:
        return bits(model.chat(messages, **GREEDY))


@pytest.mark.parametrize(("architecture", "kind"), KINDS)
def test_the_answer_is_that_of_the_prompt_put_together_by_hand(tmp_path, architecture, kind):
    path, tall = seeing_model(tmp_path, architecture, kind), noise(16, 40)
    parts = [{"type": "image", "image": CAT}, {"type": "text", "text": "or"}, {"type": "image", "image": tall}]
    with load(path) as model:
        answer = model.chat([{"role": "user", "content": parts}], temperature=0, max_tokens=1, logprobs=0)
        [(token, logprob)] = bits(answer)
        backend = bind(runtime_of(model).file.program, 8, "cpu", 1)[0]
    by_hand = Seeing(backend, path, path.with_name(f"mmproj-{path.name}"))
    prompt = by_hand.prompt("<s><|im_start|>user\n", CAT, "or", tall, "<|im_end|>\n<|im_start|>assistant\n")
    [logits] = by_hand.logits(prompt, 1).astype(float)
    assert runtime_of(answer).history == [*prompt.tokens, logits.argmax()]
    assert logprob == pytest.approx(logits[token] - np.log(np.exp(logits).sum()), abs=1e-6)


def test_a_path_bytes_and_a_pillow_image_are_alike_and_another_image_is_not(path, tmp_path):
    CAT.save(file := tmp_path / "cat.png")
    url = Picture.of(file, "it").data_url()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "what is it"}]
    with load(path) as model:
        forms = [about(CAT), about(file), about(str(file)), about(saved(CAT)), [{"role": "user", "content": parts}]]
        untyped = [{"image": CAT}, {"text": "what is it"}]  # as Qwen's templates take them
        rows = [{"type": "image", "image": None, "path": file}, {"type": "text", "text": "what is it", "image": None}]
        forms += [[{"role": "user", "content": content}] for content in (tuple(parts), untyped, rows)]
        first, *others = (bits(model.chat(messages, **GREEDY)) for messages in forms)
        assert others == [first] * 7
        dog = model.chat(about(DOG), **GREEDY)
        assert bits(dog) == alone(path, about(DOG)) != first
        assert dog.cached_tokens <= runtime_of(dog).chunks[0].start
        assert model.choose(about(CAT), ["a", "b"]) != model.choose(about(DOG), ["a", "b"])


def test_an_image_is_encoded_once(path, monkeypatch):
    expected, tiles = alone(path, [{"role": "system", "content": "be brief"}, *about(CAT)]), record_tiles(monkeypatch)
    with load(path) as model:
        first = model.chat(about(CAT), **GREEDY)
        follow_up = model.chat([*about(CAT), first.message(), *user("why")], **GREEDY)
        assert bits(follow_up) and follow_up.cached_tokens >= first.prompt_tokens
        assert bits(model.chat([{"role": "system", "content": "be brief"}, *about(CAT)], **GREEDY)) == expected
        assert len(tiles) == len(runtime_of(first).chunks) > 1


def test_finished_answers_hold_no_rows_and_a_closed_model_says_so(path):
    with load(path) as model:
        answers = model.chat_batch([about(CAT), about(DOG)], **GREEDY)
        assert not any(chunk.inputs for each in answers for chunk in runtime_of(each).chunks)
    with pytest.raises(InputError, match="the model is closed"):
        model.chat(about(CAT))


def test_owners_share_no_encoding(path, monkeypatch):
    tiles = record_tiles(monkeypatch)
    with load(path) as model:
        for owner in (1, 2):
            answer = model.chat(about(CAT), **GREEDY)
            runtime_of(answer).owner = owner
            answer.message()
        assert len(tiles) == 2 * len(runtime_of(answer).chunks)


def test_an_owner_is_not_spared_decoding_a_picture_that_another_abandoned(path, monkeypatch):
    decoded, pixels, counts = [], Picture.pixels, []
    monkeypatch.setattr(Picture, "pixels", lambda self: decoded.append(self) or pixels(self))
    with load(path) as model:
        for owner in (1, 2):
            runtime, request = runtime_of(model), runtime_of(model.chat(about(CAT)))
            request.owner, decoded[:] = owner, []
            runtime.worker.run(runtime.scheduler, [request], lambda its=request: its.computed >= its.chunks[0].stop)
            request.cancel()
            counts.append(len(decoded))
    assert counts == [1, 1]


@pytest.mark.parametrize(("architecture", "kind"), KINDS)
def test_the_same_bits_in_a_batch_on_more_threads_and_with_a_draft(tmp_path, architecture, kind, monkeypatch):
    path = seeing_model(tmp_path, architecture, kind)
    conversations = [about(CAT), about(DOG, CAT), user("hello"), about(CAT, question="and now"), about(DOG)]
    expected = [alone(path, messages) for messages in conversations]
    monkeypatch.setattr("minillm.runtime.encoder.PIECE_SECONDS", 0)
    monkeypatch.setattr("minillm.runtime.vision.KEPT_BYTES", 0)
    with load(path, threads=2, draft=path) as model:
        assert [*map(bits, model.chat_batch(conversations, **GREEDY))] == expected


@pytest.mark.parametrize(("architecture", "kind"), KINDS)
def test_a_saved_prompt_is_for_one_image_and_one_projector(tmp_path, architecture, kind, monkeypatch):
    path, tiles = seeing_model(tmp_path, architecture, kind), record_tiles(monkeypatch)
    other = write_projector(tmp_path / "other", kind, seed=1)
    cases = [(about(CAT), None), (about(DOG), None), (about(CAT), other)]
    expected = [alone(path, messages, mmproj=mmproj) for messages, mmproj in cases]
    assert [alone(path, messages, mmproj=mmproj, prompt_cache=True) for messages, mmproj in cases] == expected
    another_question, tiles[:] = alone(path, about(CAT, question="how so")), []
    assert alone(path, about(CAT, question="how so"), prompt_cache=True) == another_question
    assert alone(path, about(DOG), prompt_cache=True) == expected[1] != expected[0] != expected[2] and not tiles


def test_another_answer_gains_a_token_with_each_piece_of_a_tile(path, monkeypatch):
    monkeypatch.setattr("minillm.runtime.encoder.PIECE_SECONDS", 0)
    with load(path) as model:
        runtime, seen = runtime_of(model), []
        talking = runtime_of(model.chat(user("hello"), **GREEDY | {"max_tokens": 400, "speculate": False}))
        looking = runtime_of(model.chat(about(CAT), **GREEDY))
        chunk = looking.chunks[0]
        runtime.worker.submit(
            Call(runtime.scheduler, [talking], notify=lambda: seen.append((looking.progress, len(talking.tokens))))
        )
        runtime.worker.run(runtime.scheduler, [looking], lambda: looking.computed >= chunk.stop)
    during = [tokens for progress, tokens in seen if chunk.start < progress < chunk.stop]
    assert len(during) > 2 and set(np.diff(during)) == {1}


def test_an_abandoned_tile_leaves_nothing_behind(path, monkeypatch):
    monkeypatch.setattr("minillm.runtime.encoder.PIECE_SECONDS", 0)
    with load(path) as model:
        runtime, request = runtime_of(model), runtime_of(model.chat(about(CAT)))
        runtime.worker.run(runtime.scheduler, [request], lambda: request.progress > request.chunks[0].start)
        request.cancel()
        for image in (DOG, CAT):
            assert bits(model.chat(about(image), **GREEDY)) == alone(path, about(image))


def test_text_loads_nothing_for_images(path):
    script = f"""import minillm, sys
minillm.load({str(path)!r}, backend="cpu").chat([dict(role="user", content="Hi")], max_tokens=1).message()
print(*sys.modules)"""
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"PIL", "pypdfium2", "filetype", "minillm.arch.vision", "minillm.runtime.vision"} & set(modules)


def test_mmproj_names_the_projector_and_is_pickled(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(path, "model.gguf")
    shutil.copy(path.with_name(f"mmproj-{path.name}"), "eyes.gguf")
    with load("model.gguf") as model, pytest.raises(InputError, match=r"image 1 of message 1 needs .* model\.gguf"):
        model.chat(about(CAT))
    with load("model.gguf", mmproj="eyes.gguf") as model:
        pickled = pickle.dumps(model)
    monkeypatch.chdir(path.parent)
    with pickle.loads(pickled) as model:
        assert bits(model.chat(about(CAT), **GREEDY)) == alone(path, about(CAT))


def test_a_projector_that_does_not_fit_is_refused_by_name(tmp_path):
    path = tiny_model(tmp_path)
    wide = write_projector(tmp_path / "mmproj-F32.gguf", "idefics3", 128)
    with pytest.raises(ModelError, match=r"mmproj-F32\.gguf cannot be used: it is for a model of width 128"):
        load(path, mmproj=wide)
    with pytest.raises(ModelError, match=r"absent\.gguf"):
        load(path, mmproj=tmp_path / "absent.gguf")
    with load(path) as model:
        assert bits(model.chat(user("hello"), **GREEDY))
        with pytest.raises(ModelError, match="width 128"):
            model.chat(about(CAT))


def test_a_projector_that_gives_nan_fails_only_its_own_answer(tmp_path):
    path = seeing_model(tmp_path)

    def spoil(tensors):
        shape, weights = tensors["v.post_ln.bias"]
        tensors["v.post_ln.bias"] = shape, type(weights).from_floats(np.full((1, shape[0]), np.nan))

    with load(path, mmproj=write_projector(tmp_path / "nan", "idefics3", edit=spoil)) as model:
        requests = [
            runtime_of(model.chat(messages, **GREEDY | {"max_tokens": 20})) for messages in (about(CAT), user("hi"))
        ]
        list(runtime_of(model).completed(requests, 2))
        assert "projector" in str(requests[0].error) and requests[1].finish_reason == "length"


@pytest.mark.parametrize(
    ("messages", "error", "message"),
    [
        (about(*[CAT] * 200), ContextError, "images have more tokens than fit in a context of 512"),
        (about(saved(noise(64, 64), "JPEG")[:-200]), InputError, "image 1 of message 1 is a damaged image"),
        ([{"role": "user", "content": "a", "images": "cat.png"}], InputError, "must be a list"),
        ([{"role": "user", "content": [{"type": "image"}]}], InputError, "must be a path"),
        ([{"role": "user", "content": [{"type": "file"}], "images": [CAT]}], InputError, "neither text nor an image"),
        ([{"role": "system", "content": "a", "images": [CAT]}], InputError, "only the user's"),
        ([{"role": "user", "content": [{"type": "video", "video": "a.mp4"}]}], InputError, "no audio or video"),
        ([{"role": "user", "content": [{"audio": "a.wav"}]}], InputError, "no audio or video"),
        ([{"role": "user", "content": {"type": "image", "image": "absent.png"}}], InputError, "cannot be read"),
    ],
    ids=range(9),
)
def test_bad_input_is_refused_before_any_work(path, messages, error, message):
    with load(path) as model, pytest.raises(error, match=message):
        model.chat(messages)


def test_the_runtime_opens_no_path(path, tmp_path):
    CAT.save(file := tmp_path / "cat.png")
    with load(path) as model, pytest.raises(InputError, match="the image's own bytes"):
        prepare_chat(runtime_of(model), about(str(file)), Settings())
