"""Each protocol, through its makers' own client."""

import json
from contextlib import closing

import anthropic
import jsonschema
import numpy as np
import ollama
import pytest

import minillm
from tests.models import tiny_model
from tests.server.serving import ENDLESS, serving
from tests.server.test_api import HERMES, TOOLS
from tests.talk import LETTERS, PERSON, user

SEEDED = {"seed": 1, "logit_bias": LETTERS}
SAID = '<think>\nhm</think>\n\nOne moment.<tool_call>\n{"name": "add_person", "arguments": {"age": 3}}\n</tool_call>'
SAYING = {"grammar": f"start: {json.dumps(SAID)}"}
FUNCTION = {"type": "function", **TOOLS[0]["function"]}
CLAUDE_TOOL = {"name": "add_person", "input_schema": PERSON}
INFILL = {f"tokenizer.ggml.fim_{name}_token_id": token for name, token in (("pre", 3), ("suf", 4), ("mid", 5))}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    keys = {"tokenizer.chat_template": "{{ documents[0] if documents }}" + HERMES, **INFILL}
    return tiny_model(tmp_path_factory.mktemp("model"), context=1_000_000, **keys)


@pytest.fixture(scope="module")
def server(path):
    with serving(path, "-c", 0, "--parallel", 1) as server:
        yield server


def post(server, route, **body):
    response, data = server.ask(body, route)
    assert response.status == 200, data
    return json.loads(data)


def test_every_protocol_gives_one_text_whole_and_streamed(server, claude, llama):
    text, usage = server.text(), server.chat().usage
    respond = {"model": "any", "input": "hi", "max_output_tokens": 12, "extra_body": SEEDED}
    response = server.client.responses.create(**respond)
    assert (response.output_text, response.status, response.usage.total_tokens) == (
        text,
        "incomplete",
        usage.total_tokens,
    )
    events = list(server.client.responses.create(**respond, stream=True))
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == text
    assert [event.sequence_number for event in events] == list(range(len(events)))

    ask = {"model": "any", "messages": user("hi"), "max_tokens": 12, "extra_body": SEEDED}
    with claude.messages.stream(**ask) as stream:
        assert "".join(stream.text_stream) == text
        for message in (stream.get_final_message(), claude.messages.create(**ask)):
            assert (message.content[0].text, message.stop_reason, message.usage.output_tokens) == (
                text,
                "max_tokens",
                12,
            )
            assert message.usage.input_tokens + message.usage.cache_read_input_tokens == usage.prompt_tokens
    assert claude.messages.count_tokens(model="any", messages=user("hi")).input_tokens == usage.prompt_tokens
    stopped = claude.messages.create(**ask, stop_sequences=[text[9:14]])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", text[9:14])

    options = SEEDED | {"num_predict": 12, "num_ctx": 2048}
    whole = llama.chat("any", user("hi"), options=options)
    assert (whole.message.content, whole.done_reason, whole.eval_count) == (text, "length", 12)
    assert "".join(part.message.content for part in llama.chat("any", user("hi"), options=options, stream=True)) == text
    *parts, last = llama.generate("any", "hi", options=options, stream=True)
    assert "".join(part.response for part in parts) == text and last.prompt_eval_count == usage.prompt_tokens


def test_responses_with_reasoning_and_a_round_of_tools(server):
    ask = {"model": "any", "input": user("hi"), "tools": [FUNCTION]}
    with server.client.responses.stream(**ask, extra_body=SAYING) as stream:
        streamed = stream.get_final_response()
    for response in (streamed, server.client.responses.create(**ask, extra_body=SAYING)):
        thought, _, call = response.output
        assert (thought.content[0].text, response.output_text, call.arguments) == ("hm", "One moment.", '{"age": 3}')
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "done"}
    again = server.client.responses.create(
        **ask | {"input": [*user("hi"), *response.output, result]}, max_output_tokens=0
    )
    past = {"role": "assistant", "content": "One moment.", "tool_calls": [{"function": call.to_dict()}]}
    same = server.chat(tools=TOOLS[:1], messages=[*user("hi"), past, {"role": "tool", "content": "done"}])
    assert again.usage.input_tokens == same.usage.prompt_tokens
    (forced,) = server.client.responses.create(**ask, tool_choice={"type": "function", "name": "add_person"}).output
    jsonschema.validate(json.loads(forced.arguments), PERSON)
    shaped = server.client.responses.create(
        model="any", input="hi", text={"format": {"type": "json_schema", "name": "n", "schema": PERSON}}
    )
    jsonschema.validate(json.loads(shaped.output_text), PERSON)


def test_anthropic_with_thinking_and_a_round_of_tools(claude):
    ask = {"model": "any", "messages": user("hi"), "max_tokens": 500, "tools": [CLAUDE_TOOL]}
    with claude.messages.stream(**ask, extra_body=SAYING) as stream:
        streamed = stream.get_final_message()
    for message in (streamed, claude.messages.create(**ask, extra_body=SAYING)):
        thought, text, call = message.content
        assert (thought.thinking, text.text, call.input, message.stop_reason) == (
            "hm",
            "One moment.",
            {"age": 3},
            "tool_use",
        )
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "done"}]}
    messages = [*user("hi"), {"role": "assistant", "content": message.content}, *user([result])]
    (forced,) = claude.messages.create(
        **ask | {"messages": messages}, tool_choice={"type": "any", "disable_parallel_tool_use": True}
    ).content
    jsonschema.validate(forced.input, PERSON)
    thinking = {"thinking": {"type": "enabled", "budget_tokens": 1024}, "max_tokens": 3, "extra_body": SEEDED}
    assert [block.type for block in claude.messages.create(**ask | thinking).content] == ["thinking"]
    with pytest.raises(anthropic.BadRequestError, match="an image needs its bytes") as refusal:
        claude.messages.create(**ask | {"messages": user([{"type": "image", "source": {}}])})
    assert refusal.value.body["error"]["type"] == "invalid_request_error"


def test_ollama_with_thinking_a_format_and_a_round_of_tools(llama, path):
    parts = [part.message for part in llama.chat("any", user("hi"), tools=TOOLS, options=SAYING, stream=True)]
    message = llama.chat("any", user("hi"), tools=TOOLS, options=SAYING).message
    assert (message.thinking, message.content, message.tool_calls[0].function.arguments) == (
        "hm",
        "One moment.",
        {"age": 3},
    )
    assert [call for part in parts for call in part.tool_calls or []] == message.tool_calls
    messages = [*user("hi"), message, {"role": "tool", "content": "done", "tool_name": "add_person"}]
    jsonschema.validate(json.loads(llama.chat("any", messages, format=PERSON).message.content), PERSON)
    assert llama.generate("any", "hi", think=True, options=SEEDED | {"num_predict": 3}).thinking
    assert [each.model for each in llama.list().models] == [each.model for each in llama.ps().models] == [path.name]
    shown = llama.show("any")
    assert shown.capabilities == ["completion", "insert", "tools", "thinking"] and shown.details.family == "llama"
    for refused in ({"images": [b"x"]}, {"options": {"mirostat": 2}}, {"keep_alive": "soon"}):
        with pytest.raises(ollama.ResponseError, match=r"image 1|mirostat|keep_alive"):
            llama.generate("any", "hi", **refused)


def test_tools_and_a_response_format_work_together(server):
    wanted = {
        "tools": TOOLS,
        "max_tokens": 300,
        "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": PERSON}},
    }
    assert server.chat(**wanted, logit_bias={3 + ord("<"): 100}).choices[0].message.tool_calls
    jsonschema.validate(json.loads(server.text(**wanted, logit_bias={3 + ord("<"): -100})), PERSON)


def test_echo_scores_the_prompt_as_python_does(server, path):
    with minillm.load(path, backend="cpu") as model:
        ids = model.tokenizer.encode("once upon a time", bos=True)
        logits = model.session().eval(ids, all_logits=True).astype(np.float64)
    expected = (logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)))[range(len(ids) - 1), ids[1:]]
    for count in (0, 1, 1):  # evaluations count back from the end, even where the answer ends at once
        (choice,) = post(
            server, "/completions", prompt=[ids], echo=True, logprobs=1, max_tokens=count, logit_bias={2: 100}
        )["choices"]
        scores = choice["logprobs"]["token_logprobs"]
        assert len(scores) == len(ids) + count and scores[0] is None and choice["text"].strip() == "once upon a time"
        assert scores[1 : len(ids)] == pytest.approx(expected, abs=1e-4)


def test_llama_servers_routes(server, llama):
    ids = post(server, "/tokenize", content="hi<|im_end|>")["tokens"]
    assert post(server, "/detokenize", tokens=ids)["content"] == " hi<|im_end|>"
    assert post(server, "/tokenize", content="é", with_pieces=True, add_special=True)["tokens"][-1]["piece"] == [0xA9]
    before, after = (post(server, "/tokenize", content=text)["tokens"] for text in ("def", "end"))
    expected = post(server, "/completions", prompt=[1, 3, *before, 4, *after, 5], max_tokens=6, **SEEDED)["choices"][0]
    ask = {"input_prefix": "def", "input_suffix": "end", "n_predict": 6, "cache_prompt": True, **SEEDED}
    filled = post(server, "/infill", **ask)
    assert (filled["content"], filled["stop_type"], filled["tokens_predicted"]) == (expected["text"], "limit", 6)
    events = [json.loads(event[6:]) for event in server.ask(ask | {"stream": True}, "/infill")[1].split(b"\n\n")[:-1]]
    assert "".join(event["content"] for event in events) == expected["text"] and events[-1]["stop"]
    assert llama.generate("any", "def", "end", options=SEEDED | {"num_predict": 6}).response == expected["text"]


def test_template_arguments_reach_the_template(server):
    usage = server.chat(extra_body={"chat_template_kwargs": {"documents": ["1" * 50]}}).usage
    assert usage.prompt_tokens >= server.chat().usage.prompt_tokens + 50


@pytest.mark.parametrize(
    ("route", "expected"),
    [("/v1/responses", b": keep-alive"), ("/v1/messages", b"event: ping"), ("/api/chat", b'{"model"')],
)
def test_a_stream_that_queues_is_kept_alive(server, route, expected):
    with closing(server.send(ENDLESS)):
        server.wait_for(running=1)
        body = {"input" if route == "/v1/responses" else "messages": user("hi"), "stream": True}
        with closing(server.send(body, route)) as waiting:
            assert waiting.getresponse().readline().startswith(expected)
    server.wait_for(running=0)


def test_the_log_has_a_line_a_request_and_each_unused_field_once(path):
    with serving(path) as server:
        for _ in range(2):
            server.chat(
                messages=user("a secret"), modalities=["text"], verbosity="low", extra_body={"cache_prompt": True}
            )
        server.ask({}, "/v1/%1b%0a")
    lines = server.errors.splitlines()
    assert [sum(name in line for line in lines) for name in ("modalities", "verbosity", "cache_prompt")] == [1, 1, 1]
    assert len(lines) == 6 and "secret" not in server.errors and "\x1b" not in server.errors
    assert all(part in lines[4] for part in ("POST /v1/chat/completions 200", "cached", "12 tokens", "tokens/s"))
