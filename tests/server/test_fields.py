"""A field that bears on the answer is honoured or refused by name, and the clients' ordinary extras pass."""

import json
import subprocess

import anthropic
import ollama
import pytest

from tests.models import tiny_model
from tests.server.serving import CHAT, serving
from tests.server.test_api import HERMES, TOOLS
from tests.server.test_protocols import CLAUDE_TOOL, FUNCTION, INFILL, SEEDED
from tests.talk import MINILLM, user

COMPLETE, RESPOND, CLAUDE, LLAMA = "/v1/completions", "/v1/responses", "/v1/messages", "/api/chat"
GENERATE = "/api/generate"
CONVERSATIONS = {CHAT: "messages", RESPOND: "input", CLAUDE: "messages", LLAMA: "messages"}
QUESTIONS = {route: {field: user("hi")} for route, field in CONVERSATIONS.items()}
QUESTIONS |= {COMPLETE: {"prompt": "hi"}, GENERATE: {"prompt": "hi"}}
SEVEN = {"const": 7}
NESTED = {"type": "json_schema", "json_schema": {"name": "n", "schema": SEVEN}}
FLAT = {"type": "json_schema", "schema": SEVEN}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), context=4096, **{"tokenizer.chat_template": HERMES}, **INFILL)


@pytest.fixture(scope="module")
def server(path):
    with serving(path) as server:
        yield server


def ask(server, route, fields):
    response, body = server.ask(QUESTIONS[route] | SEEDED | {"max_tokens": 4, "stream": False} | fields, route)
    return response.status, json.loads(body)


def refusal(server, route, fields):
    status, body = ask(server, route, fields)
    assert status == 400, body
    return body["error"] if isinstance(body["error"], str) else body["error"]["message"]


def answer(server, route, fields):
    """Its text, and the length of its prompt."""
    status, body = ask(server, route, fields)
    assert status == 200, body
    match body:
        case {"choices": [choice], "usage": usage}:
            return choice.get("text") or choice["message"]["content"], usage["prompt_tokens"]
        case {"output": [item], "usage": usage}:
            return item["content"][0]["text"], usage["input_tokens"]
        case {"content": [block], "usage": usage}:
            return block["text"], usage["input_tokens"] + usage["cache_read_input_tokens"]
    return body.get("response") or body["message"]["content"], body["prompt_eval_count"]


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        *((route, {"system": "be kind"}, "system: ") for route in (CHAT, COMPLETE, RESPOND, LLAMA)),
        *((route, {"response_format": NESTED}, "response_format: ") for route in (RESPOND, CLAUDE, LLAMA, GENERATE)),
        *((route, {"temprature": 0}, 'did you mean "temperature"') for route in QUESTIONS),
        *((route, {"maxTokens": 2}, 'did you mean "max_tokens"') for route in QUESTIONS),
        *((route, {"system_prompt": "be kind"}, "system_prompt: ") for route in QUESTIONS),
        (CHAT, {"system": "be kind"}, 'use a first message with the role "system"'),
        (CHAT, {"prompt": "and this"}, "prompt: "),
        (CHAT, {"think": False}, "use reasoning_effort"),
        (CHAT, {"options": {"temperature": 0}}, "options: "),
        (CHAT, {"response_format": {"properties": {}}}, "response_format: give one schema"),
        (CHAT, {"response_format": NESTED, "json_schema": {"const": 8}}, "two formats"),
        (CHAT, {"tools": [{"type": "function", "function": CLAUDE_TOOL}]}, "tools.0.function.input_schema: "),
        (CHAT, {"tools": [TOOLS[0] | {"strict": True}]}, "tools.0.strict: "),
        (CHAT, {"messages": [{"role": "user", "content": "hi", "images": ["eA=="]}]}, "messages.0.images: "),
        (CHAT, {"chat_template_kwargs": {"documents": ["a"]}}, "chat_template_kwargs.documents: "),
        (CHAT, {f"field{number}": 1 for number in range(5000)}, "over 256 fields"),
        (COMPLETE, {"tools": TOOLS}, "tools: "),
        (RESPOND, {"text": {"format": {"type": "json_schema"}}}, "text.format: give one schema"),
        (RESPOND, {"include": ["message.output_text.logprobs"]}, "include.0: "),
        (RESPOND, {"input": [{"content": "hi"}]}, "role"),
        (RESPOND, {"input": [{"type": "function_call_output", "content": "4"}]}, 'give the text as "output"'),
        (RESPOND, {"n": 2}, "n: "),
        (CLAUDE, {"tools": [TOOLS[0]["function"]]}, "tools.0.parameters: "),
        (CLAUDE, {"messages": user([{"type": "text", "content": "hi"}])}, "text: Field required"),
        (CLAUDE, {"messages": user([{"type": "tool_result", "text": "4"}])}, 'give the text as "content"'),
        (CLAUDE, {"messages": user([{"type": "tool_use", "name": "ping"}])}, "only the assistant's"),
        (LLAMA, {"tool_choice": "required", "tools": TOOLS}, "tool_choice: "),
        (LLAMA, {"options": {"system": "be kind"}}, "options.system: "),
        (LLAMA, {"messages": None, "prompt": "hi"}, "prompt: "),
        (GENERATE, {"prompt": None, "question": "hi"}, "question: "),
        (GENERATE, {"raw": True, "system": "be kind"}, "system: "),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, route, fields, cause):
    assert cause in refusal(server, route, fields)


@pytest.mark.parametrize("route", CONVERSATIONS)
@pytest.mark.parametrize("role", ["user", "system", "assistant"])
@pytest.mark.parametrize("fields", [{"text": "hi"}, {"parts": [{"text": "hi"}]}, {"content": "", "question": "hi"}])
def test_a_message_with_its_text_under_another_name_is_refused(server, route, role, fields):
    assert "content" in refusal(server, route, {CONVERSATIONS[route]: [{"role": role, **fields}, *user("hi")]})


@pytest.mark.parametrize("route", CONVERSATIONS)
def test_the_users_message_needs_content(server, route):
    for content in (None, []):
        assert 'has no "content"' in refusal(server, route, {CONVERSATIONS[route]: user(content)})


def test_a_schema_is_read_in_either_place(server):
    for form in (NESTED, FLAT, {"schema": SEVEN}):
        assert answer(server, CHAT, {"response_format": form})[0] == "7"
        assert answer(server, RESPOND, {"text": {"format": form}})[0] == "7"
        assert answer(server, CLAUDE, {"output_config": {"format": form}})[0] == "7"


@pytest.mark.parametrize("route", QUESTIONS)
def test_each_protocols_name_for_the_token_limit_works_in_all(server, route):
    names = ("max_tokens", "max_completion_tokens", "max_output_tokens", "num_predict", "n_predict")
    (short,) = {answer(server, route, {"max_tokens": None} | {name: 2})[0] for name in names}
    assert short != (longer := answer(server, route, {})[0]) and longer.startswith(short)


def test_small_fields_that_reach_the_prompt(server):
    def result(**fields):
        return answer(server, CLAUDE, {"messages": user([{"type": "tool_result", **fields}])})

    assert result(content="no", is_error=True) == result(content="Error: no") != result(content="no")
    assert answer(server, GENERATE, {"prompt": "", "suffix": "end"})[0]


@pytest.mark.parametrize("route", QUESTIONS)
def test_labels_hints_and_defaults_change_nothing(server, route):
    labels = {"user": "ada", "metadata": {"a": "b"}, "store": False, "service_tier": "auto", "session_id": "1"}
    defaults = {"n": 1, "tools": [], "system": "", "tool_choice": None, "parallel_tool_calls": True, "logprobs": None}
    hints = {"cache_prompt": True, "prompt_cache_key": "k", "keep_alive": -1, "response_format": {"type": "text"}}
    assert answer(server, route, labels | defaults | hints) == answer(server, route, {})


def test_what_the_makers_clients_send_in_a_round_of_tools(server):
    call = {"id": "1", "type": "function", "function": {"name": "add_person", "arguments": '{"age": 3}'}}
    answers = set()
    for content in (None, "", []):
        past = {"role": "assistant", "content": content, "tool_calls": [call], "refusal": None, "annotations": []}
        past |= {"provider_specific_fields": {"refusal": None}}
        answers.add(server.text(messages=[*user("hi"), past, {"role": "tool", "tool_call_id": "1", "content": ""}]))
    (expected,) = answers

    items = [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "hi"}]},
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "x"},
        {"type": "function_call", "id": "fc_1", "call_id": "1", "status": "completed", **call["function"]},
        {"type": "function_call_output", "call_id": "1", "output": ""},
    ]
    respond = {"model": "any", "input": items, "max_output_tokens": 12, "extra_body": SEEDED, "truncation": "auto"}
    respond |= {"reasoning": {"summary": "auto"}, "include": ["reasoning.encrypted_content"], "store": False}
    respond |= {"text": {"verbosity": "low", "format": {"type": "text"}}, "tool_choice": "none"}
    assert server.client.responses.create(**respond, tools=[FUNCTION | {"strict": False}]).output_text == expected

    cached = {"cache_control": {"type": "ephemeral"}}
    messages = [
        *user([{"type": "text", "text": "hi", "citations": None, **cached}]),
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "add_person", "input": {"age": 3}}]},
        *user([{"type": "tool_result", "tool_use_id": "1", "is_error": False, **cached}]),
    ]
    more = {"metadata": {"user_id": "1"}, "tools": [CLAUDE_TOOL | cached], "tool_choice": {"type": "none"}}
    more |= {"output_config": {"effort": "high"}, "extra_body": SEEDED | {"context_management": {"edits": []}}}
    with anthropic.Anthropic(base_url=server.url, api_key="none") as client:
        assert client.messages.create(model="any", messages=messages, max_tokens=12, **more).content[0].text == expected

    calls = [{"function": {"name": "add_person", "arguments": {"age": 3}}}]
    messages = [*user("hi"), {"role": "assistant", "content": "", "tool_calls": calls}, {"role": "tool", "content": ""}]
    options = SEEDED | {"num_predict": 12, "num_ctx": 8, "num_keep": 4, "mirostat": 0, "mirostat_tau": 5.0}
    assert ollama.Client(server.url).chat("any", messages, options=options).message.content == expected


@pytest.mark.parametrize("route", QUESTIONS)
def test_half_an_emoji_is_the_replacement_character(server, route):
    def said(text):
        return answer(server, route, {CONVERSATIONS[route]: user(text)} if route in CONVERSATIONS else {"prompt": text})

    assert said("\udf89a\ud83c🎉\\\ud83c") == said("\ufffda\ufffd🎉\\\ufffd")


def test_only_lone_halves_are_replaced(server):
    text = "🎉 \\ud83c \\\\udf89"
    ids = json.loads(server.ask({"content": text}, "/tokenize")[1])["tokens"]
    assert json.loads(server.ask({"tokens": ids}, "/detokenize")[1])["content"].strip() == text
    call = {"function": {"name": "add_person", "arguments": json.dumps({"age": 3, "name": "\ud83c"})}}
    assert server.text(messages=[*user("hi"), {"role": "assistant", "tool_calls": [call]}, *user("and?")])


def test_batch_lines_are_judged_alike(path, tmp_path):
    lines = [
        {"prompt": "hi \ud83c", "id": 7, "label": "greeting"},
        {"url": CHAT, "body": {"messages": user("hi"), "system": "be kind"}},
        {"url": RESPOND, "body": {"input": [{"role": "user", "text": "hi"}]}},
    ]
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("".join(json.dumps(line | {"custom_id": str(at)}) + "\n" for at, line in enumerate(lines)))
    command = [*MINILLM, "batch", path, "-f", source, "-o", output, "-n", "2", "-t", "1", "--backend", "cpu"]
    assert subprocess.run(command, capture_output=True).returncode == 1
    errors = {record["custom_id"]: record["error"] for record in map(json.loads, output.read_bytes().splitlines())}
    assert errors["0"] is None and "system: " in errors["1"]["message"] and "content" in errors["2"]["message"]
