import gc
import json
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import jsonschema
import numpy as np
import pytest

import minillm
from tests.models import tiny_model
from tests.talk import LETTERS, PERSON, engine_of, record_steps, user


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def model(path):
    with minillm.load(path, backend="cpu") as model:
        yield model


def answer(model, prompt="once upon", **options):
    return "".join(model.generate(prompt, **{"max_tokens": 12, "seed": 1, "logit_bias": LETTERS} | options))


def test_the_public_names_exist_and_load_lazily():
    assert all(getattr(minillm, name) for name in minillm.__all__)
    check = "import sys, minillm.commands; minillm.commands.build_app(); sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_greedy_text_and_logprobs_follow_the_logits(model):
    generation = model.generate("once upon", max_tokens=10, temperature=0, logprobs=3)
    assert "".join(generation) == generation.text
    prompt = model.tokenizer.encode("once upon", bos=True)
    logits = model.session().eval(prompt + generation.tokens[:-1], all_logits=True)[len(prompt) - 1 :]
    assert generation.tokens == logits.argmax(axis=1).tolist()
    expected = logits.max(axis=1) - np.log(np.exp(logits.astype(np.float64)).sum(axis=1))
    assert [score.logprob for score in generation.logprobs] == pytest.approx(expected, abs=1e-5)
    assert [next(iter(score.top)) for score in generation.logprobs] == generation.tokens


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 2},
        {"temperature": 0.1},
        {"top_k": 2},
        {"top_p": 0.3},
        {"min_p": 0.7},
        {"repeat_penalty": 3},
        {"presence_penalty": 2},
        {"frequency_penalty": 2},
    ],
)
def test_each_sampling_option_changes_the_text(model, change):
    assert answer(model, max_tokens=60) == answer(model, max_tokens=60) != answer(model, max_tokens=60, **change)


def test_the_files_sampling_defaults_apply(tmp_path):
    with minillm.load(tiny_model(tmp_path, **{"general.sampling.temp": 0.0}), backend="cpu") as model:
        assert answer(model, seed=1) == answer(model, seed=2) != answer(model, seed=2, temperature=1)


def test_the_files_suppressed_tokens_are_never_sampled(tmp_path):
    path = tiny_model(tmp_path, **{"tokenizer.ggml.suppress_tokens": [*range(-1, 500), 9999]})
    assert min(minillm.load(path, backend="cpu").generate_batch(["a"], max_tokens=20, seed=0)[0].tokens) >= 500


def test_a_token_without_weights_is_refused(tmp_path):
    rows = np.ones((500, 64), np.float32)
    with pytest.raises(minillm.ModelError, match="512 tokens but weights for 500"):
        minillm.load(tiny_model(tmp_path, tensors={"output.weight": rows, "token_embd.weight": rows}))


def test_a_stop_string_is_left_out(model):
    text = answer(model)
    assert answer(model, stop=text[9:14]) == text[: text.index(text[9:14])]


def test_an_end_of_turn_that_is_not_eos_stops(model):
    (end,) = model.tokenizer.end_ids - {model.tokenizer.eos_id}
    generation = model.chat(user("hi"), logit_bias={end: 100})
    assert (list(generation), generation.tokens, generation.finish_reason) == ([], [end], "stop")


def test_the_context_bounds_prompt_and_answer(path):
    with minillm.load(path, backend="cpu", context=16) as model:
        generation = model.generate([300] * 10, logit_bias=LETTERS)
        list(generation)
        assert (len(generation.tokens), generation.finish_reason) == (6, "length")
        assert list(model.generate([300], max_tokens=0)) == []
        with pytest.raises(minillm.ContextError, match=r"17 tokens.* 16"):
            model.generate([300] * 17)


def test_the_default_context_is_bounded_and_none_passes_the_trained_one(tmp_path):
    path = tiny_model(tmp_path, context=262_144)
    assert minillm.load(path, backend="reference").context == 16_384
    assert minillm.load(path, backend="reference", context=0).context == 262_144
    with minillm.load(tiny_model(tmp_path, context=32), backend="reference", context=64) as model:
        assert model.context == 32
        with pytest.raises(minillm.ContextError, match=r"40 tokens.* 32"):
            model.generate([300] * 40)


def test_padding_rows_of_the_output_are_never_sampled(tmp_path):
    rows = np.random.default_rng(0).standard_normal((600, 64)).astype(np.float32)
    rows[512:] *= 100
    path = tiny_model(tmp_path, tensors={"output.weight": rows, "token_embd.weight": rows})
    assert max(minillm.load(path, backend="cpu").generate_batch(["a"], max_tokens=20, seed=0)[0].tokens) < 512


def test_a_batch_shares_steps_and_gives_what_each_gives_alone(model):
    prompts = ["a", "once upon a time " * 9, "b", "c d e", "f"]
    alone = [answer(model, prompt) for prompt in prompts]
    steps = record_steps(model)
    batch = model.generate_batch(prompts, parallel=3, max_tokens=12, seed=1, logit_bias=LETTERS)
    assert [generation.text for generation in batch] == alone
    assert max(map(len, steps)) == 3 and len(steps) < 30
    (chat,) = model.chat_batch([user("hi")], max_tokens=5, seed=1)
    assert chat.text == "".join(model.chat(user("hi"), max_tokens=5, seed=1))


def test_generations_can_be_interleaved_or_run_on_threads(model):
    prompts = ["a", "b", "a b", "a"]
    alone = [answer(model, prompt) for prompt in prompts]
    generations = [model.generate(prompt, max_tokens=12, seed=1, logit_bias=LETTERS) for prompt in prompts]
    assert ["".join(pieces) for pieces in zip(*zip(*generations, strict=True), strict=True)] == alone
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: answer(model, prompt), prompts)) == alone


@pytest.mark.parametrize("seed", range(8))
def test_a_finished_answer_satisfies_its_schema(model, seed):
    generation = model.chat(user("who?"), json_schema=PERSON, seed=seed, logit_bias={3 + ord(" "): 50})
    jsonschema.validate(json.loads("".join(generation)), PERSON)
    assert generation.finish_reason == "stop" and generation.text.endswith("}")


@pytest.mark.parametrize("grammar", ['root ::= "yes sir" | "no " [0-9]', 'start: "yes sir" | "no " /[0-9]/'])
def test_gbnf_and_lark_grammars_bind(model, grammar):
    texts = {"".join(model.generate("so", grammar=grammar, seed=seed, temperature=5)) for seed in range(30)}
    assert {"yes sir"} < texts <= {"yes sir", *(f"no {digit}" for digit in range(10))}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json_schema": "{"}, "not valid JSON"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"json_schema": {"const": "a" * 100_000}}, "limit of 100,000"),
        ({"json_schema": {}, "reasoning": True}, "reasoning"),
    ],
)
def test_a_constraint_that_cannot_be_kept_is_refused(model, options, cause):
    with pytest.raises(minillm.InputError, match=cause):
        model.chat(user("hi"), **options)


def test_what_would_be_misread_or_ignored_is_refused(model):
    with pytest.raises(minillm.InputError, match="decode them"):
        model.generate(b"once upon")
    with pytest.raises(minillm.InputError, match="tools"):
        model.chat(user("hi"), tools=[{"type": "function", "function": {"name": "f"}}])
    with pytest.raises(minillm.InputError, match="turned on"):
        model.chat_batch([user("hi")], reasoning=True)


def test_a_long_chain_of_rules_does_not_overflow_the_stack(model):
    rules = "".join(f"r{number}:((r{number + 1}))\n" for number in range(6000))
    assert "".join(model.generate("so", grammar=f'start: r0\n{rules}r6000: "end"')) == "end"


def test_a_model_pickles_as_its_source(path, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.chdir(path.parent)
        model = minillm.load(path.name, backend="cpu", threads=1, context=99)
    assert len(pickle.dumps(model)) < 500
    assert pickle.loads(pickle.dumps(model)).context == 99
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        assert pool.submit(answer, model).result() == answer(model)


def test_closing_frees_the_engine_and_refuses_more_work(path):
    with minillm.load(path, backend="cpu") as model:
        engine, generation = weakref.ref(engine_of(model)), model.generate("a", logit_bias=LETTERS)
        next(generation)
    model.close()
    gc.collect()
    assert engine() is None
    for use in (lambda: list(generation), lambda: model.generate("a"), model.session):
        with pytest.raises(minillm.InputError, match="closed"):
            use()
