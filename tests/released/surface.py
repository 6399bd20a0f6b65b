"""What a program can depend on: Python names, flags, JSON fields and routes, each as a set of plain facts.

`python -m tests.released.surface FILE` records the checked-out version's. A later version may only add to them.
"""

import inspect
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from typer.main import get_command

import minillm
from minillm.commands import build_app
from minillm.standin import standin
from tests.models import tiny_model
from tests.server.serving import CHAT, SHORT, serving
from tests.talk import LETTERS, MINILLM

TOOL_TEMPLATE = (
    "{% if tools %}<tool_call>{% endif %}{% for m in messages %}{{ m.content }}{% endfor %}"
    "{% if enable_thinking %}<think>{% endif %}{# </think> #}"
)
TOOL = {"type": "function", "function": {"name": "f"}}


def parameters(name, function):
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = index if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else parameter.kind.description
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        yield f"{name}({place}: {parameter.name}{default})"


def python_facts(folder):
    with minillm.load(tiny_model(folder), backend="cpu") as model:
        generation = model.generate("a", max_tokens=2, logprobs=1, logit_bias=LETTERS)
        list(generation)
        for instance in (model, model.session(), model.tokenizer, generation, generation.logprobs[0]):
            kind = type(instance).__name__
            assert type(instance) is getattr(minillm, kind)
            for name in (name for name in dir(instance) if not name.startswith("_")):
                value = getattr(instance, name)
                yield f"{kind}.{name}: {type(value).__name__}"
                if inspect.ismethod(value):
                    yield from parameters(f"{kind}.{name}", value)
    for name in minillm.__all__:
        yield from (f"{name} is a {base.__name__}" for base in getattr(getattr(minillm, name), "__mro__", ()))
    for function in (minillm.load, minillm.Logprob, standin):
        yield from parameters(function.__name__, function)
    yield from (f"Options[{key}]" for key in minillm.Options.__optional_keys__)


def flag_facts(_):
    program = get_command(build_app())
    for name, command in {"": program, **program.commands}.items():
        for option in command.params:
            for flag in (*option.opts, *option.secondary_opts):
                start = f"minillm {name} {flag}"
                yield f"{start} = {option.default!r}"
                yield from (f"{start} {choice}" for choice in getattr(option.type, "choices", ()))
                yield from [f"{start} from {option.envvar}"] * bool(option.envvar)


def fields(name, value):
    """The path and the type of everything in a JSON value. Keys that are data, and not names, are left out."""
    yield f"{name}: {'number' if type(value) in (int, float) else type(value).__name__}"
    if isinstance(value, list):
        for item in value:
            yield from fields(f"{name}[]", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from fields(f"{name}.{'*' if name.endswith('top_logprobs[]') and 'chat' not in name else key}", item)


def json_facts(folder):
    path, text = tiny_model(folder, type_name="Q4_0"), Path(folder) / "text"
    text.write_text("once upon a time " * 20)
    bench = ["bench", path, "--backend", "cpu", "-p", 2, "-n", 0, "-r", 1]
    commands = {
        "inspect": ["inspect", path],
        "tokenize": ["tokenize", path, "-p", "hi"],
        "perplexity": ["perplexity", path, "-f", text, "-c", 16, "--base", path, "--backend", "cpu"],
        "bench": bench,
        "bench --kernels": [*bench, "--kernels"],
        "bench --profile": [*bench, "--profile"],
        "tune": ["tune", path, "--backend", "cpu", "-r", 1, "--save-to", Path(folder) / "profile.json"],
        "selftest": ["selftest", path, "--backend", "cpu"],
    }
    for name, arguments in commands.items():
        output = subprocess.check_output([*MINILLM, *map(str, arguments), "-o", "json"])
        yield from fields(name, json.loads(output))


def route_facts(folder):
    completion = {"prompt": "a", "max_tokens": 3, "logit_bias": LETTERS, "logprobs": 1, "seed": 1}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    chats = {
        "plain": SHORT | {"logprobs": True, "top_logprobs": 1, "n": 2},
        "reasoning": SHORT | {"reasoning_effort": "low"},
        "tools": SHORT
        | {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False}
        | {"max_tokens": 200, "logit_bias": None},
    }
    asks = [(f"chat {name}", "POST", CHAT, body) for name, body in chats.items()]
    asks += [("completion", "POST", "/v1/completions", completion)]
    asks += [(f"{name} streamed", method, route, body | streamed) for name, method, route, body in asks]
    asks += [(route, "GET", route, None) for route in ("/health", "/v1/models", "/v1/models/a/b")]
    asks += [("head", "HEAD", "/health", None), ("wrong method", "GET", CHAT, None)]
    asks += [("no route", "GET", "/v1/nothing", None), ("no messages", "POST", CHAT, {"messages": []})]
    asks += [("too long", "POST", "/v1/completions", {"prompt": [300] * 600})]
    path = tiny_model(folder, **{"tokenizer.chat_template": TOOL_TEMPLATE})
    with serving(path, "--alias", "a/b") as server:
        for name, method, route, body in asks:
            response, data = server.ask(body, route, method)
            yield f"{name}: {response.status} {response.getheader('content-type')}"
            for event in data.decode().removesuffix("data: [DONE]\n\n").split("data: "):
                yield from fields(name, json.loads(event)) if event else ()


PARTS = {"python": python_facts, "flags": flag_facts, "json": json_facts, "routes": route_facts}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        facts = {part: sorted(set(find(scratch))) for part, find in PARTS.items()}
    Path(sys.argv[1]).write_text(json.dumps(facts, indent=0) + "\n", encoding="utf-8")
