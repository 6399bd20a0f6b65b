"""Several models in one server, embeddings among them, and the guards on every route."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import ollama
import openai
import pytest
from starlette.testclient import TestClient

import minillm
from minillm.server import PROTOCOLS
from minillm.server.app import App
from minillm.server.catalogue import Catalogue
from minillm.server.guards import Policy
from tests.models import ENCODERS, tiny_model
from tests.server.serving import serving

RANKING = {"pooling_type": 4, "optional": [*ENCODERS["bert"][2], "cls.weight", "cls.output.weight"]}
TEXTS = ["a cat", "", "a much longer text about a dog"]
POSTS = [route for protocol in PROTOCOLS for route in protocol.answers]
GETS = [route.replace("{name:path}", "x") for protocol in PROTOCOLS for route in protocol.pages]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folders = (tmp_path_factory.mktemp("models") for _ in range(3))
    made = tiny_model(next(folders)), tiny_model(next(folders), "bert"), tiny_model(next(folders), "bert", **RANKING)
    return [
        path.rename(path.with_name(f"{name}.gguf")) for path, name in zip(made, ("talk", "embed", "rank"), strict=True)
    ]


@pytest.fixture(scope="module")
def server(paths):
    with serving(paths[0], *paths[1:], "--max-body", 50_000) as server:
        yield server


def test_embeddings_are_pythons_in_every_form(server, paths):
    with minillm.load(paths[1], backend="cpu") as model:
        expected, short, of_ids = model.embed(TEXTS), model.embed(TEXTS, dimensions=8), model.embed([[5, 6, 7]])

    def vectors(texts, **options):
        return np.float32(
            [each.embedding for each in server.client.embeddings.create(model="embed", input=texts, **options).data]
        )

    assert (vectors(TEXTS) == expected).all() and (vectors(TEXTS, encoding_format="float") == expected).all()
    assert (vectors(TEXTS, dimensions=8) == short).all() and (vectors([5, 6, 7]) == of_ids).all()
    assert server.client.embeddings.create(model="embed", input=[[5, 6], [7]]).usage.prompt_tokens == 3
    assert (np.float32(ollama.Client(server.url).embed("embed", TEXTS).embeddings) == expected).all()
    with ThreadPoolExecutor(6) as pool:
        assert (np.vstack([*pool.map(vectors, TEXTS * 4)]) == np.vstack([expected] * 4)).all()
    for texts, cause in (
        (["a"] * 2049, "2,048"),
        (["a", "1" * 5000], r"input\[1\] has \d+ tokens"),
        ([[10**6]], "ids"),
    ):
        with pytest.raises(openai.BadRequestError, match=cause):
            vectors(texts)
    assert vectors("1" * 5000, extra_body={"truncate": True}).any()


def test_reranking_is_pythons(server, paths):
    with minillm.load(paths[2], backend="cpu") as model:
        scores = model.rerank("cat", TEXTS)
    body = json.loads(server.ask({"model": "rank", "query": "cat", "documents": TEXTS, "top_n": 2}, "/v1/rerank")[1])
    assert body["results"] == [{"index": at, "relevance_score": scores[at]} for at in np.argsort(-scores)[:2]]


def test_a_name_picks_a_model_and_is_never_a_path_or_a_download(server, paths):
    assert [model.id for model in server.client.models.list()] == [path.name for path in paths]
    assert server.chat(model="TALK:latest").model == server.client.models.retrieve("talk").id == "talk.gguf"
    for name in (str(paths[0]), "user/repo", "../talk.gguf"):
        with pytest.raises(openai.NotFoundError, match=r"talk\.gguf, embed\.gguf"):
            server.chat(model=name)
    for name, cause in (("gguf", "several models fit"), ("embed", "for embedding")):
        with pytest.raises(openai.BadRequestError, match=cause):
            server.chat(model=name)


def test_the_least_recently_used_model_makes_room(paths):
    sizes = [path.stat().st_size for path in paths]
    with serving(paths[0], *paths[1:], "-c", 64, "--max-memory", (sum(sizes) - min(sizes) / 2) / 2**30) as server:
        client = ollama.Client(server.url)
        for name, expected in (("talk", "t"), ("embed", "te"), ("talk", "et"), ("rank", "tr")):
            assert client.generate(name).done_reason == "load"
            assert "".join(each.model[0] for each in client.ps().models) == expected
        assert client.generate("rank", keep_alive=0).done_reason == "unload"
        client.generate("talk", keep_alive="50ms")
        for _ in range(500):
            time.sleep(0.01 * len(client.ps().models))
        assert not client.ps().models and server.text(model="talk")


def test_models_that_do_not_fit_together_take_turns(paths):
    with serving(paths[0], paths[1], "--max-memory", 0) as server, ThreadPoolExecutor(6) as pool:
        calls = [
            lambda: server.text(model="talk"),
            lambda: server.client.embeddings.create(model="embed", input="a").data[0].embedding,
        ]
        assert list(pool.map(lambda call: call(), calls * 6)) == [call() for call in calls] * 6


@pytest.mark.parametrize("route", POSTS + GETS)
def test_origins_hosts_and_sizes_are_checked_on_every_route(server, route):
    body, method = ({}, "POST") if route in POSTS else (None, "GET")
    assert server.ask(body, route, method, {"Origin": "http://page.test"})[0].status == 403
    assert server.ask(body, route, method, {"Host": "rebound.test:8080"})[0].status == 403
    assert server.ask(body, route, method, {"Host": "localhost:8080"})[0].status in (200, 400, 404)
    if route in POSTS:
        assert server.ask(b" " * 50_001, route)[0].status == 413
        assert server.ask(b"[", route)[0].status == 400


def in_process(policy, failure=None):
    service = SimpleNamespace(runtime=SimpleNamespace(failure=failure))
    catalogue = Catalogue({"m": minillm.storage.cache_folder()}, lambda *_: service, lambda _: 0, 1)
    catalogue.acquire("m")
    return TestClient(App(catalogue, PROTOCOLS, policy).router, "http://localhost")


def test_keys_and_the_queue_guard_every_route():
    client = in_process(Policy(["one", "two"], [], [], 1, -1, 100))  # so the queue is always full
    assert (
        {client.get(route).status_code for route in GETS}
        == {client.post(route).status_code for route in POSTS}
        == {401}
    )
    for key in ({"Authorization": "Bearer one"}, {"x-api-key": "two"}):
        assert {client.post(route, headers=key).status_code for route in POSTS} == {429}
    assert client.get("/v1/models", headers={"x-api-key": "", "Authorization": "Basic one"}).status_code == 401


def test_health_fails_once_the_backend_has():
    assert in_process(Policy([], [], [], 1, 1, 1)).get("/health").status_code == 200
    response = in_process(Policy([], [], [], 1, 1, 1), "the GPU was lost").get("/health")
    assert (response.status_code, response.json()["error"]["message"]) == (503, "the GPU was lost")
