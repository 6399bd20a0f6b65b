"""An Ollama model is its weights and its other layers."""

import hashlib
import json
import pickle

import pytest

import minillm
from tests.arch.lora_cases import factors, projections, write_adapter
from tests.models import tiny_model
from tests.server.serving import serving
from tests.talk import LETTERS, PERSON, runtime_of, user

EXAMPLES = [{"role": "user", "content": "Up?"}, {"role": "assistant", "content": "Down."}]
NO_JINJA = {"tokenizer.chat_template": None}
CHATML = (
    "{{ if .System }}<|im_start|>system\n{{ .System }}<|im_end|>\n{{ end }}"
    "<|im_start|>user\n{{ .Prompt }}<|im_end|>\n<|im_start|>assistant\n{{ .Response }}<|im_end|>\n"
)
GREEDY = {"temperature": 0, "max_tokens": 12, "logit_bias": LETTERS}


@pytest.fixture
def create(tmp_path, monkeypatch):
    """As `ollama create` lays a model out."""
    folder = tmp_path / "ollama"
    (folder / "blobs").mkdir(parents=True)
    monkeypatch.setenv("OLLAMA_MODELS", str(folder))

    def layer(kind, value):
        data = value.read_bytes() if hasattr(value, "read_bytes") else value
        data = data if isinstance(data, bytes) else (data if isinstance(data, str) else json.dumps(data)).encode()
        digest = hashlib.sha256(data).hexdigest()
        (folder / "blobs" / f"sha256-{digest}").write_bytes(data)
        return {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}

    def make(name, config=(), **layers):
        path = folder / "manifests" / "registry.ollama.ai" / (name if "/" in name else f"library/{name}") / "latest"
        path.parent.mkdir(parents=True)
        layers = [layer(*each) for each in layers.items()]
        path.write_text(json.dumps({"config": layer("config", dict(config)), "layers": layers}))

    return make


def load(name, **keywords):
    return minillm.load(name, backend="cpu", threads=1, **keywords)


def chatml(*turns):
    written = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns)
    return written + "<|im_start|>assistant\n"


def test_the_system_message_and_examples_open_a_conversation(create, command, tmp_path):
    model = tiny_model(tmp_path)
    create("plain", model=model)
    create("me/pirate", model=model, system="Arr.", messages=EXAMPLES)
    rest = [("user", "Up?"), ("assistant", "Down."), ("user", "Hi")]

    def prompt(*arguments):
        return command("run", *arguments, "-p", "Hi", "--print-prompt", "--backend", "cpu").out

    assert prompt("pirate") == prompt("ollama://me/pirate:latest") == chatml(("system", "Arr."), *rest)
    assert prompt("pirate", "--system", "Be brief.") == chatml(("system", "Be brief."), *rest)
    assert prompt("plain") == chatml(("user", "Hi"))
    assert prompt("pirate", "--raw") == "Hi"
    spelled_out = load(model).chat([{"role": "system", "content": "Arr."}, *EXAMPLES, *user("Hi")], **GREEDY)
    answer = pickle.loads(pickle.dumps(load("pirate"))).chat(user("Hi"), **GREEDY)
    assert (answer.message(), answer.prompt_tokens) == (spelled_out.message(), spelled_out.prompt_tokens)


@pytest.mark.parametrize("named", [(None,), ("plain", "pirate")])
def test_the_server_tells_apart_models_that_share_their_weights(create, tmp_path, named):
    model = tiny_model(tmp_path)
    create("plain", model=model)
    create("pirate", model=model, system="Arr.")
    spelled_out = [{"role": "system", "content": "Arr."}, *user("Hi")]
    with serving(*named) as server:
        asked = (("pirate", user("Hi")), ("plain", spelled_out), ("plain", user("Hi")))
        layered, same, bare = (server.chat(model=name, messages=each).usage.prompt_tokens for name, each in asked)
    assert layered == same > bare


def test_parameters_are_defaults_that_a_request_may_change(create, tmp_path):
    model = tiny_model(tmp_path, **{"general.sampling.temp": 1.5, "general.sampling.top_k": 7})
    whole = "".join(load(model).generate("a", **GREEDY))
    parameters = {"temperature": 0, "num_predict": 12, "num_ctx": 256, "stop": [whole[-2:]], "num_gpu": 99}
    create("tuned", model=model, params=parameters)
    create("long", model=model, params={"num_ctx": 4096, "num_predict": -2})
    tuned = load("tuned")
    assert (runtime_of(tuned).defaults.temperature, runtime_of(tuned).defaults.top_k) == (0, 7)
    assert [each.context for each in (tuned, load("tuned", context=64), load("long"))] == [256, 64, 512]
    assert "".join(tuned.generate("a", logit_bias=LETTERS)) == whole.partition(whole[-2:])[0]
    assert "".join(tuned.generate("a", logit_bias=LETTERS, stop="never")) == whole


def test_its_stop_strings_do_not_cut_structured_output(create, tmp_path):
    create("tuned", model=tiny_model(tmp_path), params={"stop": ['"']})
    assert "name" in json.loads(load("tuned").chat(user("Hi"), json_schema=PERSON, seed=1).message()["content"])


def test_its_adapter_is_applied(create, tmp_path):
    model = tiny_model(tmp_path)
    adapter = write_adapter(tmp_path / "adapter.gguf", factors(projections(model), 4))
    create("adapted", model=model, adapter=adapter)
    models = load("adapted"), load(model, lora=adapter), load(model)
    layered, same, bare = ("".join(each.generate("a", **GREEDY)) for each in models)
    assert layered == same != bare


@pytest.mark.parametrize(
    ("go", "expected"),
    [
        (CHATML, chatml(("system", "Arr."), ("user", "Hi"))),
        (
            "{{- range .Messages }}<|start_header_id|>{{ .Role }}<|end_header_id|>\n\n{{ .Content }}<|eot_id|>\n"
            "{{- end }}<|start_header_id|>assistant<|end_header_id|>\n\n",
            "<|start_header_id|>system<|end_header_id|>\n\nArr.<|eot_id|><|start_header_id|>user<|end_header_id|>\n\n"
            "Hi<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
        ),
        (
            "<|system|>\n{{ .System }}</s>\n<|user|>\n{{ .Prompt }}</s>\n<|assistant|>\n",
            "<|system|>\nArr.</s>\n<|user|>\nHi</s>\n<|assistant|>\n",
        ),
    ],
)
def test_a_go_template_of_a_known_format_is_followed(create, command, tmp_path, go, expected):
    create("old", model=tiny_model(tmp_path, **NO_JINJA), template=go, system="Arr.")
    assert command("run", "old", "-p", "Hi", "--print-prompt", "--backend", "cpu").out == expected


@pytest.mark.parametrize(
    "layers",
    [
        {"template": "### User:\n{{ .Prompt }}\n\n### Response:\n"},
        {"template": CHATML.replace("{{ .Prompt }}", "In French: {{ .Prompt }}")},
        {"template": CHATML.replace("{{ .Prompt }}", '{{ printf "In French: %s" .Prompt }}')},
        {"template": "{{ .Prompt }}", "config": {"renderer": "qwen3-coder"}},
        {"system": "Arr."},
    ],
)
def test_any_other_is_refused_with_the_ways_out(create, command, tmp_path, layers):
    create("old", model=tiny_model(tmp_path, **NO_JINJA), **layers)
    run = ("run", "old", "-p", "Hi", "--backend", "cpu", "--print-prompt")
    refusal = command(*run, status=1).err
    assert "--chat-template-file" in refusal and "--raw" in refusal
    assert "Ollama's own" in command("inspect", "old").out
    (tmp_path / "own.jinja").write_text("Q: {{ messages[-1].content }}")
    assert command(*run, "--raw").out == "Hi"
    assert command(*run, "--chat-template-file", tmp_path / "own.jinja").out.endswith("Hi")


def test_a_base_model_still_continues_text(create, command, tmp_path):
    create("base", model=tiny_model(tmp_path, **NO_JINJA), template="{{ .Prompt }}")
    assert command("run", "base", "-p", "Hi", "--print-prompt", "--backend", "cpu").out == "Hi"


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ({"params": "{"}, "damaged layer"),
        ({"params": {"stop": "one"}}, "damaged layer"),
        ({"messages": [{"role": "user", "content": 1}]}, "damaged layer"),
        ({"params": {"temperature": "hot"}}, "temperature must be"),
        ({"params": {"typical_p": 0.5}}, "typical_p"),
    ],
)
def test_a_layer_that_cannot_be_followed_is_refused(create, tmp_path, layers, cause):
    create("odd", model=tiny_model(tmp_path), **layers)
    with pytest.raises(minillm.ModelError, match=cause):
        load("odd")
