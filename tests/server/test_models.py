"""Several models in one server, embeddings among them, and the guards on every route."""

import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import ollama
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient

import minillm
from minillm.files.gguf import read_gguf
from minillm.runtime.model_file import ModelFile
from minillm.runtime.worker import Worker
from minillm.server import PROTOCOLS
from minillm.server.app import App
from minillm.server.catalogue import Catalogue
from minillm.server.errors import ApiError
from minillm.server.footprint import Footprint
from minillm.server.guards import Policy
from minillm.server.offers import Offer, called
from tests.models import ENCODERS, tiny_model
from tests.server.serving import CHAT, serving

RANKING = {"pooling_type": 4, "optional": [*ENCODERS["bert"][2], "cls.weight", "cls.output.weight"]}
TEXTS = ["a cat", "", "a much longer text about a dog"]
POSTS = [route for protocol in PROTOCOLS for route in protocol.answers]
GETS = [route.replace("{name:path}", "x") for protocol in PROTOCOLS for route in protocol.pages] + ["/metrics"]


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
        with pytest.raises(ollama.ResponseError, match=r"talk\.gguf, embed\.gguf") as refusal:
            ollama.Client(server.url).pull(name)
        assert refusal.value.status_code == 404
    assert b"several models fit" in server.ask({"model": "gguf"}, "/api/pull")[1]
    with pytest.raises(openai.BadRequestError, match="for embedding"):
        server.chat(model="embed")


def test_a_clients_default_name_means_the_only_model_for_the_job(server):
    assert server.chat(model="gpt-4o-mini").model == server.chat(model="").model == "talk.gguf"
    assert server.client.embeddings.create(model="text-embedding-3-small", input="a").model == "embed.gguf"
    assert ollama.Client(server.url).embed("nomic-embed-text", "a").model == "embed.gguf"
    assert "completion" in ollama.Client(server.url).show("llama3.2").capabilities
    ranked = server.ask({"model": "jina-reranker-v2", "query": "a", "documents": ["b"]}, "/v1/rerank")[1]
    assert json.loads(ranked)["model"] == "rank.gguf"


def test_with_two_models_for_a_job_a_default_name_means_neither(paths):
    catalogue = Catalogue({"a": paths[0], "b": paths[0], "c": paths[1]}, None, None, 0)
    assert catalogue.find("gpt-4o", "embedding").name == "c"
    with pytest.raises(ApiError, match="there is no model 'gpt-4o'"):
        catalogue.find("gpt-4o", "generation")


def test_a_download_that_is_not_converted_yet_has_its_purpose(tmp_path):
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 64, "hidden_size": 64}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64, "max_position_embeddings": 8}
    for name, purpose in (("README.md", "generation"), ("modules.json", "embedding")):
        (folder := tmp_path / purpose).mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        (folder / name).write_text("[]")
        assert Offer("m", None, None, checkpoint=folder).purpose == purpose


SERVED = [
    *("HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0", "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q8_0"),
    *("Llama-3.2-1B-Instruct-Q4_K_M.gguf", "ibm-granite/granite-4.0-350m", "gemma-3-1b-it.gguf"),
    *("Qwen3-14B.gguf", "Qwen3.5-4B.gguf", "Qwen3-VL-4B.gguf", "Qwen3-30B-A3B.gguf"),
]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *(("smollm2:135m", [0]), ("SmolLM2:1.7b-instruct-q8_0", [1]), ("smollm2:latest", [0, 1])),
        *(("llama3.2:1b", [2]), ("llama3.2", [2]), ("granite4:350m", [3]), ("gemma3:1b", [4])),
        *(("qwen3:14b", [5]), ("qwen3.5:4b", [6]), ("qwen3-vl:4b", [7]), ("qwen3:30b-a3b", [8])),
        ("hf.co/ibm-granite/granite-4.0-350m", [3]),
        *((name, []) for name in ("qwen3:4b", "qwen3:3b", "smollm2:360m", "smollm2:35m", "llama3:1b", "smollm:135m")),
        *((name, []) for name in ("smollm2:135m-instruct-q4_0", "llama3.2:7b", "?", "other/smollm2:135m")),
    ],
)
def test_ollamas_names_mean_the_models_that_are_present(name, expected):
    offers = [Offer(each, None, None) for each in SERVED]
    assert [offers.index(offer) for offer in called(name, offers)] == expected


def test_pulling_a_model_that_is_present_succeeds(server):
    client = ollama.Client(server.url)
    assert client.pull("talk:latest").status == "success"
    assert [part.status for part in client.pull("embed", stream=True)] == ["success"]


def test_only_ollama_cuts_a_long_text_unasked_and_the_log_says_so(paths):
    with serving(paths[1], "-c", 32) as server:
        client, long = ollama.Client(server.url), "a cat " * 99
        asked = server.client.embeddings.create(model="any", input=long, extra_body={"truncate": True}).data
        cut = client.embed("any", [long, "a"])
        assert np.float32(cut.embeddings[0]).tolist() == asked[0].embedding
        assert client.embeddings("any", long).embedding == cut.embeddings[0]
        with pytest.raises(ollama.ResponseError, match="the model takes 32"):
            client.embed("any", long, truncate=False)
        with pytest.raises(openai.BadRequestError, match="the model takes 32"):
            server.client.embeddings.create(model="any", input=long)
        assert client.embed("any", "a " * 29).prompt_eval_count == 32
    assert "cut 1 of 2 texts to 32 tokens" in server.errors and server.errors.count("cut ") == 3


def test_coheres_scores_lie_between_0_and_1(server, paths):
    def ranked(documents, **more):
        response, body = server.ask(
            {"model": "rerank-v3.5", "query": "cat", "documents": documents} | more, "/v2/rerank"
        )
        return json.loads(body)["results" if response.status == 200 else "message"]

    with minillm.load(paths[2], backend="cpu") as model:
        chances = 1 / (1 + np.exp(-model.rerank("cat", TEXTS)))
    expected = [{"index": at, "relevance_score": pytest.approx(chances[at])} for at in np.argsort(-chances)]
    assert ranked(TEXTS) == ranked(TEXTS, max_tokens_per_doc=4096, priority=1) == expected
    assert ranked(TEXTS, top_n=1) == expected[:1]
    long = ["a " * 3000]
    assert ranked(long, max_tokens_per_doc=2) == ranked(["a a"]) != ranked(long, max_tokens_per_doc=4096)
    assert ranked(long).startswith("documents[0] has")


def test_metrics_count_what_was_served(server):
    def samples():
        response, page = server.ask(None, "/metrics", "GET")
        assert response.headers["content-type"].startswith("text/plain; version=0.0.4")
        families = text_string_to_metric_families(page.decode())
        return Counter({(each.name, *each.labels.values()): each.value for one in families for each in one.samples})

    before = samples()
    usages = [server.chat(model="talk").usage for _ in range(2)]
    server.ask({}, "/a/secret")
    grown = (after := samples()) - before
    assert grown["minillm_requests_total", CHAT, "200"] == 2 and grown["minillm_requests_total", "other", "404"] == 1
    assert grown["minillm_prompt_tokens_total", "talk.gguf"] == 2 * usages[0].prompt_tokens
    assert grown["minillm_generated_tokens_total", "talk.gguf"] == 24
    cached = sum(usage.prompt_tokens_details.cached_tokens for usage in usages)
    assert grown["minillm_cached_tokens_total", "talk.gguf"] == cached > 0
    assert grown["minillm_request_seconds_count", "talk.gguf"] == 2 and "secret" not in str(after)
    sizes = {each.model: each.size for each in ollama.Client(server.url).ps().models}
    assert after["minillm_model_memory_bytes", "talk.gguf"] == sizes["talk.gguf"]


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
