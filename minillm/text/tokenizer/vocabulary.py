"""A file's token list, checked, with llama.cpp's corrections to what converters get wrong."""

import re
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from minillm.errors import ModelError
from minillm.files.metadata import Metadata

SPACE = "▁"  # How SentencePiece writes a space.

# The values of tokenizer.ggml.token_type.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

# Far above real files. They bound the work of looking for special tokens in a text.
MAX_SPECIAL_TOKENS = 1 << 16
MAX_SPECIAL_LENGTH = 256

# A file names one EOS id, and it is often not the token that ends a turn. So these are known by their text.
TURN_ENDS = (
    *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>"),
    *("<|im_end|>", "<|end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<EOT>", "_<EOT>", "[EOT]"),
    *("<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
    *("<|flush|>", "<|calls|>", "[e~[", "<|ifm|im_end|>"),
)
# gpt-oss's markers within an answer. They are shown, since they part the reasoning from the rest.
HARMONY_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")
# What stands for a picture, or around it. Only a chat template may make these, whatever kind the file gives them.
IMAGE_MARKER = re.compile(r"<\w*image\w*>|<global-img>|<row_\d+_col_\d+>")
# Fill-in-the-middle markers, by metadata key. Where the key is absent they too are known by their text.
INFILL_MARKERS = {
    "fim_pre": ("<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<｜fim▁begin｜>", "<PRE>", "▁<PRE>"),
    "fim_suf": ("<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<｜fim▁hole｜>", "<SUF>", "▁<SUF>"),
    "fim_mid": ("<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<｜fim▁end｜>", "<MID>", "▁<MID>"),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
INFILL_ENDS = ("fim_pad", "fim_rep", "fim_sep")
DEFAULT_IDS = {
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "gpt2": {"bos": 11, "eos": 11},
    "bert": {"unknown": 100, "bos": 101, "eos": 102},
    "t5": {"unknown": 2, "eos": 1},
}
_BERT_ROLES = {"bos": "cls", "eos": "seperator"}  # GGUF's spelling. Older files have only these names.


class Vocabulary:
    """Each token's text and kind, and the tokens that have a role."""

    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self.tokens = metadata.texts("tokenizer.ggml.tokens")
        if not self.tokens:
            raise ModelError("the model's vocabulary is empty")
        self.ids = dict(zip(self.tokens, range(len(self.tokens)), strict=True))
        self.kinds = self.column("token_type", NORMAL).copy()
        self.bos_id, self.eos_id, self.unknown_id = map(self._named_id, ("bos", "eos", "unknown"))
        self.end_ids = self._find_ends()
        self.kinds[[self.ids[text] for text in HARMONY_MARKERS if text in self.ids]] = USER_DEFINED
        if "<doctag>" in self.ids:
            self._show_doctags()
        # Many Gemma files call it an ordinary token, which would cut it into pieces that the model never saw.
        if (token := self.ids.get("<start_of_turn>")) is not None and self.kinds[token] == NORMAL:
            self.kinds[token] = CONTROL
        self.control_ids = frozenset(self._of_kind(CONTROL) + self._of_kind(UNKNOWN))
        self.special_ids = self.control_ids.union(self._of_kind(USER_DEFINED))
        if len(self.special_ids) > MAX_SPECIAL_TOKENS:
            raise ModelError(f"the vocabulary has over {MAX_SPECIAL_TOKENS:,} special tokens, which is the limit")
        if any(len(self.tokens[token]) > MAX_SPECIAL_LENGTH for token in self.special_ids):
            raise ModelError(f"the vocabulary has a special token over the limit of {MAX_SPECIAL_LENGTH} characters")

    def column(self, name: str, default: int) -> np.ndarray:
        """A metadata array that has a number for each token."""
        key, count = f"tokenizer.ggml.{name}", len(self.tokens)
        if key not in self._metadata:
            return np.full(count, default)
        values = self._metadata.array(key)
        if len(values) < count:
            raise ModelError(f"the vocabulary is damaged: {key} has {len(values):,} entries for {count:,} tokens")
        return values[:count]

    def ordinary(self, texts: Iterable[str]) -> set[int]:
        """The tokens of kind NORMAL among these."""
        return {self.ids[text] for text in texts if text in self.ids and self.kinds[self.ids[text]] == NORMAL}

    @cached_property
    def word_start(self) -> re.Pattern[str]:
        """Matches before each SPACE that no token joins to the character on its left.

        Merging between such cuts gives the same ids as merging a whole text at once, but words repeat and texts do not.
        """
        between = "\ud800"  # In no token, since it is not valid Unicode.
        joined = set(re.findall(f"{SPACE}(?<=([^{between}]){SPACE})", between.join(self.tokens))) | {SPACE}
        return re.compile(f"(?={SPACE})(?<=[^{re.escape(''.join(joined))}])")

    def _show_doctags(self) -> None:
        """Docling's models answer in markup, and are asked in it, though files call its tags control tokens."""
        for token in set(self._of_kind(CONTROL)) - self.end_ids:
            if re.fullmatch(r"</?\w+>?", self.tokens[token]) and not IMAGE_MARKER.fullmatch(self.tokens[token]):
                self.kinds[token] = USER_DEFINED

    def _of_kind(self, kind: int) -> list[int]:
        return np.flatnonzero(self.kinds == kind).tolist()

    def _named_id(self, role: str) -> int | None:
        """The token that the file gives a role. Converters write an id out of range, such as -1, to mean none."""
        scheme = self._metadata.text("tokenizer.ggml.model")
        names = [_BERT_ROLES[role], role] if scheme == "bert" and role in _BERT_ROLES else [role]
        named = [self._metadata.integer(f"tokenizer.ggml.{name}_token_id", default=-1) for name in names]
        default = DEFAULT_IDS.get(scheme, {}).get(role, -1)
        return next((token for token in (*named, default) if 0 <= token < len(self.tokens)), None)

    def _find_ends(self) -> frozenset[int]:
        """The tokens that stop generation. One known by its text is a control token, whatever the file says."""
        ends = {self.eos_id, self._named_id("eot"), self._named_id("eom")}
        for role, texts in INFILL_MARKERS.items():
            token = self._named_id(role)
            if token is None and (token := next((self.ids[text] for text in texts if text in self.ids), None)):
                self.kinds[token] = CONTROL
            if role in INFILL_ENDS:
                ends.add(token)
        known = {text: self.ids[text] for text in TURN_ENDS if text in self.ids}
        if "<|tool_response>" in known and "</s>" in known:  # In Gemma 4 it closes HTML's strike-through.
            self.kinds[known.pop("</s>")] = NORMAL
        self.kinds[list(known.values())] = CONTROL
        is_harmony = known.keys() & {"<|call|>", "<|calls|>"} and known.keys() & {"<|return|>", "<|flush|>"}
        if is_harmony and "<|end|>" in known:
            self.kinds[known["<|end|>"]] = USER_DEFINED  # In gpt-oss it ends the reasoning, and the answer follows.
            ends.discard(known.pop("<|end|>"))
        return frozenset(token for token in ends.union(known.values()) if token is not None)
