"""What tests of generation share."""

import sys

MINILLM = [sys.executable, "-m", "minillm"]

# In a tiny model's vocabulary, ids from 261 on are letters. With these alone, an answer is plain text and never ends.
LETTERS = dict.fromkeys(range(261), -100.0)

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"enum": ["cat", "hérisson"]}, "maxItems": 2},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
}


def user(text):
    return [{"role": "user", "content": text}]


def record_steps(model):
    """A list that gets the spans of each step from now on."""
    steps, step = [], model._engine.step

    def recording(spans):
        steps.append(spans)
        return step(spans)

    model._engine.step = recording
    return steps
