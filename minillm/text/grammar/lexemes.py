"""Writes a GBNF grammar as llguidance's Lark, keeping its language.

GBNF has no lexer. llguidance has one, which makes it fast, and which takes every character that it can and never goes
back. So each part of the grammar without recursion becomes a lexeme, unless it could take a character that belongs to
what follows. Then its own parts are tried, down to single characters.

llguidance 1.9's `gbnf_to_lark` makes a lexeme of every rule without recursion. So llama.cpp's `arithmetic.gbnf` loses
"1+1=2\\n", since the white space after a term takes the line break that must follow it. Single characters throughout
would be right, but are about fifteen times slower, and exceed the time limit on `([^\\n]{1,200} "\\n"?){1,5}`.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import reduce
from itertools import count, pairwise
from operator import or_

from minillm.text.grammar.gbnf import Node

_ASCII = 2**128 - 1
_OTHERS = 2**128  # one bit for every other character, since the lexer commits itself at a first byte
_TOKEN = 2**129
_EFFORT = 400_000  # states to visit, before settling for single characters


def nodes_under(root: Node) -> list[Node]:
    nodes, seen = [root], {root}
    for node in nodes:
        nodes += (new := [part for part in node.parts if part not in seen])
        seen.update(new)
    return nodes


def as_lark(nodes: list[Node], tokens: Mapping[Node, Iterable[int]]) -> str:
    """`nodes` starts with the root, and `tokens` has the ids to write for each node of that kind."""
    lexemes = _lexemes(nodes)
    numbers = {node: number for number, node in enumerate(nodes)}

    def name(node: Node) -> str:
        if node.kind == "characters":
            return f"/{_pattern(node)}/"
        return f"{'T' if node in lexemes else 'r'}{numbers[node]}"

    def body(node: Node) -> str:
        if node.kind == "tokens":
            return " | ".join(f"<[{token}]>" for token in tokens[node])
        if node.kind == "repeat":
            return f"{name(node.parts[0])}{{{node.least},{node.most or ''}}}"
        if node.kind == "sequence" and node in lexemes and {part.kind for part in node.parts} == {"characters"}:
            return f"/{''.join(map(_pattern, node.parts))}/"
        return (" | " if node.kind == "choice" else " ").join(map(name, node.parts)) or '""'

    rules = (f"{name(node)}: {body(node)}" for node in nodes if node.kind != "characters")
    return "\n".join([f"start: {name(nodes[0])}", *rules])


def _pattern(node: Node) -> str:
    # A regular expression cannot name a surrogate, and no text holds one.
    ranges = [cut for low, high in node.ranges for cut in ((low, min(high, 0xD7FF)), (max(low, 0xE000), high))]
    inside = "".join(f"\\x{{{low:x}}}-\\x{{{high:x}}}" for low, high in ranges if low <= high) or r"^\s\S"
    return f"[^[{inside}]]" if node.negated else f"[{inside}]"


def _regular(nodes: list[Node], barred: set[Node]) -> set[Node]:
    """Those that reach no cycle and nothing barred."""
    users, unknown = defaultdict(list), {node: len(node.parts) + (node in barred) for node in nodes}
    for node in nodes:
        for part in node.parts:
            users[part].append(node)
    found = [node for node in nodes if not unknown[node]]
    for node in found:
        for user in users[node]:
            unknown[user] -= 1
            if not unknown[user]:
                found.append(user)
    return set(found)


def _lexemes(nodes: list[Node]) -> set[Node]:
    barred, effort = {node for node in nodes if node.kind == "tokens"}, _Effort()
    try:
        while nodes[0] not in (lexemes := _regular(nodes, barred)):
            effort.spend(len(nodes))
            if not (greedy := _Automaton(nodes[0], lexemes, effort).greedy()):
                break
            barred |= greedy
    except _OutOfEffortError:
        return set()
    return lexemes


class _OutOfEffortError(Exception):
    pass


class _Effort:
    left = _EFFORT

    def spend(self, steps: int) -> None:
        self.left -= steps
        if self.left < 0:
            raise _OutOfEffortError


class _Automaton:
    """Takes all that the grammar does and more: it counts no repeats, and a rule may return to any of its callers."""

    def __init__(self, root: Node, lexemes: set[Node], effort: _Effort) -> None:
        self._effort = effort
        self._skips = skips = defaultdict[int, list[int]](list)  # the states that follow on no character
        self._moves: dict[int, tuple[int, int, Node]] = {}  # on these characters, to this state, within this lexeme
        self._exits: dict[int, int] = {}  # from the end of a lexeme
        rules: dict[Node, tuple[int, int]] = {}
        states = count(2)
        work: list[tuple[Node, int, int, Node | None]] = [(root, 0, 1, None)]
        while work:
            effort.spend(3)
            node, start, end, lexeme = work.pop()
            first, last = next(states), next(states)
            skips[start].append(first)
            if lexeme is None and (node in lexemes or node.kind == "tokens"):
                self._exits[last], lexeme = end, node
            else:
                skips[last].append(end)
            if lexeme and node.ranges:
                self._moves[first] = _bits(node), last, lexeme
            elif node.kind == "reference" and lexeme is None:
                if (rule := node.parts[0]) not in rules:
                    rules[rule] = next(states), next(states)
                    work.append((rule, *rules[rule], None))
                skips[first].append(rules[rule][0])
                skips[rules[rule][1]].append(last)
            elif node.kind == "sequence" and node.parts:
                joints = pairwise([first, *(next(states) for _ in node.parts[1:]), last])
                work += [(part, *joint, lexeme) for part, joint in zip(node.parts, joints, strict=True)]
            else:
                work += [(part, first, last, lexeme) for part in node.parts]
                if not node.parts or (node.kind == "repeat" and node.least == 0):
                    skips[first].append(last)
                if node.kind == "repeat" and node.most != 1:
                    skips[last].append(first)

    def greedy(self) -> set[Node]:
        """The lexemes that can go on with a character, where one has ended and the next could start with it."""
        greedy: set[Node] = set()
        work = list(self._successors(self._reach([0], leaving=True)))
        seen = set(work)
        starters: dict[frozenset[int], int] = {}  # the characters that can start a lexeme after these exits
        while work:
            inside = self._reach(work.pop(), leaving=False)
            successors = self._successors(inside)
            exits = frozenset(self._exits[state] for state in inside if state in self._exits)
            if exits not in starters:
                after = self._reach(exits, leaving=True)
                starters[exits] = reduce(or_, (bits for bits, _, _ in self._moves_from(after)), 0)
                successors |= self._successors(after)
            greedy.update(lexeme for bits, _, lexeme in self._moves_from(inside) if bits & starters[exits])
            work += successors - seen
            seen |= successors
        return greedy

    def _reach(self, states: Iterable[int], leaving: bool) -> set[int]:
        work = list(states)
        reached = set(work)
        for state in work:
            exits = [self._exits[state]] if leaving and state in self._exits else []
            for other in self._skips[state] + exits:
                if other not in reached:
                    reached.add(other)
                    work.append(other)
        self._effort.spend(len(work))
        return reached

    def _moves_from(self, states: set[int]) -> list[tuple[int, int, Node]]:
        return [self._moves[state] for state in states if state in self._moves]

    def _successors(self, states: set[int]) -> set[frozenset[int]]:
        """Where each character leads."""
        moves, classes = self._moves_from(states), {_ASCII | _OTHERS | _TOKEN}
        for bits in {bits for bits, _, _ in moves}:
            classes = {part for each in classes for part in (each & bits, each & ~bits) if part}
        self._effort.spend(len(classes) * len(moves) // 4)
        return {frozenset(state for bits, state, _ in moves if bits & each) for each in classes}


def _bits(node: Node) -> int:
    if node.kind == "tokens":
        return _TOKEN
    bits = reduce(or_, ((2 << min(high, 128)) - (1 << min(low, 128)) for low, high in node.ranges))
    return ~bits & _ASCII | _OTHERS if node.negated else bits
