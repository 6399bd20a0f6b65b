"""Programs written against a release keep working."""

import json
from pathlib import Path

import numpy as np
import pytest

import minillm
from tests.models import tiny_model
from tests.released.surface import PARTS
from tests.server.serving import CHAT, serving
from tests.talk import LETTERS, user

RELEASED = json.loads((Path(__file__).parent / "fixtures" / "surface.json").read_text(encoding="utf-8"))
CHANGED = {"minillm serve --max-body = 2097152"}  # each has its step in the changelog
OPTIONS = {
    "max_tokens": 6,
    "stop": ["0"],
    "seed": 1,
    "temperature": 0.7,
    "top_k": 30,
    "top_p": 0.9,
    "min_p": 0.01,
    "repeat_penalty": 1.1,
    "repeat_last_n": 8,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
    "logit_bias": LETTERS,
}


@pytest.mark.parametrize("part", PARTS)
def test_nothing_released_is_gone_or_changed(tmp_path, part):
    assert set(RELEASED[part]) - set(PARTS[part](tmp_path)) <= CHANGED


def test_a_program_that_uses_every_name(tmp_path):
    path, template = tiny_model(tmp_path), "{{ messages[0].content }}"
    with minillm.load(path, backend="cpu", threads=1, context=64, device=None, chat_template=template) as model:
        assert (model.context, model.chat_template) == (64, template)
        ids = minillm.Tokenizer.from_gguf(path).encode("once", bos=True, special=False)
        assert model.tokenizer.decode(ids).strip() == "once"

        options = minillm.Options(**OPTIONS, logprobs=2, json_schema=None, grammar=None, speculate=False)
        generation = model.generate(ids, **options)
        assert iter(generation) is generation and generation.finish_reason is None
        assert next(generation) + "".join(generation) == generation.text
        assert (generation.finish_reason, generation.prompt_tokens, generation.cached_tokens) == ("length", len(ids), 0)
        assert generation.prompt_seconds > 0 < generation.generation_seconds
        token, logprob, top = generation.logprobs[0]
        assert generation.logprobs[0] == minillm.Logprob(generation.tokens[0], logprob, top) and len(top) == 2

        same = [
            model.chat(user("once"), tools=None, reasoning=None, **options),
            *model.generate_batch(["once"], parallel=2, **options),
            *model.chat_batch([user("once")], parallel=2, reasoning=None, **options),
        ]
        assert ["".join(each) for each in same] == [generation.text] * 3
        cancelled = model.generate("once")
        cancelled.close()
        assert (list(cancelled), cancelled.finish_reason) == ([], "cancelled")

        session = model.session()
        logits = session.eval(ids, all_logits=True)
        assert logprob == pytest.approx(logits[-1, token] - np.log(np.exp(logits[-1]).sum()), abs=1e-5)
        session.rewind(1)
        assert session.tokens == (ids[0],) and np.array_equal(session.eval(ids[1:]), logits[-1])
        with pytest.raises(minillm.ContextError):
            session.eval([1] * 64)
    with pytest.raises(minillm.InputError, match="closed"):
        model.generate("once")
    with pytest.raises(minillm.ModelError):
        minillm.load(tmp_path / "absent.gguf")


def test_the_stand_ins_import_as_the_manual_shows(tmp_path, monkeypatch):
    from minillm.standin import standin

    monkeypatch.setenv("MINILLM_CACHE", str(tmp_path))
    path = standin("qwen3-0.6b", "Q4_K_M")
    assert tmp_path in path.parents and minillm.Tokenizer.from_gguf(path).encode("once")
    path.unlink()


def test_every_request_field_is_still_taken(tmp_path):
    labels = dict.fromkeys(["user", "service_tier", "safety_identifier", "prompt_cache_key"], "x")
    common = OPTIONS | labels | {"metadata": {}, "store": False, "model": "any", "n": 1, "stream": False}
    common |= {"stream_options": {"include_usage": False}, "max_completion_tokens": 6}
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "be kind"}], "name": "ada"},
        {"role": "assistant", "content": None, "reasoning_content": "hm", "tool_calls": [call]},
        {"role": "tool", "content": "4", "tool_call_id": "1"},
    ]
    chat = {"messages": messages, "logprobs": True, "top_logprobs": 1, "reasoning_effort": "none"}
    chat |= {"chat_template_kwargs": {"enable_thinking": False}, "tools": [], "tool_choice": "none"}
    completion = {"prompt": [[1, 300]], "logprobs": 1, "echo": False, "best_of": 1}
    forms = [
        {"grammar": 'root ::= "7"'},
        {"json_schema": {"const": 7}},
        {"response_format": {"type": "json_object", "schema": {"const": 7}}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": 7}}}},
    ]
    with serving(tiny_model(tmp_path)) as server:
        for route, body in ((CHAT, chat), ("/v1/completions", completion)):
            assert json.loads(server.ask(common | body, route)[1])["usage"]["completion_tokens"] == 6
        for form in forms:
            assert json.loads(server.ask({"prompt": "a"} | form, "/v1/completions")[1])["choices"][0]["text"] == "7"
