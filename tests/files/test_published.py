"""A conversion keeps what its publisher put beside the weights: sampling values, templates, prompts and widths."""

import json
from dataclasses import replace

import numpy as np
import pytest

import minillm
from minillm.arch import build_program, read_spec
from minillm.backends import bind
from minillm.backends.spans import Span
from minillm.commands import main
from minillm.convert import model as convert
from minillm.files.gguf import read_gguf
from minillm.hub import conversions, sources
from minillm.hub.contents import SETTINGS_FILES, TEMPLATE_FILES
from minillm.hub.library import find
from minillm.hub.removal import delete, files_of
from minillm.hub.sources import resolve
from minillm.measure.summary import summarise
from minillm.runtime.settings import Settings, file_settings
from minillm.text.framing import Framer
from tests.files.checkpoints import RECORDED, write_model
from tests.files.samples import CONFIG, checkpoint, write_json
from tests.files.test_hub import COMMIT, Handler, hub  # noqa: F401
from tests.models import ENCODERS, tiny_model

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TRANSFORMERS = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}  # its defaults
TOOL_USE = "additional_chat_templates/tool_use.jinja"


def sampled(folder, stated):
    write_json(checkpoint(folder) / "generation_config.json", stated)
    return folder


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({"eos_token_id": 259}, {}),
        ({"do_sample": True}, TRANSFORMERS),
        ({"do_sample": True, "temperature": 0.125, "top_p": None}, TRANSFORMERS | {"temperature": 0.125}),
        ({"temperature": 2, "top_k": -1, "min_p": 0.25}, TRANSFORMERS | {"temperature": 2, "top_k": 0, "min_p": 0.25}),
        ({"do_sample": False, "temperature": 0.5, "num_beams": 1}, TRANSFORMERS | {"temperature": 0}),
        ({"repetition_penalty": 1.25}, {"repeat_penalty": 1.25, "repeat_last_n": CONFIG["max_position_embeddings"]}),
    ],
)
def test_sampling_values_mean_what_they_do_in_transformers(tmp_path, stated, expected):
    assert file_settings(read_gguf(resolve(sampled(tmp_path / "m", stated))).metadata) == Settings(**expected)


def test_a_greedy_model_is_greedy_and_never_writes_a_suppressed_token(tmp_path):
    def tokens(stated, **options):
        with minillm.load(sampled(tmp_path / str(len(stated)), stated), backend="reference") as model:
            list(generation := model.generate("he", max_tokens=8, seed=1, **options))
            return generation.tokens

    likeliest = tokens({}, temperature=0)
    assert tokens({"do_sample": False}) == likeliest != tokens({})
    assert likeliest[0] not in tokens({"do_sample": False, "suppress_tokens": likeliest[:1]})


def test_a_way_of_sampling_that_minillm_lacks_is_refused(tmp_path):
    folder = sampled(tmp_path / "m", {"no_repeat_ngram_size": 3})
    with pytest.raises(minillm.MinillmError, match=r"no_repeat_ngram_size.*--temp"):
        minillm.load(folder, backend="reference").generate("he")
    assert "no_repeat_ngram_size" in summarise(read_gguf(resolve(folder)))["notes"][0]


@pytest.mark.parametrize("key", ["do_sample", "temperature", "top_k", "repetition_penalty", "suppress_tokens"])
def test_a_malformed_sampling_value_is_refused(tmp_path, key):
    with pytest.raises(minillm.ModelError):
        resolve(sampled(tmp_path / "m", {key: "hot"}))


def test_a_changed_template_is_converted_again(tmp_path):
    path = checkpoint(tmp_path / "m") / "additional_chat_templates" / "own.jinja"
    path.parent.mkdir()
    for text in ("one", "another"):
        path.write_text(text)
        metadata = read_gguf(resolve(tmp_path / "m")).metadata
        assert metadata["tokenizer.chat_template.own"] == text
        assert metadata["tokenizer.chat_template"] == "{{ messages[0].content }}"


@pytest.fixture
def offered(hub, tmp_path, monkeypatch):  # noqa: F811
    hub.offer_folder(sampled(tmp_path / "source", {"temperature": 0.125}))
    hub.offer("chat_template.jinja", TOOL_USE)
    answer = Handler.do_GET

    def by_revision_too(handler):
        handler.path = handler.path.replace(f"/resolve/{COMMIT}/", "/resolve/main/")
        if (name := handler.path.partition("/resolve/main/")[2]) and name not in hub.files:
            return handler.answer(404, b"{}", {"X-Error-Code": "EntryNotFound"})
        return answer(handler)

    for method in ("do_GET", "do_HEAD"):
        monkeypatch.setattr(Handler, method, by_revision_too)
    return hub


@pytest.fixture
def earlier(offered, monkeypatch):
    """What revision 1 of the conversion downloaded and cached."""
    with monkeypatch.context() as patch:
        patch.setattr(conversions, "_REVISION", 1)
        patch.setattr(convert, "sampling_keys", lambda *_: {})
        patch.setattr(sources, "SETTINGS_FILES", [name for name in SETTINGS_FILES if name not in TEMPLATE_FILES])
        path = resolve("user/repo")
    assert published(path) == (None, None)
    return path


def published(path):
    metadata = read_gguf(path).metadata
    return metadata.get("general.sampling.temp"), metadata.get("tokenizer.chat_template.tool_use")


def test_further_templates_are_downloaded(offered):
    assert published(resolve("user/repo")) == (0.125, TOOL_USE)


def test_an_earlier_conversion_is_made_again_once(offered, earlier):
    assert published(resolve("user/repo")) == (0.125, TOOL_USE)
    offered.requests.clear()
    written = earlier.stat().st_mtime_ns
    assert resolve("user/repo") == earlier
    assert (earlier.stat().st_mtime_ns, offered.requests) == (written, [])


def test_it_is_made_again_without_the_hub(offered, earlier):
    offered.refusal = (403, "")
    assert published(resolve("user/repo"))[0] == 0.125


def test_an_earlier_conversion_outlives_its_download_and_a_pull_renews_it(offered, earlier):
    delete(files_of([find("user/repo")], download_only=True))
    offered.requests.clear()
    assert resolve("user/repo") == resolve("repo") == earlier
    assert not offered.requests
    assert published(resolve("user/repo", update=True)) == (0.125, TOOL_USE)


def test_a_conversion_that_fails_leaves_the_earlier_one_its_name(offered, earlier, monkeypatch):
    monkeypatch.setattr(convert, "write_gguf", lambda *_: int("a full disk"))
    with pytest.raises(minillm.ModelError):
        resolve("user/repo")
    assert find("user/repo").files == (earlier,)


def embedder(folder, prompt=None, pooling=None, **stated):
    write_model(folder, json.loads(RECORDED.read_text())["bert"])
    steps = {"Transformer": "", "Pooling": "1_Pooling"}
    write_json(folder / "modules.json", [{"type": f"models.{kind}", "path": path} for kind, path in steps.items()])
    (folder / "1_Pooling").mkdir()
    write_json(folder / "1_Pooling" / "config.json", {"pooling_mode": "mean"} | (pooling or {}))
    prompts = {"prompts": {"query": prompt, "document": "other: "}, "default_prompt_name": prompt and "query"}
    write_json(folder / "config_sentence_transformers.json", prompts | stated)
    return folder


def load(folder, *arguments, **stated):
    return minillm.load(embedder(folder, *arguments, **stated), backend="reference")


@pytest.mark.parametrize("prompt", ["query: ", "h", "a<|turn|>b: "])
def test_the_default_prompt_goes_before_each_text(tmp_path, prompt):
    with load(tmp_path / "plain") as plain, load(tmp_path / "prompted", prompt) as model:
        ids = plain.tokenizer.encode(prompt + "e he", special=True)
        whole = Framer(plain.tokenizer, read_gguf(resolve(tmp_path / "plain")).metadata).text("").tokens
        expected = plain.embed([[*whole[:-1], *ids, *whole[-1:]]])
        np.testing.assert_array_equal(model.embed(["e he"]), expected)
        assert not np.array_equal(plain.embed(["e he"]), expected)
        with pytest.raises(minillm.InputError):
            model.embed([None])


@pytest.mark.parametrize("pooling", [{}, {"include_prompt": False}])
def test_a_named_prompt_acts_as_a_default_one_would(tmp_path, pooling, capsys):
    prompts = {"query": "he h", "document": "other: ", "none": ""}
    with (
        load(tmp_path / "plain") as plain,
        load(tmp_path / "default", "he h", pooling) as default,
        load(tmp_path / "named", None, pooling, prompts=prompts) as named,
        load(tmp_path / "both", None, pooling, prompts=prompts, default_prompt_name="document") as both,
    ):
        for model in (named, both):
            np.testing.assert_array_equal(model.embed(["e he"], prompt="query"), default.embed(["e he"]))
        np.testing.assert_array_equal(named.embed("e he"), plain.embed("e he"))
        np.testing.assert_array_equal(both.embed("e he", prompt="none"), plain.embed("e he"))
        assert not np.array_equal(default.embed("e he"), plain.embed("e he"))
        with pytest.raises(
            minillm.InputError, match="no prompt named 'passage'; its prompts are query, document, none"
        ):
            named.embed("he", prompt="passage")
        with pytest.raises(minillm.InputError, match=r"texts\[0\]: a prompt can be put only before a string"):
            named.embed([[257]], prompt="query")
    with pytest.raises(SystemExit, match="0"):
        main(["embed", str(tmp_path / "named"), "--backend", "cpu", "--prompt", "query", "e he"])
    expected = minillm.load(tmp_path / "default", backend="cpu").embed("e he")
    np.testing.assert_array_equal(np.float32(json.loads(capsys.readouterr().out)), expected)


def test_a_rerankers_prompt_goes_before_the_query(tmp_path):
    def scores(query, **keys):
        with minillm.load(reranker(tmp_path / query, "cls.weight", **keys), backend="reference") as model:
            return model.rerank(query, ["a cat", "a car"]).tolist()

    assert scores("pets", default_prompt="find ") == scores("find pets") != scores("find")


@pytest.mark.parametrize(("stated", "width"), [(24, 24), (1000, 64)])
def test_truncate_dim_is_the_default_for_dimensions(tmp_path, stated, width):
    with load(tmp_path / "plain") as plain, load(tmp_path / "cut", truncate_dim=stated) as model:
        np.testing.assert_array_equal(model.embed(["he"]), plain.embed(["he"], dimensions=width))
        np.testing.assert_array_equal(model.embed(["he"], dimensions=40), plain.embed(["he"], dimensions=40))


@pytest.mark.parametrize("mode", ["mean", "cls"])
def test_the_pooling_can_leave_out_the_prompt(tmp_path, mode):
    folder = embedder(tmp_path / "m", "he he", {"include_prompt": False, "pooling_mode": mode})
    file = read_gguf(resolve(folder))
    tokens = Framer(minillm.Tokenizer(file.metadata), file.metadata).text(" he").tokens
    spec = read_spec(file)
    engine = bind(build_program(replace(spec, pooling=replace(spec.pooling, kind="first")), file), 64, "reference")[1]
    rows = np.vstack([engine.step([Span(engine.new_state(), 0, tokens, count)]) for count in (2, 1)])
    assert tokens[-2] == 257  # the text is one token, before the closing one
    with minillm.load(folder, backend="reference") as model:
        expected = rows.mean(axis=0) if mode == "mean" else rows[0]
        np.testing.assert_allclose(model.embed([" he"], normalize=False)[0], expected, atol=1e-6)


@pytest.mark.parametrize(("prompt", "mode"), [(None, "mean"), ("he", "lasttoken")])
def test_include_prompt_is_harmless_where_it_leaves_nothing_out(tmp_path, prompt, mode):
    with load(tmp_path / "m", prompt, {"include_prompt": False, "pooling_mode": mode}) as model:
        assert model.embed(["he"]).shape == (1, 64)


def test_an_embedder_that_reads_through_a_chat_template_is_refused(tmp_path):
    write_json(embedder(tmp_path / "m") / "sentence_bert_config.json", {"modality_config": {"text": {}, "message": {}}})
    with pytest.raises(minillm.ModelError, match="chat template"):
        resolve(tmp_path / "m")


def reranker(folder, *optional, **keys):
    folder.mkdir()
    return tiny_model(folder, "bert", pooling_type=4, optional=[*ENCODERS["bert"][2], *optional], **keys)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (reranker, "no pooler"),
        (lambda folder: tiny_model(folder.parent, tensors={"blk.0.novel.weight": np.ones(4)}), "blk.0.novel.weight"),
    ],
)
def test_a_file_that_is_refused_is_still_described(tmp_path, write, cause):
    with pytest.raises(minillm.ModelError, match=cause):
        minillm.load(path := write(tmp_path / "m"), backend="reference")
    facts = summarise(read_gguf(path))
    assert (facts["runnable"], bool(facts["tensors"])) == (False, True)
    assert cause in facts["problems"][0]


def test_a_temperature_of_the_callers_replaces_a_way_of_sampling_that_minillm_lacks(tmp_path):
    with minillm.load(sampled(tmp_path / "m", {"num_beams": 4}), backend="reference") as model:
        list(generation := model.generate("he", max_tokens=1, temperature=0))
        assert generation.finish_reason
