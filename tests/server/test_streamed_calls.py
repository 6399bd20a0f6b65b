"""A call's arguments as they stream, and how a stream ends when they come to nothing, through the makers' clients."""

import json

import anthropic
import ollama
import openai
import pytest

from tests.models import tiny_model
from tests.server.serving import serving
from tests.talk import user

TEMPLATE = "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% endfor %}{# <tool_call> #}"
TWO_OF_ONE = {"type": "array", "items": {"const": "a"}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
FILE = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
ARGUMENTS = [{"text": 'a "line" of é\n' * 8}, {"text": "b"}]
CALLS = [f"<tool_call>\n{json.dumps({'name': 'write', 'arguments': each})}\n</tool_call>" for each in ARGUMENTS]
SAID = "One moment." + "\n".join(CALLS)
DOUBTFUL = CALLS[0].replace('"}}', '", "text": "b"}}')


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    path = tiny_model(tmp_path_factory.mktemp("model"), context=4096, **{"tokenizer.chat_template": TEMPLATE})
    with serving(path) as server:
        yield server


def saying(text):
    return {"grammar": f"start: {json.dumps(text)}"}


def chat(server, options, schema=FILE, **more):
    tools = [{"type": "function", "function": {"name": "write", "parameters": schema}}]
    ask = {"model": "any", "messages": user("hi"), "tools": tools, "extra_body": options, **more}
    return server.client.chat.completions, ask


def responses(server, options, schema=FILE, **more):
    tools = [{"type": "function", "name": "write", "parameters": schema}]
    return server.client.responses, {"model": "any", "input": "hi", "tools": tools, "extra_body": options, **more}


def messages(server, options, schema=FILE, **more):
    connection = anthropic.DefaultHttpxClient(transport=None)  # its own sets keep-alive options that Wine lacks
    client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0, http_client=connection)
    ask = {"model": "any", "messages": user("hi"), "max_tokens": 2000, "extra_body": options, **more}
    return client.messages, ask | {"tools": [{"name": "write", "input_schema": schema}]}


def argument_pieces(chunks):
    return [call.function.arguments for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]


def test_chat_completions_stream_arguments(server):
    api, ask = chat(server, saying(SAID))
    with api.stream(**ask) as stream:
        pieces = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
        (streamed,) = stream.get_final_completion().choices
    (whole,) = api.create(**ask).choices
    assert sum(piece.index == 0 for piece in pieces) > 3
    for choice in (streamed, whole):
        assert (choice.message.content, choice.finish_reason) == ("One moment.", "tool_calls")
        calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls]
        assert calls == [("write", json.dumps(each, ensure_ascii=False)) for each in ARGUMENTS]


def test_responses_stream_arguments(server):
    api, ask = responses(server, saying(SAID + "Done."))
    with api.stream(**ask) as stream:
        events = [*stream]
        _, *calls, after = stream.get_final_response().output
    assert [json.loads(call.arguments) for call in calls] == ARGUMENTS and after.content[0].text == "Done."
    own = [event for event in events if getattr(event, "output_index", None) == 1]
    kinds = ["output_item.added", *["function_call_arguments.delta"] * (len(own) - 3), "function_call_arguments.done"]
    assert [event.type.removeprefix("response.") for event in own] == [*kinds, "output_item.done"] and len(own) > 6
    assert "".join(event.delta for event in own[1:-2]) == own[-2].arguments == calls[0].arguments


def test_messages_stream_arguments(server):
    api, ask = messages(server, saying(SAID))
    with api.stream(**ask) as stream:
        pieces = [event for event in stream if event.type == "input_json"]
        message = stream.get_final_message()
    assert [block.input for block in message.content[1:]] == ARGUMENTS and len(pieces) > 3
    assert (message.content[0].text, message.stop_reason) == ("One moment.", "tool_use")


def test_a_cut_call_is_left_out_of_a_whole_answer(server):
    cut = saying(SAID) | {"max_tokens": 100}
    api, ask = chat(server, cut)
    (choice,) = api.create(**ask).choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == ("One moment.", None, "length")
    tools = ask["tools"]
    api, ask = responses(server, cut)
    assert [item.content[0].text for item in api.create(**ask).output] == ["One moment."]
    api, ask = messages(server, cut)
    assert [block.text for block in api.create(**ask).content] == ["One moment."]
    lines = ollama.Client(server.url).chat("any", user("hi"), tools=tools, options=cut, stream=True)
    assert "".join(line.message.content + str(line.message.tool_calls or "") for line in lines) == "One moment."


def test_a_cut_call_never_closes_in_a_stream(server):
    cut = saying(SAID) | {"max_tokens": 100}
    api, ask = chat(server, cut)
    chunks = [*api.create(**ask, stream=True)]
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "One moment."
    assert chunks[-1].choices[0].finish_reason == "length"
    with pytest.raises(json.JSONDecodeError, match="Unterminated string"):
        json.loads("".join(argument_pieces(chunks)))
    api, ask = responses(server, cut)
    *events, last = api.create(**ask, stream=True)
    assert (last.type, [item.type for item in last.response.output]) == ("response.incomplete", ["message"])
    assert {event.output_index for event in events if event.type.endswith(".done")} == {0}
    api, ask = messages(server, cut)
    *_, stop, delta, _ = api.create(**ask, stream=True)
    assert (stop.type, stop.index, delta.delta.stop_reason) == ("content_block_stop", 1, "max_tokens")


def test_a_cut_call_may_be_sent_back_but_a_malformed_one_may_not(server):
    def prompt_tokens(arguments):
        call = {"id": "1", "type": "function", "function": {"name": "write", "arguments": arguments}}
        past = [*user("hi"), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Invalid JSON"}]
        return server.chat(messages=past, max_tokens=0).usage.prompt_tokens

    assert prompt_tokens('{"text": "a li') == prompt_tokens('{"text": "a li"}') > prompt_tokens("{")
    for malformed in ('{"text": a', '{"text": "a"} b', "[1"):
        with pytest.raises(openai.BadRequestError, match="arguments"):
            prompt_tokens(malformed)


def fails_before_the_call_closes(server, cause, options, schema=FILE, forced=False):
    api, ask = chat(server, options, schema, tool_choice="required" if forced else "auto")
    chunks = []
    with pytest.raises(openai.APIError, match=cause):
        chunks.extend(api.create(**ask, stream=True))
    with pytest.raises(json.JSONDecodeError):
        json.loads("".join(argument_pieces(chunks)))
    api, ask = responses(server, options, schema, tool_choice="required" if forced else "auto")
    *events, last = api.create(**ask, stream=True)
    assert (last.type, last.response.output) == ("response.failed", []) and cause in last.response.error.message
    assert not any(event.type.endswith(".done") for event in events)
    api, ask = messages(server, options, schema, tool_choice={"type": "any" if forced else "auto"})
    events = []
    with pytest.raises(anthropic.APIStatusError, match=cause):
        events.extend(api.create(**ask, stream=True))
    assert "content_block_stop" not in {event.type for event in events}


def test_a_call_that_proves_doubtful_fails_its_stream_and_is_content_otherwise(server):
    fails_before_the_call_closes(server, "can be read in two ways", saying(DOUBTFUL))
    api, ask = chat(server, saying(DOUBTFUL))
    assert api.create(**ask).choices[0].message.content == DOUBTFUL


def test_a_miss_is_a_failure_in_every_protocol(server):
    schema, cause = {"properties": {"tags": TWO_OF_ONE}, "required": ["tags"]}, "breaks uniqueItems"
    fails_before_the_call_closes(server, cause, {"seed": 1}, schema, forced=True)
    api, ask = chat(server, {}, schema, tool_choice="required", parallel_tool_calls=False)
    with pytest.raises(openai.InternalServerError, match=f"write.*tags.*{cause}"):
        api.create(**ask)
    with pytest.raises(ollama.ResponseError, match=cause):
        ollama.Client(server.url).chat("any", user("hi"), format=schema)
