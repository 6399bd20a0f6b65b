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
from minillm.files.gguf import read_gguf
from minillm.runtime.model_file import ModelFile
from minillm.runtime.worker import Worker
from minillm.server import PROTOCOLS
from minillm.server.app import App
from minillm.server.catalogue import Catalogue, Footprint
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


def ids_of(server, text):
    return json.loads(server.ask({"model": "embed", "content": text, "add_special": True}, "/tokenize")[1])["tokens"]


def test_embeddings_are_pythons_in_every_form(server, paths):
    with minillm.load(paths[1], backend="cpu") as model:
        expected, short = model.embed(TEXTS), model.embed(TEXTS, dimensions=8)

    def vectors(texts, **options):
        return np.float32(
            [each.embedding for each in server.client.embeddings.create(model="embed", input=texts, **options).data]
        )

    assert (vectors(TEXTS) == expected).all() and (vectors(TEXTS, encoding_format="float") == expected).all()
    assert (vectors(TEXTS, dimensions=8) == short).all()
    ids = [ids_of(server, text) for text in TEXTS]
    assert (vectors(ids) == expected).all() and (vectors(ids[0]) == expected[:1]).all()
    assert server.client.embeddings.create(model="embed", input=ids).usage.prompt_tokens == sum(map(len, ids))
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


def test_ids_that_may_be_another_tokenizers_are_refused(server):
    start, *inner, end = ids_of(server, "a much longer text")
    misspelled = [start, *ids_of(server, "qzqz")[2:-1], end]  # it opens with the middle of a word
    for ids in (inner, [start, *inner], [*inner, end], [start], [], misspelled):
        with pytest.raises(openai.BadRequestError, match=r"input\[1\].*check_embedding_ctx_length=False"):
            server.client.embeddings.create(model="embed", input=[[start, *inner, end], ids])


def test_a_decoder_embeds_its_own_ids_too(tmp_path):
    with serving(tiny_model(tmp_path, "qwen3", pooling_type=3, **{"tokenizer.ggml.add_eos_token": True})) as server:
        create, ids = server.client.embeddings.create, ids_of(server, "a cat")
        assert create(model="any", input=ids).data == create(model="any", input="a cat").data
        with pytest.raises(openai.BadRequestError, match="not recognisably"):
            create(model="any", input=ids[:-1])


def test_no_text_is_embedded_in_place_of_one_under_another_name(server):
    for route, name in (("/api/embeddings", "input"), ("/api/embed", "prompt"), ("/api/embed", "texts")):
        response, body = server.ask({"model": "embed", name: "a cat"}, route)
        assert response.status == 400 and json.loads(body)["error"].startswith(f"{name}: ")
    client = ollama.Client(server.url)
    assert client.embeddings("embed").embedding == []
    vectors = client.embed("embed", "a cat", options={"temperature": 0, "num_ctx": 8}).embeddings
    assert [client.embeddings("embed", "a cat").embedding] == vectors
    with pytest.raises(openai.BadRequestError, match="input_type"):
        server.client.embeddings.create(model="embed", input="a cat", extra_body={"input_type": "query"})


def test_half_an_emoji_fails_no_batch_of_texts(server):
    for route, field in (("/v1/embeddings", "input"), ("/v1/rerank", "documents")):
        more = {"model": "embed"} if field == "input" else {"model": "rank", "query": "cat"}
        cut, whole = (server.ask(more | {field: ["a", f"cat {half}"]}, route) for half in "\ud83c\ufffd")
        assert cut[0].status == 200 and cut[1] == whole[1]


def test_with_several_models_the_context_is_a_cap(paths, tmp_path):
    with serving(tiny_model(tmp_path, context=8192), paths[1], "-c", 4096) as server:
        client = ollama.Client(server.url)
        assert server.text(model="llama") and client.embed("embed", "a cat").embeddings
        assert [each.context_length for each in client.ps().models] == [4096, 512]


def test_a_model_that_cannot_run_is_refused_at_the_start(paths, tmp_path):
    broken = tiny_model(tmp_path, tensors={"output_norm.weight": None})
    with pytest.raises(AssertionError, match="output_norm"), serving(paths[0], broken):
        pass


@pytest.mark.parametrize("embeds", [False, True])
def test_the_memory_limit_counts_every_sequence_that_is_kept(paths, tmp_path, embeds):
    path = tiny_model(tmp_path, "qwen3", context=16384, **{"pooling_type": 3} if embeds else {})
    cache = ModelFile(read_gguf(tiny_model(paths[0].parent, "qwen3", context=16384)), None, None, "f16").memory()
    limit = (cache["total"] + 3 * cache["kv_cache"]) / 2**30
    for parallel, kept in ((1, "eq"), (5, "q")):
        with serving(path, paths[1], "--max-memory", limit, "--parallel", parallel) as server:
            client = ollama.Client(server.url)
            client.embed("embed", "a")
            if embeds:
                assert client.embed("qwen3", "a") and len(client.ps().models) == 2
            assert server.text(model="qwen3")
            loaded = client.ps().models
            assert "".join(each.model[0] for each in loaded) == kept
            assert loaded[-1].size >= parallel * cache["kv_cache"]


def test_reranking_is_pythons(server, paths):
    with minillm.load(paths[2], backend="cpu") as model:
        scores = model.rerank("cat", TEXTS)
    body = json.loads(server.ask({"model": "rank", "query": "cat", "documents": TEXTS, "top_n": 2}, "/v1/rerank")[1])
    assert body["results"] == [{"index": at, "relevance_score": scores[at]} for at in np.argsort(-scores)[:2]]
    ask = {"model": "rank", "query": "cat", "documents": TEXTS, "top_k": 1, "return_documents": True}
    (best,) = json.loads(server.ask(ask, "/v1/rerank")[1])["results"]
    assert best["document"] == {"text": TEXTS[np.argmax(scores)]}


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
    with serving(
        paths[0], *paths[1:], "-c", 64, "-np", 1, "--max-memory", (sum(sizes) - min(sizes) / 2) / 2**30
    ) as server:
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
    catalogue = Catalogue({"m": minillm.storage.cache_folder()}, lambda *_: service, lambda _: Footprint(0, 0), 1)
    catalogue.acquire("m")
    return TestClient(App(catalogue, PROTOCOLS, policy, Worker(policy.parallel)).router, "http://localhost")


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
