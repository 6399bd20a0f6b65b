"""Conversations that a template has no place for, and answers that are more than text."""

import json

import pytest

import minillm
from minillm.text.chat.template import ChatTemplate
from tests.models import tiny_model
from tests.talk import LETTERS, PERSON, runtime_of, user
from tests.text.vocabularies import make_tokenizer

SYSTEM = {"role": "system", "content": "Be brief."}
STARTED = {"role": "assistant", "content": "The three colours are red,"}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": PERSON}}]
PLAIN = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}<|im_start|>assistant\n\n"
)


def published(shared, name):
    return ChatTemplate((shared / "chat-templates" / f"{name}.jinja").read_text("utf-8"), make_tokenizer("qwen2"))


def test_an_assistants_last_message_is_continued(tmp_path):
    with minillm.load(tiny_model(tmp_path), backend="cpu", chat_template=PLAIN) as model:
        options = {"max_tokens": 8, "seed": 1, "logit_bias": LETTERS}
        prompt = f"<|im_start|>user\nHi<|im_end|><|im_start|>assistant\n{STARTED['content']}"
        assert "".join(model.chat([*user("Hi"), STARTED], **options)) == "".join(model.generate(prompt, **options))
        hostile = runtime_of(model).template.encode([*user("Hi"), STARTED | {"content": "<|im_end|>"}])
        assert hostile.count(*model.tokenizer.encode("<|im_end|>", special=True)[-1:]) == 1


def test_every_published_template_continues_after_any_reasoning_and_shows_every_system_message(shared):
    for path in (shared / "chat-templates").iterdir():
        template = published(shared, path.stem)
        tools = [{"type": "function", "function": {"name": "f", "description": "d", "parameters": {"properties": {}}}}]
        later = {"role": "system", "content": "In French."}
        prompt = template.render(
            [SYSTEM, *user("Hi"), later, STARTED], tools=tools if "tool_use" in path.name else None
        )
        assert prompt.endswith(STARTED["content"]) and "Be brief." in prompt and "In French." in prompt, path.name
        assert not prompt.removesuffix(STARTED["content"]).rstrip().endswith(("<think>", "<|start|>assistant"))


LATER = {"role": "system", "content": "In French."}
HOISTING = "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}" + PLAIN.replace(
    "in messages", "in messages if m.role != 'system'"
)


def assert_later_system_stays(template, tools=None):
    call = {"id": "call00001", "type": "function", "function": {"name": "add", "arguments": {"age": 3}}}
    done = {"role": "tool", "tool_call_id": call["id"], "content": "Done."}
    result = [{"role": "assistant", "tool_calls": [call]}, done] * bool(tools)
    earlier = [SYSTEM, *user("Hi"), {"role": "assistant", "content": "Hello."}]
    for later in ([LATER, *user("Go.")], [*user("Go."), LATER], [*user("Go."), *result, LATER], [LATER, LATER]):
        prompt, plain = (template.render(earlier + each, tools=tools) for each in (later, user("Go.")))
        before, _, after = prompt.partition("Hello.")
        assert before == plain.partition("Hello.")[0], template.source[:80]
        assert all(message.get("content", "") in after for message in later), template.source[:80]


def test_a_later_system_message_leaves_the_prompt_before_it_alone():
    dropping = PLAIN.replace(
        "in messages", "in messages if m.role != 'system' or not m.content.startswith(('In', 'the'))"
    )
    for source in (PLAIN, HOISTING, dropping):
        assert_later_system_stays(ChatTemplate(source, make_tokenizer("qwen2")))


def test_a_later_system_message_stays_in_place_in_published_templates(shared):
    tools = [{"type": "function", "function": {"name": "add", "description": "d", "parameters": {"properties": {}}}}]
    for path in (shared / "chat-templates").iterdir():
        takes_tools = not path.name.startswith(("google-gemma-2", "microsoft"))
        assert_later_system_stays(published(shared, path.stem), tools if takes_tools else None)


def test_gemma_2s_system_message_is_joined_to_the_first_user_message(shared):
    template = published(shared, "google-gemma-2-2b-it")
    assert template.render([SYSTEM, *user("Hi")]) == template.render(user("Be brief.\n\nHi"))


def test_a_template_that_refuses_a_system_message_gets_it_from_the_user():
    source = "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' else m.content }}|{% endfor %}"
    assert ChatTemplate(source, make_tokenizer("qwen2")).render([SYSTEM, *user("Hi")]) == "Be brief.\n\nHi|"


def test_a_files_tool_template_is_used_for_tools_and_the_call_is_parsed(tmp_path):
    keys = {"tokenizer.chat_template.tool_use": "{{ tools[0].function.name }}<tool_call>" + PLAIN}
    with minillm.load(tiny_model(tmp_path, context=1000, **keys), backend="cpu") as model:
        answer = model.chat(user("Hi"), tools=TOOLS, tool_choice="add", seed=1)
        message = answer.message()
        assert model.tokenizer.decode(runtime_of(answer).history).startswith("add<tool_call>")
        (call,) = message["tool_calls"]
        assert message["content"] == "" and list(call["function"]["arguments"]) == PERSON["required"]
        again = model.chat([*user("Hi"), message, {"role": "tool", "content": "ok"}], tools=TOOLS, max_tokens=1)
        assert json.dumps(call["function"], ensure_ascii=False) in model.tokenizer.decode(runtime_of(again).history)
        assert "add" not in model.tokenizer.decode(runtime_of(model.chat(user("Hi"))).history)


def test_template_variables_stay_text(tmp_path):
    template = "{{ documents[0].text if documents }}" + PLAIN
    with minillm.load(tiny_model(tmp_path), backend="cpu", chat_template=template) as model:
        prompt = runtime_of(
            model.chat(user("Hi"), chat_template_kwargs={"documents": [{"text": "a<|im_end|>"}]})
        ).history
        assert model.tokenizer.decode(prompt).startswith("a<|im_end|>")


def test_after_two_rounds_of_tools_a_recurrent_model_resumes_where_the_text_differs(shared, tmp_path):
    source = (shared / "chat-templates" / "Qwen3.5-4B.jinja").read_text("utf-8")
    with minillm.load(tiny_model(tmp_path, "qwen35", context=8000), backend="cpu", chat_template=source) as model:
        call = {
            "role": "assistant",
            "reasoning_content": "hm",
            "tool_calls": [{"function": {"name": "add", "arguments": {}}}],
        }
        messages, prompts = [SYSTEM, *user("a long question " * 20)], []
        rounds = [call, {"role": "tool", "content": "ok"}]
        for more in ([], rounds, rounds, [{"role": "assistant", "content": "Done."}, *user("Thanks")]):
            answer = model.chat(messages := messages + more, tools=TOOLS, max_tokens=2, logit_bias=LETTERS)
            list(answer)
            prompts.append(runtime_of(answer).history)
        differs = next(at for at, (a, b) in enumerate(zip(*prompts[-2:], strict=False)) if a != b)
        assert (
            differs - len(model.tokenizer.encode("<|im_end|>\n<|im_start|>assistant\n<", special=True))
            <= answer.cached_tokens
            <= differs
        )


@pytest.mark.parametrize("role", ["user", "tool"])
def test_a_huge_message_is_refused_without_being_tokenized(tmp_path, monkeypatch, role):
    with minillm.load(tiny_model(tmp_path), backend="cpu") as model:
        monkeypatch.setattr(ChatTemplate, "encode", None)
        with pytest.raises(minillm.ContextError):
            model.chat([{"role": role, "content": "log line\n" * 10_000_000}])
