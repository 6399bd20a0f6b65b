"""Images in each protocol's shape reach the model as they do from Python, and only as bytes."""

import base64
import json
import socket

import ollama
import pytest

import minillm
from minillm.runtime.vision import KEPT_BYTES
from tests.images.samples import noise, saved
from tests.images.seeing import seeing_model
from tests.models import tiny_model
from tests.server.serving import CHAT, serving
from tests.talk import LETTERS, user

PNG, OTHER = saved(noise()), saved(noise(16, 40, seed=1), "JPEG")
SEEDED = {"seed": 1, "logit_bias": LETTERS, "temperature": 2.0}
OPTIONS = SEEDED | {"num_predict": 24}
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}


def encoded(data):
    return base64.b64encode(data).decode()


def text(words, kind="text"):
    return {"type": kind, "text": words}


def image_url(data):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(data)}", "detail": "high"}}


def input_image(data):
    return {"type": "input_image", "image_url": image_url(data)["image_url"]["url"], "detail": "auto"}


def image_block(data):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded(data)}}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return seeing_model(tmp_path_factory.mktemp("seeing")), tiny_model(tmp_path_factory.mktemp("blind"), "qwen3")


@pytest.fixture(scope="module")
def server(paths):
    with serving(*paths) as server:
        yield server


@pytest.fixture(scope="module")
def python(paths):
    with minillm.load(paths[0], backend="cpu", threads=1) as model:
        yield lambda messages: str(model.chat(messages, max_tokens=24, **SEEDED))


@pytest.fixture(scope="module")
def ask(server, claude, llama):
    """The answer to messages, by the name of a protocol."""
    usual = {"model": "llama", "extra_body": SEEDED | {"max_tokens": 24}}
    return {
        "chat": lambda said: server.text(messages=said, **usual),
        "responses": lambda said, **more: server.client.responses.create(input=said, **usual, **more).output_text,
        "anthropic": lambda said: claude.messages.create(messages=said, max_tokens=24, **usual).content[0].text,
        "ollama": lambda said: llama.chat("llama", said, options=OPTIONS).message.content,
    }


def test_every_protocol_gives_pythons_answer(server, ask, python):
    expected = python([{"role": "user", "content": "a\nb", "images": [PNG, OTHER]}])
    assert expected != python([{"role": "user", "content": "a\nb", "images": [saved(noise(seed=2)), OTHER]}])
    assert ask["chat"](user([image_url(PNG), image_url(OTHER), text("a"), text("b")])) == expected
    assert ask["responses"](user([input_image(PNG), input_image(OTHER), text("a\nb", "input_text")])) == expected
    assert ask["anthropic"](user([image_block(PNG), image_block(OTHER), text("a"), text("b")])) == expected
    assert ask["ollama"]([{"role": "user", "content": "a\nb", "images": [PNG, OTHER]}]) == expected
    generate = ollama.Client(server.url).generate
    first = generate("llama", "a\nb", images=[PNG, OTHER], options=OPTIONS)
    assert first.response == expected and generate("llama", "and?", context=first.context, options=OPTIONS).response


def test_parts_keep_their_order_and_an_image_may_stand_alone(ask, python):
    expected = python(user([text("a"), {"type": "image", "image": PNG}, text("b")]))
    assert ask["chat"](user([text("a"), image_url(PNG), text("b")])) == expected
    assert ask["anthropic"](user([text("a"), image_block(PNG), text("b")])) == expected
    alone = [{"role": "user", "content": "", "images": [PNG]}]
    assert ask["ollama"](alone) == ask["chat"](user([image_url(PNG)])) == python(alone)


def test_an_image_in_a_tools_result(ask, python):
    calling = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    result = {"role": "tool", "tool_call_id": "1", "content": "here", "images": [PNG]}
    expected = python([*user("hi"), calling, result])
    assert expected != python([*user("hi"), calling, result | {"images": [saved(noise(seed=2))]}])
    assert ask["chat"]([*user("hi"), calling, {"role": "tool", "content": [image_url(PNG), text("here")]}]) == expected
    output = {"type": "function_call_output", "call_id": "1", "output": [input_image(PNG), text("here", "input_text")]}
    assert ask["responses"]([*user("hi"), {"type": "function_call", **CALL["function"]}, output]) == expected
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
    block = {"type": "tool_result", "tool_use_id": "1", "content": [image_block(PNG), text("here")]}
    assert ask["anthropic"]([*user("hi"), use, *user([block])]) == expected
    calls = [{"function": {"name": "look", "arguments": {}}}]
    assert ask["ollama"]([*user("hi"), calling | {"tool_calls": calls}, result]) == expected


def test_a_stored_response_keeps_its_image(server, ask, python):
    first = server.client.responses.create(
        model="llama", input=user([input_image(PNG)]), max_output_tokens=2, extra_body=SEEDED
    )
    earlier = [*user([{"type": "image", "image": PNG}]), {"role": "assistant", "content": first.output_text}]
    assert ask["responses"]("and?", previous_response_id=first.id) == python([*earlier, *user("and?")])


def refusal(server, route, fields, model="llama", status=400):
    response, body = server.ask({"model": model, **fields}, route)
    assert response.status == status, body
    return body.decode()


def test_a_url_or_a_path_is_refused_and_never_followed(server, tmp_path):
    (file := tmp_path / "photo.png").write_bytes(PNG)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for place in (f"http://127.0.0.1:{listener.getsockname()[1]}/photo.png", file.as_uri(), str(file)):
            for route, fields in (
                (CHAT, {"messages": user([{"type": "image_url", "image_url": {"url": place}}])}),
                ("/v1/responses", {"input": user([{"type": "input_image", "image_url": place}])}),
                ("/v1/messages", {"messages": user([{"type": "image", "source": {"type": "url", "url": place}}])}),
                ("/api/chat", {"messages": [{"role": "user", "content": "hi", "images": [place]}]}),
                ("/api/generate", {"prompt": "hi", "images": [place]}),
            ):
                assert "is a URL or a path" in refusal(server, route, fields)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_an_image_that_cannot_be_used_is_refused_by_name(server):
    assert "image 1 of message 1 needs a model that sees" in refusal(
        server, CHAT, {"messages": user([image_url(PNG)])}, "qwen3"
    )
    for route, fields, cause in (
        (
            CHAT,
            {"messages": user([image_url(PNG), image_url(OTHER[:-99])]), "stream": True},
            "image 2 of message 1 is a damaged",
        ),
        (CHAT, {"messages": user([{"type": "input_audio", "input_audio": {}}])}, "only text and images"),
        ("/v1/responses", {"input": user([{"type": "input_image", "file_id": "file_1"}])}, "needs its bytes"),
        ("/v1/messages", {"system": [image_block(PNG)], "messages": user("hi")}, "system: only text"),
        ("/api/generate", {"prompt": "hi", "raw": True, "images": [encoded(PNG)]}, "images: "),
    ):
        assert cause in refusal(server, route, fields)


def test_by_default_a_phones_photo_fits_and_as_much_text_does_not(server, ask):
    photo = OTHER + bytes(12 << 20)  # as a motion photo has its film
    assert ask["chat"](user([image_url(photo)])) == ask["chat"](user([image_url(OTHER)]))
    assert "text is over" in refusal(server, CHAT, {"messages": user("word " * 2**19)}, status=413)
    response, body = server.ask(None, headers={"content-length": str(33 << 20)})
    assert response.status == 413 and "--max-body" in json.loads(body)["error"]["message"]


def test_only_an_image_has_an_images_room(server):
    text, photo = "A" * (2 << 20), encoded(OTHER + bytes(3 << 20))
    url, source = f"data:image/jpeg;base64,{photo}", {"type": "base64", "data": photo}
    result = {"type": "tool_result", "content": [{"type": "image", "source": source}]}
    output = {"type": "function_call_output", "output": [{"type": "input_image", "image_url": url}]}
    for route, fields in (
        ("/v1/messages", {"messages": user([{"type": "image", "source": source}])}),
        ("/v1/messages", {"messages": user([result])}),
        ("/v1/responses", {"input": user(output["output"])}),
        ("/v1/responses", {"input": [output]}),
        ("/api/chat", {"messages": [{"role": "user", "images": [photo]}]}),
        ("/api/generate", {"images": [photo]}),
    ):
        assert server.ask(fields | {"model": "llama", "max_tokens": 1}, route)[0].status == 200, route
    for route, fields in (
        ("/tokenize", {"content": text}),
        ("/tokenize", {"content": "猫" * (1 << 20)}),
        ("/api/generate", {"prompt": text, "images": [photo]}),
        (CHAT, {"messages": user("hi"), "chat_template_kwargs": {"images": [photo]}}),
    ):
        assert "text is over" in refusal(server, route, fields, status=413)


def test_a_projector_is_a_capability_and_counts_as_memory(server, paths, tmp_path):
    def sees_and_size(server, name):
        client = ollama.Client(server.url)
        client.generate(name)
        (size,) = (each.size for each in client.ps().models if each.model.startswith(name))
        return "vision" in client.show(name).capabilities, size

    projector = paths[0].with_name(f"mmproj-{paths[0].name}")
    (moved := tmp_path / paths[0].name).write_bytes(paths[0].read_bytes())
    with serving(moved, "--mmproj", projector) as other:
        assert sees_and_size(other, "llama") == sees_and_size(server, "llama")
    (sees, size), (blind_sees, blind_size) = (sees_and_size(server, name) for name in ("llama", "qwen3"))
    assert sees and not blind_sees and size > KEPT_BYTES + projector.stat().st_size > blind_size
