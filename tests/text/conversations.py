"""Conversations that reach each branch of the published templates. tools/record_templates.py renders them too."""

import re
import zlib

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Today's <b>weather</b> & wind in Zürich, say",
        "parameters": {
            "type": "object",
            "properties": {
                "place": {"type": "string", "description": "A town", "enum": ["Zürich", "Oslo"]},
                "days": {"type": "array", "items": {"type": "integer"}, "description": "Counted from today"},
                "style": {"type": "object", "properties": {"brief": {"type": "boolean"}}, "required": ["brief"]},
            },
            "required": ["place"],
        },
    },
}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(number, **arguments):
    return {"id": f"call0000{number}", "type": "function", "function": {"name": "weather", "arguments": arguments}}


ASK = say("user", "Is it raining?")
ANSWER = say("tool", '{"rain": true}', tool_call_id="call00001")
# Each is its messages and its tools.
CONVERSATIONS = {
    "one": ([say("user", " Héllo, 世界 <3 [x] {{ y }}\n")], None),
    "system": ([say("system", "Be brief. /no_think"), ASK], None),
    "turns": ([ASK, say("assistant", "\nYes. "), say("user", "Still?"), say("assistant", "No."), ASK], None),
    "thoughts": ([ASK, say("assistant", "<think>\nLook.\n</think>\n\nYes."), ASK, say("assistant", "No."), ASK], None),
    "channel": ([ASK, say("assistant", "<|channel>thought\nLook.\n<channel|>Yes."), ASK], None),
    "last answer": ([ASK, say("assistant", "Yes.", reasoning_content="Look.")], None),
    "tools": ([say("system", "Be brief."), ASK], [WEATHER, WEATHER]),
    "call": (
        [ASK, say("assistant", "", reasoning="Ask.", tool_calls=[call(1, place="Zürich", days=[0, 1])]), ANSWER],
        [WEATHER],
    ),
    "calls": (
        [
            ASK,
            say("assistant", "Looking.", tool_calls=[call(1, place="Oslo"), call(2, style={"brief": True})]),
            ANSWER,
            say("tool", "No such place", tool_call_id="call00002"),
            say("assistant", "Yes."),
            ASK,
        ],
        [WEATHER],
    ),
    "nulls": ([ASK, say("assistant", "Yes.", tool_calls=None, reasoning_content=None), ASK], None),
    "parts": ([say("user", [{"type": "text", "text": "One "}, {"type": "text", "text": "two"}])], None),
}
# Each is `reasoning` and `add_generation_prompt`.
SETTINGS = [(None, True), (True, True), (False, True), (None, False)]


def observe(render):
    """A checksum of each prompt that `render(messages, tools, reasoning, add_generation_prompt)` gives, or None."""

    def checksum(prompt):
        # The published templates are not ours to copy, so neither is their text. Llama 3's holds the date.
        return "refused" if prompt is None else f"{zlib.crc32(re.sub('Today Date: .*', '', prompt).encode()):08x}"

    return {
        name: " ".join(checksum(render(*conversation, *setting)) for setting in SETTINGS)
        for name, conversation in CONVERSATIONS.items()
    }
