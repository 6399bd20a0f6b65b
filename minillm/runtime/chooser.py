"""Labels and a conversation to a `Choice`, with the tokens that the model would write for each label."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache

from minillm.errors import ContextError, InputError
from minillm.runtime.chat import prepare_chat
from minillm.runtime.choice import Choice, LabelTree, shared_length
from minillm.runtime.runtime import Runtime
from minillm.runtime.settings import Settings
from minillm.text.chat.template import Objects
from minillm.text.tokenizer import require_unicode

MOST_LABELS = 10_000
_QUESTION = {"role": "user", "content": "Hi"}  # stands for any, since a label's tokens depend only on what adjoins it


class Chooser:
    def __init__(self, runtime: Runtime, labels: Iterable[str]) -> None:
        self._runtime, self._template, self.labels = runtime, runtime.template, _checked(labels)
        for label in self.labels:
            runtime.check_length(label)
        self._tree_after = lru_cache(1)(self._build_tree)

    def request(self, messages: Objects) -> Choice:
        """A last message of the assistant's is the start of the answer, which each label goes on from."""
        runtime = self._runtime
        turn = prepare_chat(runtime, messages, Settings(), default_reasoning=False)
        last = messages[-1]
        goes_on = len(messages) > 1 and last["role"] == "assistant" and not last.get("tool_calls")
        tree, joined = self._tree_after(last["content"] if goes_on and isinstance(last.get("content"), str) else "")
        prompt = turn.prompt[: len(turn.prompt) - joined]
        if not prompt:
            raise InputError("the prompt is empty")
        if len(prompt) + tree.depth > runtime.context:
            raise ContextError(
                f"the prompt has {len(prompt)} tokens and the longest label {tree.depth}, which do not fit in a "
                f"context of {runtime.context}; shorten them{runtime.more_room}"
            )
        choice = Choice(prompt, tree, runtime.runner, runtime.tokenizer)
        choice.chunks = turn.chunks
        return choice

    def _build_tree(self, begun: str) -> tuple[LabelTree, int]:
        """With it comes the number of the prompt's last tokens that merge with a label, and so belong to the tree."""
        template, (space, ends) = self._template, self._frame()

        def answered(text: str) -> list[int]:
            return template.encode([_QUESTION, {"role": "assistant", "content": text}], reasoning=False)

        opening, answers = answered(begun), [answered((begun or space) + label) for label in self.labels]
        root = shared_length(opening, *answers)
        paths = {label: tuple(answer[root:]) for label, answer in zip(self.labels, answers, strict=True)}
        spelled = {path: label for label, path in paths.items()}
        for label, path in paths.items():
            if not path or spelled[path] != label:
                other = repr(spelled[path]) if path else "no answer"
                raise InputError(f"the model's tokenizer cannot tell the label {label!r:.100} from {other:.100}")
        return LabelTree(paths, ends), len(opening) - root

    def _frame(self) -> tuple[str, frozenset[int]]:
        """The space that the template puts before a finished answer, if it does, and what may end the answer."""
        template, tokenizer, answer = self._template, self._runtime.tokenizer, "Yes!"
        with suppress(InputError):
            whole = template.render([_QUESTION, {"role": "assistant", "content": answer}], open_turn=False)
            before, _, after = whole.rpartition(answer)
            written = [token for token in tokenizer.encode(after, special=True) if token in tokenizer.end_ids]
            space = " " * (before == template.render([_QUESTION]) + " ")
            if ends := frozenset(written[:1] or tokenizer.end_ids):
                return space, ends
        if not tokenizer.end_ids:
            raise InputError("the model has no token that ends its turn, so a whole label has no likelihood")
        return "", tokenizer.end_ids


def _checked(labels: Iterable[str]) -> list[str]:
    if isinstance(labels, str | bytes) or not isinstance(labels, Iterable):
        raise InputError(f'the labels must be a list such as ["yes", "no"], not {labels!r:.100}')
    labels = list(labels)
    if not 1 <= len(labels) <= MOST_LABELS:
        raise InputError(f"give 1 to {MOST_LABELS:,} labels to choose from, not {len(labels):,}")
    for label in labels:
        if not (isinstance(label, str) and label.strip()):
            raise InputError(f"each label must be a string that is not blank, not {label!r:.100}")
        require_unicode(label)
    if repeated := [label for label, count in Counter(labels).items() if count > 1]:
        raise InputError(f"the label {repeated[0]!r:.100} is given more than once")
    return labels
