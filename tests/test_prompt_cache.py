"""Prompts kept on disk. A model that is loaded again stands for a new process."""

import os
import sys
import threading
from functools import cache

import numpy as np
import pytest

import minillm
from minillm.backends.cpu.state import PAGE
from minillm.files.writer import write_gguf
from minillm.quant.weights import Weights
from minillm.runtime import prompt_cache, prompt_store
from minillm.runtime.prompt import Chunk
from minillm.runtime.prompt_store import Entry
from tests.models import tiny_model
from tests.talk import LETTERS, runtime_of

OPTIONS = {"max_tokens": 4, "seed": 3, "logit_bias": LETTERS, "logprobs": 0, "speculate": False}
DOCUMENT, OTHER = np.random.default_rng(0).integers(261, 512, (2, 800)).tolist()


@pytest.fixture(autouse=True)
def prompts(tmp_path, monkeypatch):
    """A store of the test's own, beside the kernels that all tests share."""
    monkeypatch.setattr(prompt_store, "folder", lambda: tmp_path / "prompts")
    monkeypatch.delenv("MINILLM_PROMPTS_GIB", raising=False)
    return tmp_path / "prompts"


@pytest.fixture(scope="module")
def path_of(tmp_path_factory):
    @cache
    def make(family="llama", **keys):
        return tiny_model(tmp_path_factory.mktemp("model"), family, context=2048, **keys)

    return make


def load(path, **options):
    return minillm.load(path, **{"backend": "cpu", "threads": 1, "prompt_cache": True} | options)


def answer(model, prompt, **fields):
    generation = model.generate(prompt, **OPTIONS)
    vars(runtime_of(generation)).update(fields)
    list(generation)
    return generation


def ask(path, prompt, fields=(), **options):
    with load(path, **options) as model:
        return answer(model, prompt, **dict(fields))


def reused(path, prompt, fields=(), **options):
    """How many tokens came from the disk, for an answer whose bits are those of computing them all."""
    restored, computed = (ask(path, prompt, fields, **options, prompt_cache=on) for on in (True, False))
    assert (restored.logprobs, computed.cached_tokens) == (computed.logprobs, 0)
    return restored.cached_tokens


@pytest.mark.parametrize(
    ("family", "cache_type"),
    [("llama", "f16"), ("gemma4", "q8_0"), ("qwen35", "f16"), ("lfm2", "f16"), ("nemotron_h", "f16")],
)
def test_a_conversation_and_a_second_question_resume_with_the_same_bits(path_of, family, cache_type):
    path, recurrent = path_of(family), family in ("qwen35", "lfm2", "nemotron_h")
    first = ask(path, DOCUMENT + OTHER[:40], {"question_tokens": 40}, cache_type=cache_type)
    going_on = DOCUMENT + OTHER[:40] + first.tokens + OTHER[:20]
    assert reused(path, going_on, cache_type=cache_type) == (839 if recurrent else 843)
    assert reused(path, DOCUMENT + OTHER[40:70], cache_type=cache_type) == (791 if recurrent else 800)


@pytest.mark.parametrize("family", ["gemma4", "lfm2"])
def test_where_two_prompts_parted_a_third_resumes(path_of, family):
    ask(path_of(family), DOCUMENT + OTHER)
    assert [reused(path_of(family), DOCUMENT[:400] + OTHER[at:]) for at in (1, 2)] == [0, 400]


def test_another_longrope_regime_is_not_used(path_of):
    path = path_of("phi3", **{"rope.scaling.original_context_length": 700})
    ask(path, DOCUMENT[:600])
    assert [reused(path, DOCUMENT[:length]) for length in (800, 650, 750)] == [0, 600, 749]


def test_only_the_same_weights_adapters_cache_type_and_code_share_entries(path_of, tmp_path, monkeypatch):
    shapes = {"blk.0.attn_k.weight.lora_a": (64, 4), "blk.0.attn_k.weight.lora_b": (4, 32)}
    keys = {"general.architecture": "llama", "general.type": "adapter", "adapter.type": "lora"}
    rows = {name: [Weights.from_floats(np.full(shape[::-1], 0.1))] for name, shape in shapes.items()}
    write_gguf(adapter := tmp_path / "adapter.gguf", keys, shapes, dict.fromkeys(shapes, "F32"), rows.get)
    (copy := tmp_path / "copy.gguf").write_bytes(path_of().read_bytes())
    for options in ({}, {"cache_type": "q8_0"}, {"lora": adapter}, {"lora": (adapter, 0.5)}):
        assert ask(path_of(), DOCUMENT, **options).cached_tokens == 0
    assert ask(path_of(seed=1), DOCUMENT).cached_tokens == 0
    assert ask(copy, DOCUMENT, lora=(adapter, 0.5), context=1000, threads=2).cached_tokens == 799
    monkeypatch.setattr(prompt_cache, "_SOURCES", ["arch/*.py"])
    assert ask(path_of(), DOCUMENT).cached_tokens == 0


@pytest.mark.parametrize(("causal", "inside"), [(True, 610), (False, 600)])
def test_inputs_count_by_their_content(path_of, causal, inside):
    def image(key):
        return {"chunks": (Chunk(600, 620, key, {"position": np.full(20, key)}, causal),)}

    ask(path_of(), DOCUMENT, image(10))
    assert [reused(path_of(), DOCUMENT, image(key)) for key in (200, 10)] == [600, 799]
    assert reused(path_of(), DOCUMENT[:610] + OTHER[:99], image(10)) == inside


def flip(at):
    return lambda data: data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


@pytest.mark.parametrize(
    "damage",
    [flip(15), flip(40), flip(-1), lambda data: data[:-1], lambda data: data + b"0", lambda _: b""],
    ids=["version", "tokens", "cache", "shorter", "longer", "empty"],
)
def test_a_damaged_entry_costs_a_recompute_and_is_replaced(path_of, prompts, damage):
    ask(path_of(), DOCUMENT)
    *_, third, _ = files = sorted(prompts.iterdir(), key=lambda path: -path.stat().st_mtime_ns)
    sound = [path.read_bytes() for path in files]
    third.write_bytes(damage(third.read_bytes()))
    assert reused(path_of(), DOCUMENT) == 2 * PAGE
    assert [path.read_bytes() for path in files] == sound


@pytest.mark.parametrize(("family", "cache_type"), [("llama", "f16"), ("gemma4", "q8_0"), ("deepseek2", "q8_0")])
def test_an_entry_holds_nothing_of_the_text_that_its_page_had_before(path_of, family, cache_type):
    ask(path_of(family), DOCUMENT[:601], cache_type=cache_type)
    clean = {each.path: each.path.read_bytes() for each in prompt_store.entries() if len(each.keys()) < 8 * PAGE}
    with load(path_of(family), cache_type=cache_type) as model:
        answer(model, DOCUMENT[:590] + OTHER[:150])
        runtime_of(model).scheduler.slots.settle()
        for path in clean:
            path.unlink()
        answer(model, DOCUMENT[:601])
    assert clean and {path: path.read_bytes() for path in clean} == clean


def test_the_store_is_bounded_and_drops_the_end_of_the_oldest_prompt(path_of, prompts, monkeypatch):
    ask(path_of(), DOCUMENT)
    page = max(path.stat().st_size for path in prompts.iterdir())
    for pages, prompt, kept in ((6, OTHER, 0), (6, DOCUMENT, 2), (3, DOCUMENT[::-1], 0), (3, DOCUMENT[::-1], 3)):
        monkeypatch.setenv("MINILLM_PROMPTS_GIB", str(pages * page / 2**30))
        assert ask(path_of(), prompt).cached_tokens == kept * PAGE
        assert sum(path.stat().st_size for path in prompts.iterdir()) <= pages * page


def test_a_longer_page_replaces_a_shorter_one_and_only_the_owner_can_read_them(path_of, prompts):
    first = ask(path_of(), DOCUMENT)
    ask(path_of(), DOCUMENT + first.tokens + OTHER[:9])
    assert len(os.listdir(prompts)) == 4
    assert sys.platform == "win32" or not any(path.stat().st_mode & 0o077 for path in (prompts, *prompts.iterdir()))


def test_nothing_is_hashed_or_written_where_there_is_nothing_to_gain(path_of, prompts, monkeypatch):
    hashed = []
    monkeypatch.setattr(prompt_cache, "model_hash", lambda *_: hashed.append(1))
    ask(path_of(), DOCUMENT[:500])
    ask(path_of(), DOCUMENT, prompt_cache=False)
    ask(path_of(layers=1), DOCUMENT[:520], backend="reference")
    monkeypatch.setenv("MINILLM_PROMPTS_GIB", "0")
    ask(path_of(), DOCUMENT)
    assert not hashed and not prompts.exists()
    monkeypatch.setenv("MINILLM_PROMPTS_GIB", "lots")
    with pytest.raises(minillm.InputError, match="MINILLM_PROMPTS_GIB must be a number"):
        load(path_of())


def test_a_folder_that_cannot_be_written_costs_nothing_else(path_of, prompts):
    prompts.write_text("in the way")
    assert [reused(path_of(), DOCUMENT) for _ in range(2)] == [0, 0]


@pytest.fixture
def stalled(monkeypatch):
    """Makes one of Entry's methods wait until the event that it returns is set."""
    go = threading.Event()

    def stall(name):
        method = getattr(Entry, name)
        monkeypatch.setattr(Entry, name, lambda *given: go.wait(60) and method(*given))
        return go

    yield stall
    go.set()


def test_a_slot_is_used_again_while_its_pages_wait_for_a_slow_disk(path_of, stalled):
    with load(path_of()) as model:
        runtime_of(model).scheduler.slots.capacity, go = 1, stalled("write")
        answer(model, DOCUMENT)
        answer(model, OTHER)
        assert not prompt_store.entries()
        go.set()
    assert [reused(path_of(), prompt) for prompt in (DOCUMENT, OTHER)] == [799, 799]


def test_others_are_answered_while_a_prompt_is_read_once_for_all_who_need_it(path_of, stalled, monkeypatch):
    expected, reads, read = ask(path_of(), DOCUMENT).logprobs, [], Entry.read
    monkeypatch.setattr(Entry, "read", lambda entry, *given: reads.append(entry) or read(entry, *given))
    with load(path_of()) as model:
        *long, short = requests = [runtime_of(model.generate(each, **OPTIONS)) for each in (DOCUMENT, DOCUMENT, [1])]
        go, completed = stalled("read"), runtime_of(model).completed(requests, 3)
        assert next(completed) is short
        go.set()
        list(completed)
    assert [(each.cached_tokens, each.logprobs) for each in long] == [(799, expected)] * 2 and len(reads) == 4


def test_whole_pages_are_saved_as_they_are_computed(path_of):
    with load(path_of()) as model:
        next(unfinished := model.generate(DOCUMENT[:-280], **OPTIONS))
        for thread in threading.enumerate():
            if thread.name == "minillm-prompts":
                thread.join()
        assert reused(path_of(), DOCUMENT) == 2 * PAGE and not unfinished.finish_reason
