"""Shows a model the schema that its answer must follow. A grammar fixes the form, but says nothing of the meaning."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

_INSTRUCTION = "Answer in JSON that fits this schema:\n{}\n\n"


def with_schema(messages: Sequence[Mapping[str, Any]], schema: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """It opens the user's last message, so a default system message stays, and a batch's rows share it."""
    instruction, shown = _INSTRUCTION.format(json.dumps(schema, ensure_ascii=False)), list(messages)
    for at in reversed(range(len(shown))):
        match shown[at]:
            case {"role": "user", "content": str(text)}:
                shown[at] = {**shown[at], "content": instruction + text}
            case {"role": "user", "content": [*parts]}:
                shown[at] = {**shown[at], "content": [{"type": "text", "text": instruction}, *parts]}
            case _:
                continue
        return shown
    return [{"role": "system", "content": instruction.strip()}, *shown] if shown else shown
