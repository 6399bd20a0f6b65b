"""What a program can depend on: Python names, flags, JSON fields and routes, each as a set of plain facts.

`python -m tests.released.surface FILE` records the checked-out version's. A later version may only add to them.
What the manual does not show is left out, and so may change.
"""

import inspect
import io
import json
import re
import sys
import tempfile
from contextlib import redirect_stdout, suppress
from pathlib import Path
from unittest.mock import patch

from typer.main import get_command

import minillm
from minillm.commands import build_app, main
from minillm.selftest import checks
from tests.arch.cases import case_model
from tests.models import tiny_model
from tests.server.serving import CHAT, SHORT, serving
from tests.server.test_protocols import INFILL
from tests.talk import LETTERS, user

TOOL_TEMPLATE = (
    "{% if tools %}<tool_call>{% endif %}{% for m in messages %}{{ m.content }}{% endfor %}"
    "{% if enable_thinking %}<think>{% endif %}{# </think> #}"
)
TOOL = {"type": "function", "function": {"name": "f"}}
# The manual gives only examples of the calls of a Session and a Tokenizer, which test_surface.py follows.
SHOWN = {"Tokenizer": ["from_gguf", "encode", "decode"], "Logprob": ["token", "logprob", "top"]}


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
            for name in SHOWN.get(kind) or (name for name in dir(instance) if not name.startswith("_")):
                value = getattr(instance, name)
                yield f"{kind}.{name}: {type(value).__name__}"
                if inspect.ismethod(value) and kind in ("Model", "Generation"):
                    yield from parameters(f"{kind}.{name}", value)
    for name in minillm.__all__:
        yield from (f"{name} is a {base.__name__}" for base in getattr(getattr(minillm, name), "__mro__", ()))
    for function in (minillm.load, minillm.Logprob):
        yield from parameters(function.__name__, function)
    yield from (f"Options[{key}]" for key in minillm.Options.__optional_keys__)


def flag_facts(_):
    program = get_command(build_app())
    for name, command in {"": program, **program.commands}.items():
        for option in (option for option in command.params if not getattr(option, "hidden", False)):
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


def printed(*arguments):
    """A command's output. Only its shape matters here, so it measures and checks little."""
    with (
        patch("minillm.backends.cpu.timing.COLD_BYTES", 4 << 20),
        patch("minillm.measure.tuning._SECONDS_A_SHAPE", 0),
        patch("minillm.selftest.checks", lambda *given: [c for c in checks(*given) if re.match("DEQ|EXP$", c.name)]),
        redirect_stdout(io.StringIO()) as output,
        suppress(SystemExit),
    ):
        main(list(map(str, arguments)))
    return output.getvalue()


def json_facts(folder):
    path, text = tiny_model(folder, type_name="Q4_0"), Path(folder) / "text"
    text.write_text("once upon a time " * 20)
    bench = ["bench", path, "--backend", "cpu", "-t", 1, "-p", 2, "-n", 0, "-r", 1]
    commands = {
        "inspect": ["inspect", path],
        "tokenize": ["tokenize", path, "-p", "hi"],
        "perplexity": ["perplexity", path, "-f", text, "-c", 16, "--base", path, "--backend", "cpu"],
        "bench": bench,
        "bench --kernels": [*bench, "--kernels"],
        "bench --profile": [*bench, "--profile"],
        "tune": ["tune", path, "--backend", "cpu", "-t", 1, "-r", 1, "--save-to", Path(folder) / "profile.json"],
        "selftest": ["selftest", path, "--backend", "cpu"],
    }
    for name, arguments in commands.items():
        yield from fields(name, json.loads(printed(*arguments, "-o", "json")))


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
    answers = {
        "/v1/responses": {"input": "hi", "max_output_tokens": 3},
        "/v1/messages": {"messages": user("hi"), "max_tokens": 3},
        "/api/chat": {"messages": user("hi"), "options": {"num_predict": 3, "temperature": 0}},
        "/api/generate": {"prompt": "hi", "options": {"num_predict": 3, "temperature": 0}},
    }
    asks += [(f"{name} streamed", method, route, body | streamed) for name, method, route, body in asks]
    asks += [(route, "GET", route, None) for route in ("/health", "/v1/models", "/v1/models/a/b")]
    for route, body in answers.items():
        body |= {"model": "a/b"} | ({} if "options" in body else {"temperature": 0})
        asks += [
            (route, "POST", route, body | {"stream": False}),
            (f"{route} streamed", "POST", route, body | {"stream": True}),
        ]
        asks += [(f"{route} refused", "POST", route, "{")]
    others = {
        "/v1/messages/count_tokens": {"messages": user("hi")},
        "/api/show": {},
        "/infill": {"input_prefix": "a", "input_suffix": "b", "n_predict": 3, "temperature": 0},
        "/tokenize": {"content": "hi"},
        "/detokenize": {"tokens": [300]},
    }
    asks += [(route, "POST", route, body | {"model": "a/b"}) for route, body in others.items()]
    asks += [(route, "GET", route, None) for route in ("/models", "/api/tags", "/api/ps", "/api/version")]
    asks += [("head", "HEAD", "/health", None), ("wrong method", "GET", CHAT, None)]
    asks += [("no route", "GET", "/v1/nothing", None), ("no messages", "POST", CHAT, {"messages": []})]
    asks += [("too long", "POST", "/v1/completions", {"prompt": [300] * 600})]
    path = tiny_model(folder, **{"tokenizer.chat_template": TOOL_TEMPLATE}, **INFILL)
    # A quick completion can come whole in its last chunk.
    yield from set(answer_facts(path, asks)) - {"completion streamed.choices[].finish_reason: NoneType"}


def vector_facts(folder):
    routes = {
        "/v1/embeddings": {"input": ["a"]},
        "/api/embed": {"input": ["a"]},
        "/api/embeddings": {"prompt": "a"},
    }
    asks = [(route, "POST", route, body | {"model": "a/b"}) for route, body in routes.items()]
    yield from answer_facts(case_model(folder, "bert"), asks)
    ask = "/v1/rerank", "POST", "/v1/rerank", {"query": "a", "documents": ["b", "c"], "top_n": 1}
    yield from answer_facts(case_model(folder, "bert-ranking"), [ask])


def answer_facts(path, asks):
    with serving(path, "--alias", "a/b") as server:
        for name, method, route, body in asks:
            response, data = server.ask(body, route, method)
            yield f"{name}: {response.status} {response.getheader('content-type')}"
            for event in re.findall(r"^(?:data: )?(\{.*)", data.decode(), re.MULTILINE):
                yield from fields(name, json.loads(event))


PARTS = {
    "python": python_facts,
    "flags": flag_facts,
    "json": json_facts,
    "routes": route_facts,
    "vectors": vector_facts,
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        facts = {part: sorted(set(find(scratch))) for part, find in PARTS.items()}
    Path(sys.argv[1]).write_text(json.dumps(facts, indent=0) + "\n", encoding="utf-8")
