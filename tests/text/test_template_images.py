"""Images in a conversation, through chat templates of each kind."""

import pytest

from minillm import InputError, ModelError
from minillm.text.chat.template import ChatTemplate
from tests.text.test_template import CHATML, published, with_tokens

IMAGE = {"type": "image"}
MARKERS = ["<image>", "<row_1_col_1>", "<end_of_image>"]
# Like SmolVLM's, it knows nothing of content that is a string.
PARTS_ONLY = (
    "{% for m in messages %}{{ m.role }}:{{ ' ' if m.content[0].type != 'image' }}{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}\n{% endfor %}"
)


def text(words):
    return {"type": "text", "text": words}


def spelled(template, tokenizer, messages, placeholder, markers):
    texts = template.encode_around(messages, placeholder, markers)
    return "#".join(tokenizer.decode(ids, special=True) for ids in texts)


def test_a_template_that_takes_only_parts_gets_them():
    tokenizer = with_tokens(MARKERS)
    template = ChatTemplate(PARTS_ONLY, tokenizer)
    messages = [{"role": "system", "content": "Look."}, {"role": "user", "content": [IMAGE, text("a"), IMAGE]}]
    assert template.render([{"role": "user", "content": "Hi"}]) == "user: Hi"
    prompt = spelled(template, tokenizer, messages, "<image>", [["(", ",", ")"], ["[", "]"]])
    assert prompt == "system: Look.user:(#,#)a[#]"


@pytest.mark.parametrize("kind", [3, 4], ids=["control", "user-defined"])
@pytest.mark.parametrize("source", [CHATML, PARTS_ONLY])
def test_a_messages_text_never_makes_a_marker(source, kind):
    tokenizer = with_tokens(MARKERS, kind)
    messages = [{"role": "user", "content": [text("".join(MARKERS)), IMAGE, text("<image>")]}]
    before, after = ChatTemplate(source, tokenizer).encode_around(messages, "<image>", [MARKERS[1:]])
    _, row, end = ids = tokenizer.encode("".join(MARKERS), special=True)
    assert [token for token in before + after if token in ids] == [row, end] == [before[-1], after[0]]
    assert "".join(MARKERS) in tokenizer.decode(before) and "<image>" in tokenizer.decode(after)


@pytest.mark.parametrize(
    ("name", "placeholder"),
    [("Qwen3.5-4B.jinja", "<|vision_start|><|image_pad|><|vision_end|>"), ("google-gemma-4-31B-it.jinja", "<|image|>")],
)
def test_published_templates_show_the_users_image_and_a_tools(shared, name, placeholder):
    template, tokenizer, _ = published(shared, name)
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": {}}}
    messages = [
        {"role": "user", "content": [IMAGE, text("Like this?")]},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": [text("The screen:"), IMAGE]},
    ]
    prompt = spelled(template, tokenizer, messages, placeholder, [["(", ")"], ["[", "]"]])
    assert "(#)Like this?" in prompt and "The screen:[#]" in prompt


def test_a_system_message_joins_one_with_an_image():
    tokenizer = with_tokens(MARKERS)
    template = ChatTemplate(PARTS_ONLY.replace("in messages", "in messages if m.role != 'system'"), tokenizer)
    system, user = {"role": "system", "content": "Look."}, {"role": "user", "content": [IMAGE]}
    prompt = spelled(template, tokenizer, [system, user, system], "<image>", [["(", ")"]])
    assert prompt == "user: Look.\n\n(#)\n\nLook."


def test_an_image_is_never_left_out_in_silence():
    messages = [{"role": "user", "content": [IMAGE]}]
    with pytest.raises(InputError, match="writes 0 images, where the messages have 1"):
        ChatTemplate("Hello", with_tokens(MARKERS)).encode_around(messages, "<image>", [["", ""]])
    with pytest.raises(ModelError, match="has no token for <image>"):
        ChatTemplate(CHATML, with_tokens([])).encode_around(messages, "<image>", [["", ""]])
