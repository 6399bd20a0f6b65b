import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

import minillm
from tests.models import tiny_model
from tests.server.serving import ENDLESS, SHORT, serving
from tests.talk import LETTERS, PERSON, user

HERMES = (
    "{{ tools | tojson if tools }}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function.arguments.age + 1 }}</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n{{ '<think>\n' if enable_thinking }}"
)
LLAMA = "{% for m in messages %}<|start_header_id|>{{ m.content }}{{ m.tool_calls }}{% endfor %}"
TOOLS = [
    {"type": "function", "function": {"name": "add_person", "description": "Adds one.", "parameters": PERSON}},
    {"type": "function", "function": {"name": "ping"}},
]
NAMED = {"type": "function", "function": {"name": "add_person"}}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), context=100_000, **{"tokenizer.chat_template": HERMES})


@pytest.fixture(scope="module")
def server(path):
    with serving(path, "-c", 0, "--parallel", 5) as server:
        yield server


@pytest.fixture(scope="module")
def model(path):
    return minillm.load(path, backend="cpu")


def saying(text):
    """Makes a model of random weights write this."""
    return {"max_tokens": 500, "extra_body": {"grammar": f"start: {json.dumps(text)}"}}


def test_models(server, path):
    assert [model.id for model in server.client.models.list()] == [path.name]
    assert server.client.models.retrieve(path.name).id == path.name


def test_chat_gives_what_python_gives(server, model):
    generation = model.chat(user("hi"), max_tokens=12, seed=1, logit_bias=LETTERS)
    answer = server.chat()
    (choice,) = answer.choices
    assert (choice.message.role, choice.message.content) == ("assistant", "".join(generation))
    assert (choice.finish_reason, answer.usage.completion_tokens) == ("length", 12)
    assert answer.usage.total_tokens - 12 == answer.usage.prompt_tokens == generation.prompt_tokens
    assert server.text(seed=2) != generation.text
    assert server.text(messages=user([{"type": "text", "text": "hi"}]), user="someone", audio=None) == generation.text


def test_streaming_ends_with_usage(server):
    *chunks, last = server.chat(stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == server.text()
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage.completion_tokens) == ([], 12)
    assert all(chunk.choices for chunk in server.chat(stream=True))


def test_both_token_limits_and_stop(server):
    assert server.chat(max_tokens=None, max_completion_tokens=3).usage.completion_tokens == 3
    assert server.text(max_tokens=0) == ""
    text = server.text()
    (choice,) = server.chat(stop=text[9:14], logprobs=True).choices
    assert (choice.message.content, choice.finish_reason) == (text[: text.index(text[9:14])], "stop")
    assert text[9:14] not in "".join(entry.token for entry in choice.logprobs.content)


def test_logprobs_whole_and_streamed(server, model):
    (generation,) = model.chat_batch([user("hi")], max_tokens=12, seed=1, logit_bias=LETTERS, logprobs=0)
    entries = server.chat(logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert [entry.logprob for entry in entries] == [score.logprob for score in generation.logprobs]
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == generation.text
    assert all(len(entry.top_logprobs) == 3 and entry.top_logprobs[0].logprob >= entry.logprob for entry in entries)
    chunks = server.chat(logprobs=True, top_logprobs=3, stream=True)
    assert [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content] == entries


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client's view of this endpoint
def test_completions_of_text_ids_and_lists(server, model):
    options = {"max_tokens": 6, "seed": 1, "logit_bias": LETTERS}
    texts = [each.text for each in model.generate_batch(["once", "twice"], **options)]
    create = server.client.completions.create
    assert [choice.text for choice in create(model="any", prompt=["once", "twice"], **options).choices] == texts
    (choice,) = create(model="any", prompt=model.tokenizer.encode("once", bos=True), logprobs=2, **options).choices
    assert choice.text == "".join(choice.logprobs.tokens) == texts[0]
    assert choice.logprobs.text_offset == [len("".join(choice.logprobs.tokens[:count])) for count in range(6)]
    assert (
        "".join(chunk.choices[0].text for chunk in create(model="any", prompt="once", stream=True, **options))
        == texts[0]
    )


def test_several_choices_take_successive_seeds(server):
    assert [choice.message.content for choice in server.chat(n=2).choices] == [server.text(), server.text(seed=2)]


def test_a_later_turn_reuses_the_earlier_ones(server):
    messages = user("a question that nobody else asks")
    first = server.chat(messages=messages)
    second = server.chat(messages=[*messages, first.choices[0].message, *user("and?")])
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


def test_concurrent_requests_return_what_they_return_alone(server):
    def ask(seed):
        return server.text(seed=seed, messages=user("tell me " * seed), max_tokens=80)

    alone = [ask(seed) for seed in range(1, 5)]
    # They can end before this one does only by sharing its steps.
    with server.client.chat.completions.create(**ENDLESS, stream=True), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(1, 5))) == alone
        server.wait_for(running=1)
    server.wait_for(running=0)


def test_response_formats(server):
    wanted = {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON, "strict": True}}
    jsonschema.validate(json.loads(server.text(response_format=wanted, max_tokens=200)), PERSON)
    closing = {3 + ord("}"): 20, 3 + ord('"'): 10}
    assert json.loads(server.text(response_format={"type": "json_object"}, logit_bias=closing)) == {}

    class Verdict(pydantic.BaseModel):
        mood: Literal["good", "bad"]

    parsed = server.client.chat.completions.parse(**SHORT | {"max_tokens": 50}, response_format=Verdict)
    assert parsed.choices[0].message.parsed.mood in ("good", "bad")


def test_a_tool_call_makes_the_round_trip(server):
    (choice,) = server.chat(tools=TOOLS, tool_choice=NAMED, max_tokens=300).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "add_person")
    jsonschema.validate(json.loads(call.function.arguments), PERSON)
    # The template does arithmetic on an argument, so it must get them as an object.
    result = {"role": "tool", "tool_call_id": call.id, "content": "done"}
    assert server.text(tools=TOOLS, messages=[*user("hi"), choice.message, result])


def test_calls_that_the_model_chooses_are_streamed(server):
    call = '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>'
    options = SHORT | saying(f"One moment.{call}\n{call}") | {"tools": TOOLS}
    chunks = [chunk.choices[0] for chunk in server.client.chat.completions.create(**options, stream=True)]
    pieces = [call for chunk in chunks for call in chunk.delta.tool_calls or []]
    calls = [call for call in pieces if call.id]
    assert "".join(chunk.delta.content or "" for chunk in chunks) == "One moment."
    assert [(call.index, call.function.name) for call in calls] == [(0, "ping"), (1, "ping")]
    assert ["".join(each.function.arguments for each in pieces if each.index == at) for at in (0, 1)] == ["{}", "{}"]
    assert calls[0].id != calls[1].id and chunks[-1].finish_reason == "tool_calls"
    assert len(server.chat(**options, parallel_tool_calls=False).choices[0].message.tool_calls) == 1
    assert call in server.text(**options, tool_choice="none")


def test_a_strict_tool_leaves_plain_answers_free(server):
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    assert server.text(tools=strict).replace(" ", "").isalpha()


def test_llama_3_calls(path, tmp_path):
    (tmp_path / "llama.jinja").write_text(LLAMA)
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    with serving(path, "--chat-template-file", tmp_path / "llama.jinja") as server:
        for options in ({"tool_choice": "required"}, {"logit_bias": {3 + ord("{"): 30}}):
            (call,) = server.chat(tools=strict, max_tokens=300, **options).choices[0].message.tool_calls
            jsonschema.validate(json.loads(call.function.arguments), PERSON)
        chosen = server.chat(tools=TOOLS, **saying('{"name": "ping", "parameters": {}}'))
        assert chosen.choices[0].message.tool_calls[0].function.name == "ping"


def test_reasoning_comes_apart_from_content(server):
    message = server.chat(**saying("<think>\nhm</think>\n\nyes")).choices[0].message
    assert (message.reasoning_content, message.content) == ("hm", "yes")
    opened = server.chat(reasoning_effort="low").choices[0].message
    assert opened.reasoning_content and not opened.content


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "has no .content"),
        ({"messages": [{"role": "wizard", "content": "hi"}]}, "messages.0.role"),
        ({"messages": user([{"type": "image_url", "image_url": {"url": "data:,"}}])}, "image 1 of message 1 is a URL"),
        ({"messages": user("1" * 100_000)}, "100019 tokens.* 100000"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"n": 0}, "n: "),
        ({"top_logprobs": 2}, "logprobs"),
        ({"logit_bias": {999: 1}}, "logit_bias"),
        ({"extra_body": {"mirostat": 2}}, "mirostat: this server does not support it"),
        ({"response_format": {"type": "json_schema"}}, "schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "elf"}}}}, "elf"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS[1:], "tool_choice": NAMED}, "add_person"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"extra_body": {"chat_template_kwargs": {"messages": []}}}, "messages cannot be set"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_gets_a_400_that_names_the_cause(server, changes, cause, stream):
    with pytest.raises(openai.BadRequestError, match=cause) as refusal:
        server.chat(stream=stream, **changes)
    assert refusal.value.type == "invalid_request_error"
