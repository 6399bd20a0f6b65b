"""Runs an untrusted Jinja template as `transformers` would, within a budget of time and memory.

Jinja's own sandbox keeps a template away from Python, but lets it loop for ever or fill the memory. So every loop,
call and operation that makes a value reports to a budget, and those that can multiply a size ask first.
"""

import functools
import json
import re
import string
import time
from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping, ValuesView
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from minillm.errors import InputError

MAX_SOURCE = 1 << 17  # Characters. Gemma 4's template, a long one, has an eighth of that.
# What one rendering may use: a base, and a share for each character of the conversation.
SECONDS, SECONDS_PER_CHARACTER = 2.0, 1e-4  # Gemma 4's takes time as the square of the number of messages.
SIZE, SIZE_PER_CHARACTER = 1 << 20, 16
VALUES = 64  # All the values that it makes may add up to this many times the largest allowed.
MAX_INTEGER_BITS = 4096

# Left out: whatever pads or repeats by a count (center, zfill, batch, ...), and whatever is for HTML.
FILTERS = """abs capitalize count d default dictsort e escape first float format groupby indent int items join last
    length list lower map max min reject rejectattr reverse safe select selectattr sort string title trim
    truncate unique upper wordcount"""
REFUSED_METHODS = {"center", "ljust", "rjust", "zfill", "expandtabs", "translate", "encode", "to_bytes", "fromkeys"}


class Budget:
    def __init__(self, characters: int) -> None:
        self.seconds = SECONDS + SECONDS_PER_CHARACTER * characters
        self.size = SIZE + SIZE_PER_CHARACTER * characters
        self._left = VALUES * self.size
        self._deadline = time.thread_time() + self.seconds  # CPU time, so that a busy machine fails no template.
        self._clock_due = 0.0

    def spend(self, size: int) -> None:
        self._left -= size
        if size > self.size or self._left < 0:
            raise SecurityError(f"it makes too much text (the limit is {self.size:,} characters)")
        if (now := time.monotonic()) > self._clock_due:  # Reading CPU time is a system call.
            self._clock_due = now + 0.01
            if time.thread_time() > self._deadline:
                raise SecurityError(f"it runs too long (the limit is {self.seconds:.0f} s)")

    def measure(self, value: Any) -> int:
        """About how long a value is when written out. A list can hold another many times over, at no cost till then."""
        size, waiting = 0, [value]
        while waiting and size <= self.size:
            value = waiting.pop()
            if isinstance(value, str):
                size += len(value)
            elif isinstance(value, int):
                size += value.bit_length() // 3 if value.bit_length() <= MAX_INTEGER_BITS else self.size + 1
            elif isinstance(value, Mapping):
                size += 2 * len(value)
                waiting += [*value, *value.values()]
            elif isinstance(value, list | tuple | set | ItemsView | KeysView | ValuesView):
                size += 2 * len(value)
                waiting += value
        self.spend(0 if size <= self.size else size)
        return size


_budget: ContextVar[Budget] = ContextVar("budget")


def _checked(value: Any) -> Any:
    """Charge for a value that the template has made."""
    budget = _budget.get()
    if isinstance(value, str):
        budget.spend(len(value))
    elif isinstance(value, bool):  # Each turn of each loop comes here.
        budget.spend(0)
    else:
        budget.measure(value)
        budget.spend(8 * len(value) if isinstance(value, list | tuple | dict) else 0)
    return value


def _ask(name: str, subject: Any, arguments: list[Any]) -> None:
    """Charge beforehand for a filter or method whose result, or work, is the product of its inputs' sizes."""
    budget = _budget.get()
    size = budget.measure(arguments)
    if name == "join":
        budget.spend(len(subject) * size)
    elif name == "replace":
        budget.spend(str(subject).count(str(arguments[0])) * size)
    elif name in ("indent", "tojson") and arguments:
        width = size + sum(abs(number) for number in arguments if isinstance(number, int))
        lines = len(str(subject).splitlines()) + 1 if name == "indent" else _indents(subject)
        budget.spend(lines * width)
    elif name in ("%", "format", "format_map"):
        budget.spend(_fields(str(subject), percent=name == "%") * (size + 999))  # The most that three digits pad.
    elif name in ("rfind", "rindex", "rsplit", "rpartition", "strip", "lstrip", "rstrip", "trim"):
        budget.spend(len(str(subject)) * size // 256)  # These can compare every pair of characters, though quickly.


def _fields(layout: str, percent: bool) -> int:
    """How many values a format string takes. None may have a width of over three digits, or a computed one."""
    if percent:
        widths = re.findall(r"%([^A-Za-z%]*)[A-Za-z%]", layout + "s")
    else:
        widths = [spec for *_, spec, _ in string.Formatter().parse(layout) if spec is not None]
    if any(len(width) > 3 or set(width) & set("*{(") for width in widths):
        raise SecurityError("it formats a value with a width that is not allowed")
    return len(widths)


def _indents(value: Any, depth: int = 1) -> int:
    """How many indents JSON takes for a value."""
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return depth + sum(_indents(child, depth + 1) for child in children)


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """A filter or a test that reports to the budget."""
    first = int(hasattr(function, "jinja_pass_arg"))  # Some take Jinja's state before their subject.

    @functools.wraps(function)
    def metered(*args: Any, **kwargs: Any) -> Any:
        state, (subject, *rest) = args[:first], args[first:]
        if name == "join":
            subject = _checked(list(subject))
        if rest or kwargs:
            _ask("%" if name == "format" else name, subject, [*rest, *kwargs.values()])
        result = function(*state, subject, *rest, **kwargs)
        # A lazy filter would hide its items from the budget, and a long chain of them overflows the C stack.
        return iter(_checked(list(result))) if isinstance(result, Iterator) else _checked(result)

    return metered


def _replace(text: Any, old: Any, new: Any, /, count: int = -1) -> str:
    """Unlike Jinja's, it takes its strings only in this order, so `_ask` knows which is which."""
    return str(text).replace(str(old), str(new), count)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Unlike Jinja's, it keeps the order of keys and escapes nothing for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: object) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {str(message)[:300]}")


class _Namespace(Namespace):
    def __getattribute__(self, name: str) -> Any:
        # Python's own attributes are never the template's to supply.
        return object.__getattribute__(self, name) if name.startswith("__") else Namespace.__getattribute__(self, name)

    def __repr__(self) -> str:
        return "<Namespace>"  # Without its contents, which the budget does not see.


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def apply_filter(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Meter(NodeTransformer):
    """Adds a report to the budget wherever Jinja offers no hook."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.test = apply_filter("checked", node.test or nodes.Const(True, lineno=node.lineno))
        elif isinstance(node, nodes.Concat):
            return apply_filter("join", nodes.List(node.nodes, lineno=node.lineno))
        sliced = isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        built = isinstance(node, nodes.List | nodes.Dict | nodes.Compare)
        if sliced or built or (isinstance(node, nodes.Tuple) and node.ctx == "load"):
            return apply_filter("checked", node)
        return node


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "-", "*", "**", "%"))

    def __init__(self, **filters: Callable[..., Any]) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[loopcontrols, _Generation],
            finalize=_checked,
            optimized=False,
        )
        filters.update({name: self.filters[name] for name in FILTERS.split()}, replace=_replace, tojson=_tojson)
        self.filters = {name: _metered(name, function) for name, function in filters.items()} | {"checked": _checked}
        tests: dict[str, Any] = self.tests
        self.tests = {name: _metered("test", function) for name, function in tests.items()}
        self.globals = {
            "range": self.globals["range"],
            # Functions, since the classes would hand out their unbound methods.
            "dict": lambda *args, **kwargs: dict(*args, **kwargs),
            "namespace": lambda *args, **kwargs: _Namespace(*args, **kwargs),
            "raise_exception": _raise_exception,
            "strftime_now": lambda layout: datetime.now().strftime(layout[:256]),
        }

    def build(self, source: str, rewrite: NodeTransformer) -> Template:
        """Compile a template, after `rewrite` has changed its syntax tree."""
        if len(source) > MAX_SOURCE:
            raise SecurityError(f"it is longer than the limit of {MAX_SOURCE:,} characters")
        tree = _Meter().visit(rewrite.visit(self.parse(source)))
        return self.from_string(tree.set_environment(self))

    @staticmethod
    def run(template: Template, variables: dict[str, Any], characters: int) -> str:
        """Render, with the budget for a conversation of so many characters."""
        previous = _budget.set(Budget(characters))
        try:
            return template.render(variables)
        finally:
            _budget.reset(previous)

    @staticmethod
    def concat(parts: Any) -> str:  # type: ignore[override]
        budget, kept, size = _budget.get(), [], 0
        for part in parts:
            kept.append(part)
            if (size := size + len(part)) > budget.size:
                break
        budget.spend(size)
        return "".join(kept)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        # Jinja hands out `str.format` inside a wrapper of its own.
        subject = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        name = getattr(function, "__name__", "") if subject is not None else ""
        if name in REFUSED_METHODS:
            raise SecurityError(f"it calls {name}(), which is not allowed")
        # Jinja passes its own variables along with the template's.
        arguments = [*args, *(value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars"))]
        if name == "join" and len(args) == 1:
            args = (_checked(list(args[0])),)
            subject, arguments = args[0], [subject]
        _ask(name, subject, arguments)
        return _checked(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        if operator == "%" and isinstance(left, str):
            _ask("%", left, [right])
        elif operator == "**" and abs(right) > MAX_INTEGER_BITS / 64:
            raise SecurityError("it raises a number to too high a power")
        elif operator == "*":
            for sequence, count in ((left, right), (right, left)):
                if isinstance(sequence, str | list | tuple) and isinstance(count, int):
                    budget.spend(budget.measure(sequence) * max(count, 0))
        return _checked(super().call_binop(context, operator, left, right))
