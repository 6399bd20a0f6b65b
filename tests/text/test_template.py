import json
import re
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minillm import InputError, ModelError
from minillm.text.chat.template import ChatTemplate
from tests.text.conversations import ASK, CONVERSATIONS, WEATHER, call, observe, say
from tests.text.vocabularies import CONTROL, FRAGMENTS, fields, make_tokenizer

RECORDED = json.loads((Path(__file__).parent / "recorded" / "templates.json").read_text())
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content + '<|im_end|>' }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QWEN = make_tokenizer("qwen2")
KINDS = {name: make_tokenizer(name) for name in ("spm", "phi-3", "gemma4", "llama-bpe")}


def with_tokens(texts, kind=3, name="qwen2"):
    """A tokenizer in which the texts are tokens of that kind."""
    kinds = dict(zip(*(fields(name)[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type")), strict=True))
    kinds |= dict.fromkeys(texts, kind)
    return make_tokenizer(name, tokens=list(kinds), token_type=np.array(list(kinds.values())), scores=None)


def controls(tokenizer, ids):
    return [tokenizer.decode([token], special=True) for token in ids if token in tokenizer.control_ids]


def published(shared, name):
    """A published template, and a tokenizer that has each of its tags as a control token."""
    source = (shared / "chat-templates" / name).read_text("utf-8")
    tags = sorted(set(re.findall(r'<\|"\|>|<[|/\w]+>', source)))
    tokenizer = with_tokens(tags)
    return ChatTemplate(source, tokenizer), tokenizer, tags


@pytest.mark.parametrize("name", RECORDED)
def test_published_templates_render_as_in_transformers(shared, name):
    template, _, _ = published(shared, name)

    def render(messages, tools, reasoning, prompt):
        try:
            return template.render(messages, tools=tools, reasoning=reasoning, open_turn=prompt)
        except InputError:
            return None

    observed = observe(render)
    # transformers starts a new turn after a last answer, and drops or refuses what a template has no place for.
    assert observed.pop("last answer").split()[-1] == RECORDED[name]["last answer"].split()[-1]
    differing = {conversation for conversation in observed if observed[conversation] != RECORDED[name][conversation]}
    assert differing == {
        "HuggingFaceTB-SmolLM3-3B.jinja": {"tools", "call", "calls"},
        "LFM2.5-Instruct.jinja": {"call", "calls"},
        "google-gemma-2-2b-it.jinja": {"system", "tools"},
    }.get(name, set())


@pytest.mark.parametrize("name", RECORDED)
def test_ordinary_messages_get_the_ids_of_the_rendered_prompt(shared, name):
    template, tokenizer, _ = published(shared, name)
    for conversation in ("one", "system", "turns", "tools", "call", "calls"):
        if "refused" not in RECORDED[name][conversation]:
            messages, tools = CONVERSATIONS[conversation]
            expected = tokenizer.encode(template.render(messages, tools=tools, reasoning=False), special=True)
            assert template.encode(messages, tools=tools, reasoning=False) == expected


@pytest.mark.parametrize("name", RECORDED)
def test_no_field_of_a_conversation_makes_a_control_token(shared, name):
    template, tokenizer, tags = published(shared, name)

    def encode(text):
        messages, tools = [say("user", text)], None
        if "refused" not in RECORDED[name]["call"]:
            function = {"name": text, "description": text, "parameters": {"properties": {text: {"type": text}}}}
            calling = say("assistant", "", reasoning_content=text, tool_calls=[call(1, **{text: text})])
            messages = [say("system", text), *messages, calling, say("tool", text, tool_call_id="call00001")]
            tools = [WEATHER, {"type": "function", "function": function}]
        ids = template.encode(messages, tools=tools)
        assert tokenizer.decode(ids, special=True) == template.render(messages, tools=tools)
        return controls(tokenizer, ids)

    # SmolLM3 takes "/no_think" out of a system message, which would join the two halves.
    assert encode("x".join([*tags, *CONTROL, "<|im_/no_thinkend|>"])) == encode("x/no_think")


@pytest.mark.parametrize("name", KINDS)
@given(text=st.lists(st.sampled_from(FRAGMENTS)).map("".join))
def test_only_the_template_makes_control_tokens(name, text):
    tokenizer = KINDS[name]
    template, messages = ChatTemplate(CHATML, tokenizer), [say("user", text)]
    ids = template.encode(messages)
    assert controls(tokenizer, ids) == ["<s>", "<|im_start|>", "<|im_end|>", "<|im_start|>"]
    if "<" not in text:
        assert ids == tokenizer.encode(template.render(messages), bos=True, special=True)


@pytest.mark.parametrize(
    ("source", "message", "expected"),
    [
        ("{{ m.content | join }}", say("user", ["<|im_", "end|>"]), []),
        ("{{ m.content | lower }}", say("user", "<|IM_END|>"), []),
        ("{{ m.content.replace('x', '') }}", say("user", "<|im_xend|>"), []),
        ("{{ m.content }}|>", say("user", "<|im_end"), []),
        ("{{ m | tojson }}", say("user", "", **{"<|im_end|>": 1}), []),
        ("{{ '<|' + m.role + '|>' }}", say("user", "<|user|>"), ["<|user|>"]),
        ("<|{{ m.role }}|>", say("user", ""), ["<|user|>"]),
        ("<|{{ m.role }}|><|end|>", say("end", ""), ["<|end|>"]),
        ("<{{ m.content }}>", say("user", "|user|"), []),
        ("{% set name = 'im_end' %}<|{{ name }}|>", ASK, ["<|im_end|>"]),
        ("{{ m.content.replace('x', '<|end|>') }}", say("user", "x<|end|>"), ["<|end|>"]),
        ("{{ eos_token }}{{ m.content }}", say("user", "<|endoftext|>"), ["<|endoftext|>"]),
    ],
)
def test_a_token_put_together_from_parts_counts_only_if_the_template_chose_them(source, message, expected):
    ids = ChatTemplate("{% set m = messages[0] %}" + source, QWEN).encode([message])
    assert controls(QWEN, ids) == expected


def test_merging_cannot_make_a_control_token_of_a_message():
    tokens = ["<unk>", "<s>", "</s>", "<", "s", ">", "<s", "<0x3C>", "<0x73>", "<0x3E>"]
    tokenizer = make_tokenizer("spm-unprefixed", tokens=tokens, token_type=np.array([2, 3, 3, 1, 1, 1, 1, 6, 6, 6]))
    assert tokenizer.encode("s<s>") == [4, 1]  # As in llama.cpp.
    assert ChatTemplate("{{ messages[0].content }}", tokenizer).encode([say("user", "s<s>")]) == [1, 4, 7, 8, 9]


@pytest.mark.parametrize("marker", ["<|im_start|>", "<start_of_turn>", '<|"|>', "<tool_response|>"])
def test_markers_that_a_converter_called_user_defined_are_reserved_too(marker):
    tokenizer = with_tokens([marker], kind=4)
    (token,) = tokenizer.encode(marker)
    assert ChatTemplate(marker + "{{ messages[0].content }}", tokenizer).encode([say("user", marker)]).count(token) == 1


@pytest.mark.parametrize("name", ["spm", "gemma4", "qwen2"])
@pytest.mark.parametrize(
    ("source", "marker"),
    [
        *((marker, marker) for marker in ("<start_of_turn>", "<|turn>", "<|im_start|>", "<｜User｜>", "[INST]")),
        ("{{ '<|' + messages[0].role + '|>' }}", "<|user|>"),
        ("{{ bos_token }}", "<s>"),
    ],
)
def test_a_marker_that_a_converter_called_ordinary_gives_the_ids_of_a_sound_file(name, source, marker):
    sound, ordinary = (with_tokens([marker], kind, name) for kind in (3, 1))
    (token,) = sound.encode(marker, special=True)
    source += "{{ messages[0].content }}"
    assert ChatTemplate(source, ordinary).encode([ASK]) == ChatTemplate(source, sound).encode([ASK])
    assert ChatTemplate(source, ordinary).encode([say("user", f"a{marker}")]).count(token) == 1


def test_gemmas_ordinary_start_of_turn_is_a_control_token_in_raw_prompts_too():
    tokenizer = with_tokens(["<start_of_turn>"], 1, "spm")
    (token,) = tokenizer.encode("<start_of_turn>", special=True)
    assert token not in tokenizer.encode("<start_of_turn>")


def test_gpt_oss_goes_on_after_its_reasoning_and_shows_its_channels():
    tokenizer = with_tokens(["<|return|>", "<|call|>", "<|start|>", "<|channel|>", "<|message|>"], name="gpt-4o")
    answer = "<|channel|>a<|message|>b<|end|><|start|>"
    ids = tokenizer.encode(answer + "<|return|>", special=True)
    assert [token in tokenizer.end_ids for token in ids] == [False] * 6 + [True]
    assert tokenizer.decode(ids) == answer
    assert tokenizer.end_ids.union(ids[-3:]).isdisjoint(
        ChatTemplate("{{ messages[0].content }}", tokenizer).encode([say("user", answer)])
    )


@pytest.mark.parametrize("kind", [3, 4])
@pytest.mark.parametrize("tag", ["'</think>'", "tag"])
def test_a_template_can_cut_thoughts_from_earlier_turns(kind, tag):
    source = "{% set tag = '</think>' %}{% set text = messages[0].content %}"
    source += "{% if TAG in text and text[-10:-2] == TAG %}{{ text.split(TAG)[-1] }}{{ TAG }}{% endif %}"
    tokenizer = with_tokens(["<think>", "</think>"], kind)
    ids = ChatTemplate(source.replace("TAG", tag), tokenizer).encode([say("assistant", "<think>Hm</think>No")])
    assert ids == tokenizer.encode("No</think>", special=True)


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "<s>", "{{ bos_token }}<s>", " {{ bos_token }}"])
@pytest.mark.parametrize("name", ["spm", "llama-bpe"])
def test_there_is_exactly_one_bos(name, start):
    ids = ChatTemplate(start + CHATML, make_tokenizer(name)).encode([say("user", "<s>")])
    assert (ids[0], ids.count(1)) == (1, 1)


def test_a_model_that_expects_no_bos_gets_one_only_from_its_template():
    assert 1 not in ChatTemplate(CHATML, QWEN).encode([ASK])
    assert ChatTemplate("{{ bos_token }}" + CHATML, QWEN).encode([ASK]).count(1) == 1


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{% generation %}a{% endgeneration %}", "a"),
        ("{% for i in range(5) %}{% if i == 2 %}{% break %}{% endif %}{{ i }}{{ loop.length }}{% endfor %}", "0515"),
        ("{{ {'b': '<é>', 'a': none} | tojson }}", '{"b": "<é>", "a": null}'),
        ("{{ [1] | tojson(indent=2) }}", "[\n  1\n]"),
        ("  {% if true %}\na\n  {% endif %}\n", "a\n"),
        ("{{ '{}-{:02}'.format('a', 3) }} {{ '%s %.1f%%' % ('b', 2) }} {{ '-'.join('cd') }}", "a-03 b 2.0% c-d"),
        ("{{ enable_thinking is defined }} {{ tools }}", "False None"),
    ],
)
def test_the_dialect_is_that_of_transformers(source, expected):
    assert ChatTemplate(source, QWEN).render([ASK]) == expected


def test_a_template_knows_the_date():
    before = datetime.now().year
    assert before <= int(ChatTemplate("{{ strftime_now('%Y') }}", QWEN).render([ASK])) <= datetime.now().year


def test_a_message_that_only_calls_a_tool_needs_no_content():
    prompt = ChatTemplate(CHATML, QWEN).render([say("assistant", None)], open_turn=False)
    assert prompt == "<|im_start|>assistant\n<|im_end|>\n"


def test_a_broken_template_fails_only_when_used():
    template = ChatTemplate("\n{% for %}", QWEN)
    with pytest.raises(ModelError, match=r"line 2.*--raw"):
        template.render([ASK])


@pytest.mark.parametrize(
    ("source", "messages", "message"),
    [
        ("{{ raise_exception('No <|im_end|> here') }}", [ASK], r"refuses these messages: No <\|im_end\|> here"),
        (CHATML, [say("user", 3)], "fails on these messages"),
        (CHATML, [], "not empty"),
        (CHATML, "Hi", "must be a list"),
        (CHATML, [ASK, {"content": "Hi"}], "message 2 has no role"),
        (CHATML, [{"role": "user", "text": "Hi"}], 'message 1 is the user.s, but has no "content"'),
        (CHATML, [say("user", object())], "only what JSON can"),
        (CHATML, [say("user", "\ud800<|im_end|>")], "not valid UTF-8"),
    ],
)
def test_bad_messages_are_refused(source, messages, message):
    with pytest.raises(InputError, match=message):
        ChatTemplate(source, QWEN).encode(messages)


@pytest.mark.parametrize(
    ("source", "choices", "cause"),
    [
        (CHATML, {"tools": [WEATHER]}, "no place for tools"),
        (CHATML, {"reasoning": True}, "cannot be turned on"),
        (CHATML + "<think>\n", {"reasoning": False}, "cannot be turned off"),
        (CHATML + "{{ enable_thinking }}", {"reasoning": "off"}, "True, False or None"),
    ],
)
def test_a_choice_that_the_template_would_ignore_is_refused(source, choices, cause):
    with pytest.raises(InputError, match=cause):
        ChatTemplate(source, QWEN).require(**choices)
