"""A client learns nothing about the prompts that came with another API key."""

import json
import shutil
from pathlib import Path

import anthropic
import pytest

import minillm
from minillm.backends.cpu.codegen import open_library
from minillm.storage import cache_folder
from tests.models import tiny_model
from tests.server.serving import SHORT, serving
from tests.talk import LETTERS, record_steps, runtime_of, user

PROMPT, OPTIONS = list(range(300, 360)), {"max_tokens": 3, "seed": 3, "logit_bias": LETTERS, "logprobs": 0}


@pytest.mark.parametrize("family", ["llama", "lfm2"])
@pytest.mark.parametrize("capacity", [1, 4])
def test_another_owners_prompt_is_neither_reused_nor_waited_for(tmp_path, family, capacity):
    with minillm.load(tiny_model(tmp_path, family), backend="cpu") as model:
        runtime, steps = runtime_of(model), record_steps(model)
        runtime.scheduler.slots.capacity = capacity
        requests = [runtime_of(model.generate(PROMPT, **OPTIONS)) for _ in range(4)]
        for request, owner in zip(requests, (0, 1, 2, 2), strict=True):
            request.owner = owner
        list(runtime.completed(requests[:2], 2))
        assert [span.start for span in steps[0]] == [0, 0]
        list(runtime.completed(requests[2:], 1))
        assert [request.cached_tokens for request in requests] == [0, 0, 0, len(PROMPT) - 1]
        assert all(request.logprobs == requests[0].logprobs for request in requests)


def test_each_key_has_its_own_prefixes_in_every_protocol(tmp_path):
    messages = user("my secret is " * 9)
    with serving(tiny_model(tmp_path), "--api-key", "one", "--api-key", "two", "--api-key", "three") as server:
        for key in ("one", "two"):
            create = server.client.with_options(api_key=key).chat.completions.create
            first, again = (create(**SHORT | {"messages": messages}).usage for _ in range(2))
            assert first.prompt_tokens_details.cached_tokens == 0
            assert again.prompt_tokens_details.cached_tokens == again.prompt_tokens - 1
        for key, cached in (("three", 0), ("two", again.prompt_tokens - 1)):
            with anthropic.Anthropic(base_url=server.url, api_key=key) as client:
                usage = client.messages.create(model="any", messages=messages, max_tokens=1).usage
            assert usage.cache_read_input_tokens == cached


def test_saved_prompts_follow_their_key_across_restarts(tmp_path, monkeypatch):
    path, prompt = tiny_model(tmp_path, context=1024), 10 * PROMPT
    with minillm.load(path, backend="cpu") as model:  # so that the servers' own cache starts with its kernels
        kernels = Path("cpu", open_library(runtime_of(model).backend.isa).fingerprint)
    shutil.copytree(cache_folder() / kernels, tmp_path / "cache" / kernels)
    monkeypatch.setenv("MINILLM_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("MINILLM_PROMPTS_GIB", raising=False)

    def cached(server, key):
        _, body = server.ask({"prompt": prompt, "max_tokens": 1}, "/v1/completions", headers={"x-api-key": key})
        return json.loads(body)["usage"]["prompt_tokens_details"]["cached_tokens"]

    with serving(path, "--prompt-cache", "--api-key", "one") as server:
        assert cached(server, "one") == 0
    with serving(path, "--prompt-cache", "--api-key", "two", "--api-key", "one") as server:
        assert [cached(server, key) for key in ("two", "one")] == [0, len(prompt) - 1]
