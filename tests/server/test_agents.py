"""What coding agents and Ollama's programs send beyond their first request."""

import json
import re

import anthropic
import ollama
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from minillm.server.openai.response_tools import custom_input
from minillm.server.recent import Recent
from tests.models import tiny_model
from tests.server.serving import CHAT, SHORT, serving
from tests.talk import LETTERS, user

CONTEXT = 2048
TEMPLATE = (  # like many, it takes a system message only at the start
    "{{ tools | tojson if tools }}{% for m in messages %}"
    "{{ raise_exception('no: ' + m.content) if 'forbidden' in m.content or (m.role == 'system' and not loop.first) }}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n"
)
SEEDED = {"seed": 1, "logit_bias": LETTERS}
OPTIONS = SEEDED | {"num_predict": 12}
RESPOND = {"model": "any", "max_output_tokens": 12, "extra_body": SEEDED}
LOOK_UP = {"type": "function", "name": "look_up", "parameters": {"properties": {"id": {"type": "integer"}}}}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
CRM = {"type": "namespace", "name": "crm", "description": "Customers.", "tools": [LOOK_UP, PATCH]}
SEARCH = {"type": "web_search", "search_context_size": "low", "external_web_access": False}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), context=CONTEXT, **{"tokenizer.chat_template": TEMPLATE})


@pytest.fixture(scope="module")
def server(path):
    with serving(path, "--api-key", "one", "--api-key", "two", key="one") as server:
        yield server


def say(role, text, **more):
    return {"role": role, "content": text, **more}


def respond(server, **fields):
    """Its text, and the length of its prompt."""
    response = server.client.responses.create(**RESPOND | fields)
    return response.output_text, response.usage.input_tokens


def chat(server, messages):
    completion = server.chat(messages=messages)
    return completion.choices[0].message.content, completion.usage.prompt_tokens


def calling(server, tools, name, arguments):
    """The response to a model that makes this call. The stream and the whole agree, and fit the SDK's types."""
    said = f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
    ask = {"model": "any", "input": "hi", "tools": tools, "extra_body": {"grammar": f"start: {json.dumps(said)}"}}
    events = [
        TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict())
        for event in server.client.responses.create(**ask, stream=True)
    ]
    response = Response.model_validate(server.client.responses.create(**ask).to_dict())
    (call,), (streamed,) = response.output, events[-1].response.output
    assert call.model_dump(exclude={"id", "call_id"}) == streamed.model_dump(exclude={"id", "call_id"})
    kind, text = (
        ("custom_tool_call_input", "input") if "custom" in call.type else ("function_call_arguments", "arguments")
    )
    assert "".join(event.delta for event in events if event.type == f"response.{kind}.delta") == getattr(call, text)
    assert [getattr(event, text) for event in events if event.type == f"response.{kind}.done"] == [getattr(call, text)]
    return response


def test_hosted_tools_are_left_out(server, claude):
    assert respond(server, input="hi", tools=[SEARCH, {"type": "local_shell"}]) == respond(server, input="hi")
    assert respond(server, input="hi", tools=[SEARCH, LOOK_UP]) == respond(server, input="hi", tools=[LOOK_UP])
    count, hosted = claude.messages.count_tokens, {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}
    assert count(model="any", messages=user("hi"), tools=[hosted]) == count(model="any", messages=user("hi"))
    for refused, cause in (
        ({"tools": [SEARCH], "tool_choice": "required"}, "no tools"),
        ({"tools": [SEARCH, LOOK_UP], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tools": [LOOK_UP | {"type": "functoin"}]}, "functoin"),
        ({"tools": [CRM] * 65}, "limit is 128"),
    ):
        with pytest.raises(openai.BadRequestError, match=cause):
            respond(server, input="hi", **refused)


def test_a_namespaces_function_is_called_by_its_two_names(server):
    for tools, name, namespace in (
        ([CRM, SEARCH], "look_up", "crm"),
        ([CRM, LOOK_UP], "crm.look_up", "crm"),
        ([CRM, LOOK_UP], "look_up", None),
    ):
        (call,) = calling(server, tools, name, {"id": 7}).output
        assert (call.type, call.namespace, call.name, call.arguments) == (
            "function_call",
            namespace,
            "look_up",
            '{"id": 7}',
        )


def test_a_custom_tool_takes_free_text_and_makes_the_round_trip(server):
    text = '*** Begin\n+say("é\\n")\n*** End'
    response = calling(server, [PATCH], "patch", {"input": text})
    (call,) = response.output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", text)
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "done"}
    past = {"function": {"name": "patch", "arguments": json.dumps({"input": text})}}
    expected = chat(server, [*user("hi"), say("assistant", "", tool_calls=[past]), say("tool", "done")])
    assert respond(server, input=[*user("hi"), call.to_dict(), result]) == expected
    assert respond(server, input=[result], previous_response_id=response.id) == expected


def test_a_custom_tools_text_only_grows_as_its_arguments_come():
    text = 'a "b"\n\\ é 🎉'
    for arguments in (json.dumps({"input": text}), json.dumps({"n": 1, "patch": text, "x": "y"}, ensure_ascii=False)):
        seen = [custom_input(arguments[:end], whole=False) for end in range(len(arguments) + 1)]
        assert all(text.startswith(each) for each in seen) and seen[-1] == text and len(set(seen)) > 9
    assert custom_input('{"input": {"a": 1}}', whole=True) == '{"a": 1}'


def test_a_response_follows_an_earlier_one_without_its_instructions(server):
    first = server.client.responses.create(**RESPOND, input="hi", instructions="Be kind.")
    *_, last = server.client.responses.create(**RESPOND, input="more", previous_response_id=first.id, stream=True)
    second = last.response
    assert (first.store, second.previous_response_id) == (True, first.id)
    opening = [*user("hi"), say("assistant", first.output_text)]
    whole = [say("system", "Be brief."), *opening, *user("more"), say("assistant", second.output_text), *user("and?")]
    assert respond(server, input="and?", instructions="Be brief.", previous_response_id=second.id) == chat(
        server, whole
    )
    branch = chat(server, [*opening, *user("or?")])
    assert respond(server, input="or?", previous_response_id=first.id) == branch
    for reference in ({"type": "item_reference", "id": first.output[0].id}, {"id": first.output[0].id}):
        assert respond(server, input=[*user("hi"), reference, *user("or?")]) == branch


def test_a_response_is_found_only_with_its_key_and_if_it_was_stored(server):
    create, other = server.client.responses.create, server.client.with_options(api_key="two").responses.create
    kept, unkept = (create(**RESPOND, input="hi", store=store) for store in (True, False))
    for ask, identity in ((other, kept.id), (create, unkept.id), (create, "resp_1")):
        with pytest.raises(openai.BadRequestError) as refusal:
            ask(**RESPOND, input="more", previous_response_id=identity)
        assert (refusal.value.code, refusal.value.param) == ("previous_response_not_found", "previous_response_id")
    with pytest.raises(openai.BadRequestError, match="is not found"):
        other(**RESPOND, input=[{"type": "item_reference", "id": kept.output[0].id}])


def test_the_store_forgets_the_least_recently_used():
    recent = Recent(most_bytes=10, most_entries=3)
    for name, size, expected in (
        ("a", 4, "a"),
        ("b", 4, "ba"),
        ("c", 4, "ca"),
        ("d", 11, "ca"),
        ("e", 0, "cea"),
        ("f", 0, "efa"),
    ):
        recent.put(name, name, size)
        assert recent.get("a") and "".join(recent.values()) == expected


def test_a_billing_header_never_reaches_the_prompt(server, claude):
    def usage(*system):
        blocks = [{"type": "text", "text": text} for text in system]
        return claude.messages.create(model="any", system=blocks, messages=user("hi"), max_tokens=1).usage

    rules, header = "You are an agent. " * 30, "x-anthropic-billing-header: cc_version=2.1.90; cch={};".format
    first, again, plain = usage(header("11aa2"), rules), usage(header("9f0c1"), rules), usage(rules)
    assert again == plain and again.input_tokens == 1 < first.input_tokens
    assert chat(server, [say("system", header("0")), *user("hi")]) == chat(server, user("hi"))
    assert chat(server, user(header("0")))[1] > chat(server, user(""))[1]


def test_a_system_message_in_mid_conversation_keeps_the_prefix(server, claude):
    messages = [*user("a long question " * 30), say("assistant", "yes"), *user("more")]
    ask = {"model": "any", "system": "Be kind.", "max_tokens": 1}
    first = claude.messages.create(**ask, messages=messages).usage
    second = claude.messages.create(**ask, messages=[*messages, say("system", "Be brief.")]).usage
    assert second.cache_read_input_tokens >= first.input_tokens + first.cache_read_input_tokens - 16


def test_a_full_context_has_its_own_stop_reason(claude):
    ask = {"model": "any", "messages": user("1" * (CONTEXT - 30)), "extra_body": SEEDED}
    with claude.messages.stream(**ask, max_tokens=99) as stream:
        assert stream.get_final_message().stop_reason == "model_context_window_exceeded"
    reasons = [claude.messages.create(**ask, max_tokens=limit).stop_reason for limit in (99, 2)]
    assert reasons == ["model_context_window_exceeded", "max_tokens"]
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        claude.messages.create(**ask | {"messages": user("1" * CONTEXT)}, max_tokens=2)


def long_conversation(turns):
    said = [say(role, f"{turn:03}" * 20) for turn in range(turns) for role in ("user", "assistant")]
    return [say("system", "Be kind."), *said, *user("and?")]


def test_ollama_and_auto_truncation_drop_the_oldest_messages(server, claude, llama):
    messages = long_conversation(30)
    answer = llama.chat("any", messages, options=OPTIONS)
    cut = answer.message.content, answer.prompt_eval_count
    assert 0.4 * CONTEXT < cut[1] <= CONTEXT - 12
    tails = ([messages[0], *messages[start:]] for start in range(len(messages) - 1, 0, -2))
    (kept,) = [
        tail for tail in tails if claude.messages.count_tokens(model="any", messages=tail).input_tokens == cut[1]
    ]
    assert chat(server, kept) == cut == respond(server, input=messages, truncation="auto")
    for route, fields in (
        (CHAT, {"messages": messages}),
        ("/v1/messages", {"messages": messages}),
        ("/v1/responses", {"input": messages}),
        ("/api/chat", {"messages": messages, "truncate": False}),
        ("/api/chat", {"messages": [*messages, *user("1" * CONTEXT)]}),
    ):
        response, body = server.ask(fields, route, headers={"x-api-key": "one"})
        assert response.status == 400 and b"no room for an answer" in body


def test_a_cut_conversation_mostly_keeps_its_prefix(server):
    ask = RESPOND | {"truncation": "auto", "max_output_tokens": 1}
    usages = [server.client.responses.create(**ask, input=long_conversation(turns)).usage for turns in range(30, 37)]
    assert sum(usage.input_tokens_details.cached_tokens > usage.input_tokens / 2 for usage in usages[1:]) >= 5


def test_old_rounds_of_tools_go_whole_and_the_task_stays(server):
    def rounds(numbers):
        call = {"type": "function_call", "name": "look_up", "arguments": "{}"}
        results = ({"type": "function_call_output", "output": str(number) * 900} for number in numbers)
        return [*user("the task"), *(item for result in results for item in (call, result))]

    assert respond(server, input=rounds(range(5)), truncation="auto") == respond(server, input=rounds([3, 4]))


def test_generate_remembers_through_its_context(llama):
    first = llama.generate("any", " hi é", system="Be kind.", options=OPTIONS)
    *parts, second = llama.generate("any", "more", context=first.context, options=OPTIONS, stream=True)
    third = llama.generate("any", "and?", context=second.context, options=OPTIONS)
    messages = [say("system", "Be kind."), *user(" hi é"), say("assistant", first.response), *user("more")]
    messages += [say("assistant", "".join(part.response for part in parts)), *user("and?")]
    same = llama.chat("any", messages, options=OPTIONS)
    assert (third.response, third.prompt_eval_count) == (same.message.content, same.prompt_eval_count)
    assert llama.generate("any", "hi", raw=True, options=OPTIONS).context is None
    for refused in ({"context": [1, 2, 3]}, {"context": [-1, *first.context]}, {"context": first.context, "raw": True}):
        with pytest.raises(ollama.ResponseError, match="context: "):
            llama.generate("any", "hi", **refused)
    context = []
    for _ in range(3):
        context = llama.generate("any", "1" * 900, context=context, options=OPTIONS).context
    assert 900 < len(context) < CONTEXT


def test_a_base_models_context_is_the_text_so_far(tmp_path):
    with serving(tiny_model(tmp_path, **{"tokenizer.chat_template": None})) as server:
        generate = ollama.Client(server.url).generate
        first = generate("any", "once", options=OPTIONS)
        second = generate("any", " and", context=first.context, options=OPTIONS)
        same = generate("any", f"once{first.response} and", raw=True, options=OPTIONS)
        assert (second.response, second.prompt_eval_count) == (same.response, same.prompt_eval_count)


def test_ollamas_logprobs_are_openais(server, llama):
    expected = [
        (each.token, each.logprob, [(other.token, other.logprob) for other in each.top_logprobs])
        for each in server.chat(logprobs=True, top_logprobs=2).choices[0].logprobs.content
    ]
    ask = {"logprobs": True, "top_logprobs": 2, "options": OPTIONS}
    for parts in (
        [llama.generate("any", "hi", **ask)],
        [llama.chat("any", user("hi"), **ask)],
        llama.chat("any", user("hi"), **ask, stream=True),
    ):
        scores = [each for part in parts for each in part.logprobs or ()]
        tops = [[(other.token, other.logprob) for other in each.top_logprobs] for each in scores]
        assert [(each.token, each.logprob, top) for each, top in zip(scores, tops, strict=True)] == expected
    assert len(expected) == 12 and llama.chat("any", user("hi"), options=OPTIONS).logprobs is None


def test_whole_floats_and_capitalised_roles_are_read(llama):
    floats = OPTIONS | {"top_k": 3.0, "num_predict": 12.0, "seed": 1.0}
    expected = llama.chat("any", user("hi"), options=OPTIONS | {"top_k": 3}).message
    assert llama.chat("any", [say("User", "hi")], options=floats).message == expected
    for bad in (2.5, -1e300):
        with pytest.raises(ollama.ResponseError, match="top_k"):
            llama.chat("any", user("hi"), options={"top_k": bad})


REFUSALS = [
    ({"messages": user("a forbidden secret")}, "the chat template refuses these messages"),
    ({"messages": user(["it's a secret, " * 9])}, "messages.0.content: "),
    ({"messages": user([{"type": "secret"}])}, "messages.0.content: "),
    ({"messages": [say("secret", "secret")]}, "messages.0.role: Input should be"),
    ({"messages": user("secret " * CONTEXT)}, "leaves no room for an answer in a context of 2048"),
    ({"system": "secret"}, "system: this server does not support it here"),
    ({"grammar": "start: secret"}, "grammar"),
    ({"grammar": 'root ::= "secret" secret ('}, "grammar"),
    ({"json_schema": {"properties": {"a": {"type": "secret"}}}}, "schema"),
    ({"json_schema": {"type": "string", "pattern": "secret("}}, "schema"),
    ({"json_schema": {"$ref": "#/secret"}}, "schema"),
    ({"json_schema": {"secret": "secret"}}, "schema"),
    ({"tool_choice": {"type": "function", "function": {"name": "secret"}}}, "tool_choice"),
    ({"stop": ["secret", 1]}, "stop.1: "),
    ({"temperature": "secret"}, "temperature: "),
]


def test_the_log_gives_reasons_and_cuts_and_never_the_text(path):
    with serving(path) as server:
        for fields, _ in REFUSALS:
            assert server.ask(SHORT | fields)[0].status == 400, fields
        server.ask(b'{"messages": secret')
        server.ask(SHORT, headers={"Origin": "http://page.test"})
        ollama.Client(server.url).chat("any", [*user("secret " * CONTEXT), *user("hi")], options=OPTIONS)
    reasons = [*(reason for _, reason in REFUSALS), "Invalid JSON", "from web pages", "dropped 1 of 2 messages"]
    lines = [line for line in server.errors.splitlines() if re.match(r"\d\d:", line)]
    assert [(reason, line) for reason, line in zip(reasons, lines, strict=True) if reason not in line] == []
    assert "secret" not in server.errors, server.errors
