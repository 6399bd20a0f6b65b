"""Adapters through each front end."""

import json
import pickle

import numpy as np
import pytest

import minillm
from minillm.backends import bind
from minillm.commands.options import adapters
from tests.arch.cases import CONTEXT, TOKENS, run
from tests.arch.lora_cases import adapted_program, recorded_case
from tests.server.serving import serving
from tests.talk import LETTERS, user


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return recorded_case(tmp_path_factory.mktemp("lora"), "llama")


def flags(lora):
    return [word for path, scale in lora for word in ("--lora", f"{path}:{scale}")]


def logits(model, **options):
    with minillm.load(model, backend="cpu", **options) as loaded:
        return loaded.session().eval(TOKENS, all_logits=True)


def test_python_takes_adapters_alone_or_with_scales(case):
    model, [(first, _), second] = case
    expected = run(bind(adapted_program(model, [(first, 1), second]), CONTEXT, "cpu")[1], len(TOKENS))
    assert np.array_equal(logits(model, lora=[str(first), second]), expected)
    assert np.array_equal(logits(model, lora=first), logits(model, lora=(first, 1)))
    assert np.array_equal(logits(model, lora=[]), logits(model))
    for wrong in (3, [(first, "1")], [None], [(first, float("nan"))], {first: 1}):
        with pytest.raises(minillm.InputError, match=r"lora must be|finite"):
            minillm.load(model, lora=wrong)


def test_a_pickled_model_keeps_its_adapters_in_another_folder(case, tmp_path, monkeypatch):
    model, lora = case
    monkeypatch.chdir(model.parent)
    with minillm.load(model, backend="cpu", lora=[(path.name, scale) for path, scale in lora]) as loaded:
        stored = pickle.dumps(loaded)
    monkeypatch.chdir(tmp_path)
    with pickle.loads(stored) as loaded:
        assert np.array_equal(loaded.session().eval(TOKENS, all_logits=True), logits(model, lora=lora))


def test_run_and_serve_answer_as_python_does(case, command):
    model, lora = case

    def answer(lora, **options):
        with minillm.load(model, backend="cpu", lora=lora) as loaded:
            return "".join(loaded.chat(user("hi"), max_tokens=12, seed=1, **options))

    printed = command("run", model, "-p", "hi", "-n", 12, "-s", 1, "--backend", "cpu", *flags(lora)).out
    assert printed.removesuffix("\n") == answer(lora) != answer(None)
    with serving(model, *flags(lora)) as server:
        assert server.text() == answer(lora, logit_bias=LETTERS) != answer(None, logit_bias=LETTERS)


def test_perplexity_adapts_the_model_and_not_the_base(case, command, tmp_path):
    model, lora = case
    (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog " * 9)
    common = ["perplexity", model, "-f", tmp_path / "text", "-c", 32, "-o", "json", "--backend", "cpu"]
    plain, both = (json.loads(command(*common, *more).out) for more in ([], ["--base", model, *flags(lora)]))
    assert both["base_perplexity"] == plain["perplexity"] != both["perplexity"]


@pytest.mark.parametrize(
    ("text", "name", "scale"),
    [
        ("a.gguf", "a.gguf", 1),
        ("a.gguf:-.5", "a.gguf", -0.5),
        (r"C:\loras\a.gguf", r"C:\loras\a.gguf", 1),
        (r"C:\loras\a.gguf:2", r"C:\loras\a.gguf", 2),
        ("user/repo:F16", "user/repo:F16", 1),
        ("user/repo:a.gguf:1e-1", "user/repo:a.gguf", 0.1),
        ("https://hf.co/user/repo", "https://hf.co/user/repo", 1),
        ("300", "300", 1),
    ],
)
def test_only_a_number_after_the_last_colon_is_a_scale(text, name, scale):
    assert adapters([text]) == [(name, scale)]


def test_mistakes_are_named(case, command):
    model, [(adapter, _), _] = case
    for arguments, status, message in [
        ((model, "--lora", f"{adapter}:0,5"), 2, "number"),
        ((model, "--lora", f"{adapter}:inf"), 1, "must be a finite number"),
        ((model, "--lora", adapter.with_name("absent.gguf")), 1, "absent.gguf does not exist"),
        ((model, "--lora", model), 1, "as an adapter: its general.type is 'model'"),
        ((adapter,), 1, "give this with --lora"),
    ]:
        assert message in command("run", *arguments, "-p", "hi", status=status).err
