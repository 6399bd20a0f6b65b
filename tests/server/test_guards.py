import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import psutil
import pytest

from tests.models import tiny_model
from tests.server.serving import CHAT, ENDLESS, SHORT, serving
from tests.talk import MINILLM, PERSON, user


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), context=1_000_000)


@pytest.fixture(scope="module")
def server(path):
    with serving(path, "-c", 0, "--parallel", 1, "--max-queue", 1, "--max-body", 20_000) as server:
        yield server


def status_of(server, *arguments, **keywords):
    response, body = server.ask(*arguments, **keywords)
    assert response.status == 200 or set(json.loads(body)["error"]) == {"message", "type", "param", "code"}
    return response.status


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b"[" * 9000])
def test_a_malformed_body_gets_a_400(server, body):
    assert status_of(server, body) == 400


def test_wrong_routes_and_large_bodies(server):
    assert status_of(server, SHORT, "/v1/images") == 404
    assert status_of(server, None, CHAT, "GET") == 405
    assert status_of(server, b" " * 20_001) == 413
    assert status_of(server, iter([b" " * 7000] * 3)) == 413  # chunked, so with no length beforehand


def test_tools_need_a_template_that_has_them(server):
    with pytest.raises(openai.BadRequestError, match="in one of these styles"):
        server.chat(tools=[{"type": "function", "function": {"name": "f"}}])


def test_a_model_that_cannot_think_answers_a_request_to(server):
    text = server.text()
    assert {server.text(reasoning_effort=effort) for effort in ("none", "high", "max")} == {text}
    assert server.text(extra_body={"chat_template_kwargs": {"enable_thinking": True}}) == text
    for route, fields in (
        ("/v1/messages", {"thinking": {"type": "enabled", "budget_tokens": 1024}}),
        ("/v1/messages", {"thinking": {"type": "between_tools"}, "output_config": {"effort": "max"}}),
        ("/v1/responses", {"messages": None, "input": "hi", "reasoning": {"effort": "max"}}),
        *(("/api/chat", {"think": think, "stream": False}) for think in (True, "max")),
    ):
        response, body = server.ask(SHORT | fields, route)
        assert response.status == 200 and json.dumps(text).encode() in body


def test_web_pages_are_refused_by_default(server):
    assert status_of(server, SHORT, headers={"Origin": "http://page.test"}) == 403
    response, _ = server.ask(
        None, CHAT, "OPTIONS", {"Origin": "http://page.test", "Access-Control-Request-Method": "POST"}
    )
    assert response.getheader("access-control-allow-origin") is None


@pytest.mark.parametrize("stream", [False, True])
def test_the_queue_is_bounded_and_a_disconnect_cancels(server, stream):
    with closing(server.send(ENDLESS | {"stream": stream})):
        server.wait_for(running=1)
        with closing(server.send(ENDLESS | {"stream": stream})):
            server.wait_for(running=1, waiting=1)
            with pytest.raises(openai.RateLimitError):
                server.chat()
        server.wait_for(running=1)
    server.wait_for(running=0)
    assert server.text()


def test_a_port_in_use_is_named(server, path):
    result = subprocess.run([*MINILLM, "serve", path, "--port", str(server.port)], capture_output=True, text=True)
    assert result.returncode == 1 and f"cannot listen on 127.0.0.1:{server.port}" in result.stderr


def test_a_key_an_allowed_origin_and_a_stop(path):
    with serving(path, "-c", 0, "--api-key", "secret", "--allow-origin", "http://page.test", key="secret") as server:
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="wrong").models.list()
        assert (status_of(server, SHORT), status_of(server, None, "/health", "GET")) == (401, 200)
        key = {"Authorization": "Bearer secret"}
        response, _ = server.ask(SHORT, headers=key | {"Origin": "http://page.test"})
        assert (response.status, response.getheader("access-control-allow-origin")) == (200, "http://page.test")
        assert status_of(server, SHORT, headers=key | {"Origin": "http://other.test"}) == 403
        if sys.platform != "win32":  # where terminate() gives no notice
            stream = server.chat(**ENDLESS, stream=True)
            server.process.terminate()
            with pytest.raises(openai.APIError, match="shutting down"):
                list(stream)


def test_500_mixed_requests_leave_the_server_correct_and_its_memory_flat(path):
    prompts = [user(f"{'shared start ' * 10}{'tell me ' * count}") for count in range(12)]
    schema = {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}}

    with serving(path, "-c", 1000) as server:
        expected = [server.text(messages=prompt) for prompt in prompts]

        def one(seed):
            rng = random.Random(seed)
            prompt, text = rng.choice(list(zip(prompts, expected, strict=True)))
            match seed % 10:
                case 0 | 1:
                    assert server.text(messages=prompt, logprobs=True, top_logprobs=5) == text
                case 2 | 3:
                    chunks = server.chat(messages=prompt, stream=True)
                    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
                case 4:
                    person = json.loads(server.text(messages=prompt, response_format=schema, max_tokens=200, seed=seed))
                    assert list(person) == PERSON["required"]
                case 5:
                    assert status_of(server, json.dumps(SHORT)[: rng.randrange(200)] + " " * 200_000) == 400
                case 6:
                    junk = {rng.choice(["messages", "stop", "seed", "tools", "top_p"]): rng.choice([[[]], {"a": 1}])}
                    assert status_of(server, SHORT | rng.choice([junk, {"messages": user("1" * 2000)}])) == 400
                case 7:
                    with server.chat(**ENDLESS | {"messages": user(f"{seed} " * 100)}, stream=True) as stream:
                        next(stream)
                case 8:
                    server.send(ENDLESS).close()
                case 9:
                    server.send(b" " * 50_000, headers={"Content-Length": "99999"}).close()

        def memory_after(seeds):
            with ThreadPoolExecutor(6) as pool:
                list(pool.map(one, seeds))
            server.wait_for(running=0)
            return psutil.Process(server.process.pid).memory_info().rss

        warm, last = memory_after(range(150)), memory_after(range(150, 500))
        print(f"resident MiB after 150 requests: {warm / 2**20:.1f}; after 500: {last / 2**20:.1f}")
        assert last - warm < 6 * 2**20
        assert [server.text(messages=prompt) for prompt in prompts] == expected
