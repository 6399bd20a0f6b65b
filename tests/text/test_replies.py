import json

import pytest

from minillm.text.chat.dialects import call_style
from minillm.text.chat.replies import Reply
from minillm.text.chat.tools import Toolbox, ToolChoice

HERMES, LLAMA = "<tool_call>", "<|start_header_id|> tool_calls"
PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}, "metric": {"type": "boolean"}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": PROPERTIES}}}]
CALL = '<tool_call>\n{"name": "f", "arguments": {"city": "</tool_call>"}}\n</tool_call>'
XML = (
    "<tool_call>\n<function=f>\n<parameter=city>\n75\n</parameter>\n<parameter=days>\n3\n</parameter>\n"
    "<parameter=metric>\nTrue\n</parameter>\n</function>\n</tool_call>"
)


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize(
    ("template", "text", "reasoning", "content", "calls"),
    [
        (None, " a <think> <tool_call> <", "", " a <think> <tool_call> <", []),
        (None, "<think>\nhm </t</think>\n\nyes", "hm </t", "yes", []),
        (None, "<think>cut </thi", "cut </thi", "", []),
        (None, "<thi", "", "<thi", []),
        (HERMES, f"{CALL}\n{CALL}", "", "", [{"city": "</tool_call>"}] * 2),
        (HERMES, f"<think>{CALL}</think>\nLet me see. {CALL}", CALL, "Let me see. ", [{"city": "</tool_call>"}]),
        (HERMES, XML, "", "", [{"city": "75", "days": 3, "metric": True}]),
        (HERMES, CALL[:30], "", CALL[:30], []),
        (HERMES, CALL.replace('"f"', '"g"'), "", CALL.replace('"f"', '"g"'), []),
        (HERMES, "<tool_call>[1]", "", "<tool_call>[1]", []),
        (LLAMA, ' {"name": "f", "parameters": {"days": 2}}', "", "", [{"days": 2}]),
        (LLAMA, '{"answer": 4}', "", '{"answer": 4}', []),
        (LLAMA, 'Use {"name": "f"}', "", 'Use {"name": "f"}', []),
    ],
)
def test_text_is_sorted_the_same_however_it_arrives(size, template, text, reasoning, content, calls):
    reply = Reply(template and Toolbox(call_style(template), TOOLS, ToolChoice()), "</think>", "")
    deltas = [reply.push(text[at : at + size], False) for at in range(0, len(text), size)] + [reply.push("", True)]
    assert "".join(delta.reasoning for delta in deltas) == reasoning
    assert "".join(delta.content for delta in deltas) == content
    assert [json.loads(call.arguments) for call in deltas[-1].calls] == calls


def test_the_prompt_may_open_the_reasoning():
    reply = Reply(None, "</think>", "assistant\n<think>\n")
    assert reply.push("hm</think>\n\nyes", True) == ("hm", "yes", [])


def test_gemma_4_has_its_own_tags():
    reply = Reply(None, "<channel|>", "model\n")
    assert reply.push("<|channel>thought\nhm<channel|>yes", True) == ("hm", "yes", [])


@pytest.mark.parametrize("size", [1, 5, 1000])
@pytest.mark.parametrize(
    ("opening", "reasoning"), [("", ""), ("<|channel|>analysis<|message|>hm <|<|end|><|start|>assistant", "hm <|")]
)
def test_gpt_oss_writes_to_two_channels(size, opening, reasoning):
    reply, text = (
        Reply(None, "<|channel|>final<|message|>", "<|start|>assistant"),
        f"{opening}<|channel|>final<|message|>yes",
    )
    deltas = [reply.push(text[at : at + size], False) for at in range(0, len(text), size)] + [reply.push("", True)]
    assert ["".join(delta[part] for delta in deltas) for part in (0, 1)] == [reasoning, "yes"]


@pytest.mark.parametrize("size", [1, 1000])
@pytest.mark.parametrize(
    ("template", "text"),
    [("[/THINK]", "[THINK]hm[/THINK]yes"), ("</think><response>", "<think>hm</think><response>yes</response>")],
)
def test_ministral_and_granite_3_have_their_own_tags(size, template, text):
    reply = Reply(None, template, "")
    deltas = [reply.push(text[at : at + size], False) for at in range(0, len(text), size)] + [reply.push("", True)]
    assert ["".join(delta[part] for delta in deltas) for part in (0, 1)] == ["hm", "yes"]
