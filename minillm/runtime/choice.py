"""A request that writes nothing, but finds how likely each of some answers is.

The answers' tokens form a tree, whose root is the end of the prompt. Each node's logits are computed once. A sequence
walks to one leaf at a time, rewinding in between, and copies of it walk to others in the same steps.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import pairwise
from math import fsum

from minillm.backends.base import REWIND
from minillm.quant.maths import few_exps, log
from minillm.quant.weights import Floats
from minillm.runtime.request import Request
from minillm.runtime.sampling import logprob
from minillm.runtime.sequence import Runner, Sequence, check_finite
from minillm.runtime.settings import Settings
from minillm.text.tokenizer import Tokenizer

Tokens = tuple[int, ...]
_SETTINGS = Settings(seed=0, speculate=False)
_SEQUENCES_A_STEP = 8  # beyond these, a step's time is in its arithmetic, which sharing it does not save
_COPIED_BYTES = 256 << 20  # past this, copying the prompt's cache takes longer than the steps that it saves


class LabelTree:
    def __init__(self, labels: Mapping[str, Tokens], ends: Collection[int]) -> None:
        """Any of `ends` ends the turn."""
        self.labels, self.ends = labels, sorted(ends)
        self.branches = defaultdict[Tokens, set[int]](set)  # each node's next tokens
        for tokens in labels.values():
            self.branches[tokens].update(ends)
            for depth, token in enumerate(tokens):
                self.branches[tokens[:depth]].add(token)
        paths = sorted(labels.values())
        leaves = [path for path, after in zip(paths, [*paths[1:], ()], strict=True) if after[: len(path)] != path]
        # A leaf's walk computes the nodes that it does not share with the leaf before.
        shared = [-1, *(shared_length(*pair) for pair in pairwise(leaves))]
        self.walks = {leaf: len(leaf) - depth for leaf, depth in zip(leaves, shared, strict=True)}
        self.depth = max(map(len, leaves))


def shared_length(*paths: Collection[int]) -> int:
    return next((at for at, column in enumerate(zip(*paths, strict=False)) if len({*column}) > 1), min(map(len, paths)))


class Choice(Request):
    def __init__(self, prompt: list[int], tree: LabelTree, runner: Runner, tokenizer: Tokenizer) -> None:
        super().__init__(prompt, _SETTINGS, tokenizer, None)
        self._tree, self._runner = tree, runner
        self._unfinished = dict(tree.walks)
        self._logprobs: dict[Tokens, float] = {}  # of each path's last token
        self._copies: list[Sequence] = []

    def sequences(self, slot: Sequence, requests: int) -> list[Sequence]:
        """Those with tokens to compute in a step that so many requests share. `slot` began with the prompt."""
        root = self.prompt_tokens
        if not self._path(slot):  # it starts, or starts again after an interrupt or a fallback
            self._copies = []
            slot.mark(root)
        walking = {self._path(each): each for each in (slot, *self._copies) if each.pending}
        walking = {leaf: each for leaf, each in walking.items() if leaf in self._unfinished}
        idle = [each for each in (slot, *self._copies) if each not in walking.values()]
        leaves = [leaf for leaf in self._unfinished if leaf not in walking]
        if slot.computed >= root:
            size = slot.bytes + REWIND * self._runner.position_bytes  # a cache grows by about that much at a time
            affordable = min(_SEQUENCES_A_STEP // requests - 1, int(_COPIED_BYTES // size))
            idle += [self._copy(slot) for _ in range(min(affordable - len(self._copies), len(leaves) - len(idle)))]
        for sequence, leaf in zip(idle, leaves, strict=False):
            kept = root + min(shared_length(self._path(sequence), leaf), len(leaf) - self._unfinished[leaf])
            sequence.rewind(kept)
            sequence.extend([*self.history[kept:], *leaf[max(0, kept - root) :]])
            walking[leaf] = sequence
        return list(walking.values())

    def _copy(self, slot: Sequence) -> Sequence:
        copy = Sequence(self._runner)
        copy.start(
            self.prompt._replace(tokens=[*self.history, 0]), slot, [self.prompt_tokens]
        )  # the last is not copied
        copy.rewind(self.prompt_tokens)
        self._copies.append(copy)
        return copy

    def _path(self, sequence: Sequence) -> Tokens:
        return tuple(sequence.tokens[self.prompt_tokens :])

    def scored(self, sequence: Sequence) -> int:
        """How many of its last tokens need logits."""
        return self._tree.walks[self._path(sequence)]

    def read(self, sequence: Sequence, logits: Floats) -> None:
        """Take the logits of the last tokens that the sequence computed."""
        leaf = self._path(sequence)
        for depth, row in enumerate(logits[:, : len(self.tokenizer)], len(leaf) - sequence.pending - len(logits) + 1):
            check_finite(row)
            top = logprob(row, int(row.argmax()), 0)
            for token in self._tree.branches[leaf[:depth]]:
                self._logprobs[(*leaf[:depth], token)] = top.logprob + row.item(token) - row.item(top.token)
        if not sequence.pending:
            del self._unfinished[leaf]
        if not self._unfinished:
            self._copies, self.finish_reason = [], "stop"

    def cancel(self, error: Exception | None = None) -> None:
        super().cancel(error)
        self._copies = []

    @property
    def likelihoods(self) -> dict[str, float]:
        """The log-probability that the whole answer is each label."""
        return {label: self._likelihood(tokens) for label, tokens in self._tree.labels.items()}

    def _likelihood(self, tokens: Tokens) -> float:
        ends = [self._logprobs[(*tokens, end)] for end in self._tree.ends]
        ending = max(ends) + log(fsum(few_exps(each - max(ends) for each in ends)))
        return fsum([*(self._logprobs[tokens[: depth + 1]] for depth in range(len(tokens))), ending])

    @property
    def probabilities(self) -> dict[str, float]:
        """Given that the answer is one of the labels."""
        likelihoods = self.likelihoods
        peak = max(likelihoods.values())
        total = fsum(weights := few_exps(each - peak for each in likelihoods.values()))
        return {label: weight / total for label, weight in zip(likelihoods, weights, strict=True)}

    @property
    def best(self) -> str:
        likelihoods = self.likelihoods
        return max(likelihoods, key=likelihoods.__getitem__)
