"""The special tokens and the prompt that go around a text, or a pair of texts, for a model that embeds or ranks."""

import re
from functools import cached_property
from typing import NamedTuple

from minillm.errors import InputError, ModelError
from minillm.files.metadata import Metadata
from minillm.text.tokenizer import Tokenizer, require_unicode

_PLACEHOLDER = re.compile(r"\{(query|document)\}")
_CHARACTERS_A_TOKEN = 32  # No text that anybody means to embed has more, on average.
_ALWAYS_READ = 1 << 20  # characters
_UNSETTLED = 128  # The last tokens of a cut text, which what follows could change.


class Framed(NamedTuple):
    tokens: list[int]
    second: int  # where the second text starts
    unpooled: int = 0  # the leading tokens that the pooling leaves out


class Framer:
    """A text is always text, even where it spells a control token. A `limit` cuts texts, and never what frames them."""

    def __init__(self, tokenizer: Tokenizer, metadata: Metadata, prompt: str | None = None) -> None:
        """`prompt` takes the place of the model's default one."""
        self._tokenizer, self._template = tokenizer, metadata.text("tokenizer.chat_template.rerank", "")
        self._metadata, architecture = metadata, metadata.text("general.architecture", "")
        context = metadata.integer(f"{architecture}.context_length", 0)
        self._most_characters = max(_ALWAYS_READ, _CHARACTERS_A_TOKEN * context)
        # Older files say nothing of BERT's frame, which never varies.
        bert, self._typed = architecture.endswith("bert"), metadata.text("tokenizer.ggml.model") == "bert"
        ends = self._typed or metadata.flag("tokenizer.ggml.add_eos_token", bert)
        doubled = not self._typed and metadata.flag("tokenizer.ggml.add_sep_token", bert)
        self._start = _wanted(tokenizer.bos_id, bert or tokenizer.add_bos)
        self._end = _wanted(tokenizer.eos_id, ends)
        self._between = self._end * (1 + doubled)
        prompt = metadata.text(f"{architecture}.default_prompt", "") if prompt is None else prompt
        controls, self._prompt = self._split_prompt(prompt)
        self._start += controls
        self.unpooled = 0
        if metadata.flag(f"{architecture}.pooling_skips_prompt", False) and prompt:
            # As in sentence-transformers: the length of the prompt framed alone, less a last special token.
            alone = self.text("").tokens
            self.unpooled = len(alone) - bool(self._end or tokenizer.control_ids.intersection(alone[-1:]))
        #: How many of a vector's numbers the publisher keeps, if not all.
        self.dimensions = max(0, metadata.integer(f"{architecture}.default_dimensions", 0))

    def with_prompt(self, name: str | None) -> "Framer":
        """One that puts the model's prompt of this name before each text."""
        if name is None:
            return self
        prefix = self._metadata.text("general.architecture", "") + ".prompts."
        names = [key.removeprefix(prefix) for key in self._metadata if key.startswith(prefix)]
        if name not in names:
            remedy = f"its prompts are {', '.join(names):.500}" if names else "put any prefix before the texts yourself"
            raise InputError(f"the model has no prompt named {name!r:.100}; {remedy}")
        return Framer(self._tokenizer, self._metadata, self._metadata.text(prefix + name))

    def _split_prompt(self, prompt: str) -> tuple[list[int], str]:
        """Its ids up to its last control token, and the rest, whose end may merge with the text that follows."""
        tokenizer = self._tokenizer
        ids = tokenizer.encode(prompt[: self._most_characters], special=True)
        while ids and ids[-1] not in tokenizer.control_ids:
            ids.pop()
        return ids, prompt.rpartition(tokenizer.piece(ids[-1], special=True).decode())[2] if ids else prompt

    def text(self, text: str, limit: int | None = None) -> Framed:
        room = _less(limit, len(self._start) + len(self._end))
        tokens = self._start + self._encode(self._prompt + self._readable(text, room), room)[:room] + self._end
        return Framed(tokens, len(tokens), self.unpooled)

    def pair(self, query: str, document: str, limit: int | None = None) -> Framed:
        if self._template:
            return self._filled({"query": query, "document": document}, limit)
        room = _less(limit, len(self._start) + len(self._between) + len(self._end))
        first, second = self._encode(self._prompt + self._readable(query, room), room), self._encode(document, room)
        if room is not None:  # Hugging Face's rule: the longer text loses tokens until both fit.
            shorter, longer = sorted((first, second), key=len)
            del shorter[room // 2 :], longer[room - len(shorter) :]
        first = self._start + first + self._between
        tokens = first + second + self._end
        return Framed(tokens, len(first if self._typed else tokens))  # RoBERTa gives both texts one type.

    def _filled(self, texts: dict[str, str], limit: int | None) -> Framed:
        """As Qwen3-Reranker's makers do, cut the end of the turn that holds the texts."""
        before, turn, after = self._template_parts
        room = _less(limit, len(before) + len(after))
        texts = {name: self._readable(text, room) for name, text in texts.items()}
        tokens = before + self._encode(_PLACEHOLDER.sub(lambda found: texts[found[1]], turn), room)[:room] + after
        return Framed(tokens, len(tokens))

    @cached_property
    def _template_parts(self) -> tuple[list[int], str, list[int]]:
        """The text around the placeholders, out to the nearest control tokens, and the ids on either side of it."""
        tokenizer, template = self._tokenizer, self._template
        ids = tokenizer.encode(template, special=True)
        controls = [at for at, token in enumerate(ids) if token in tokenizer.control_ids]
        for left, right in zip([-1, *controls], [*controls, len(ids)], strict=True):
            turn = tokenizer.decode(ids[left + 1 : right])
            if sorted(_PLACEHOLDER.findall(turn)) == ["document", "query"]:
                return ids[: left + 1], turn, ids[right:]
        raise ModelError("the model's rerank template must hold {query} and {document}, once each and in one turn")

    def _encode(self, text: str, needed: int | None) -> list[int]:
        """All the ids, or at least so many. No more of a long text is read than that takes."""
        text = self._readable(text, needed)
        size = len(text) if needed is None else 8 * (needed + _UNSETTLED)
        while size < len(text):
            if len(ids := self._tokenizer.encode(text[:size])) >= (needed or 0) + _UNSETTLED:
                return ids
            size *= 4
        return self._tokenizer.encode(text)

    def _readable(self, text: str, room: int | None) -> str:
        if not isinstance(text, str):
            require_unicode(text)
        if len(text) > self._most_characters and room is None:
            raise InputError(
                f"the text has {len(text):,} characters, far more than the model takes; "
                "shorten it, or ask for truncation (truncate=True, --truncate)"
            )
        return text[: self._most_characters]


def _wanted(token: int | None, wanted: bool) -> list[int]:
    return [token] if wanted and token is not None else []


def _less(limit: int | None, taken: int) -> int | None:
    return None if limit is None else max(limit - taken, 0)
