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


def runtime_of(wrapper):
    """What a public class wraps: a Model's Runtime, or a Generation's Request."""
    return wrapper._inner  # noqa: SLF001


def engine_of(model):
    return runtime_of(model).runner.engine


def record_steps(model):
    """A list that gets the spans of each step from now on."""
    steps, step = [], engine_of(model).step

    def recording(spans, keep=True):
        steps.append(spans)
        return step(spans, keep)

    engine_of(model).step = recording
    return steps
