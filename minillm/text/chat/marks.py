"""Tells the control tokens that a chat template writes from the same text in a message.

Escaping the messages would not do: templates cut, join and search them, and can put `<|im_end|>` together from
harmless parts. So messages pass through untouched, and the template's own strings are marked instead. The marks are
lone surrogates, which no message may hold.
"""

import re
from collections.abc import Callable
from typing import Any

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from minillm.text.chat.sandbox import apply_filter

WHOLE = "\ud800"  # Stands before a control token that the template spells out.
OPENED = "\ud801"  # Ends a string that opens a tag, as in '<|' + role + '|>'.
# The methods and filters whose first argument is looked for, not written.
_SEARCHES = re.compile(
    r"[lr]?(split|strip|find|index|partition)|(starts|ends)with|remove(pre|suf)fix|count|replace|trim"
)


def mark(text: str, starts: list[int]) -> str:
    """Mark one of the template's strings, given where its control tokens start."""
    marked = WHOLE.join(text[start:end] for start, end in zip([0, *starts], [*starts, len(text)], strict=True))
    return marked + OPENED * text.endswith(("<", "<|", "<｜", "["))


def unmark(value: Any) -> Any:
    if isinstance(value, str):
        return value.replace(WHOLE, "").replace(OPENED, "")
    return type(value)(map(unmark, value)) if type(value) in (list, tuple) else value


def find_marks(marked: str) -> set[tuple[int, str]]:
    """Each mark, with its position in the unmarked text."""
    matches = re.finditer(f"[{WHOLE}{OPENED}]", marked)
    return {(match.start() - count, match[0]) for count, match in enumerate(matches)}


class Marker(NodeTransformer):
    """Marks a template's strings, and unmarks what it compares or looks for, so that `'</think>' in content` holds."""

    def __init__(self, mark_string: Callable[[str], str]) -> None:
        self._mark_string = mark_string

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.TemplateData):
            node.data = self._mark_string(node.data)
        elif isinstance(node, nodes.Const) and isinstance(node.value, str):
            node.value = self._mark_string(node.value)
        elif isinstance(node, nodes.Compare | nodes.Operand):
            node.expr = _unmarked(node.expr)
        elif isinstance(node, nodes.Call | nodes.Filter) and node.args:
            name = node.name if isinstance(node, nodes.Filter) else getattr(node.node, "attr", "")
            if _SEARCHES.fullmatch(name):
                node.args[0] = _unmarked(node.args[0])
        return node


def _unmarked(node: nodes.Expr) -> nodes.Expr:
    if isinstance(node, nodes.Const):
        node.value = unmark(node.value)
        return node
    return apply_filter("unmark", node)
