"""The prompt that asks a model of code to fill in the middle."""

from collections.abc import Sequence

from minillm.errors import InputError
from minillm.files.metadata import Metadata
from minillm.text.tokenizer import Tokenizer
from minillm.text.tokenizer.vocabulary import INFILL_MARKERS

Snippets = Sequence[tuple[str, str]]  # other files' names, and text from them
_OLDER_KEYS = {"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"}


def infill_prompt(
    tokenizer: Tokenizer, metadata: Metadata, prefix: str, suffix: str, middle: str = "", snippets: Snippets = ()
) -> list[int]:
    """Laid out as llama-server does it, down to its made-up names, but never cut. `middle` is the part so far."""
    roles = ("fim_pre", "fim_suf", "fim_mid", "fim_rep", "fim_sep")
    before, after, between, repository, file = (_marker(tokenizer, metadata, role) for role in roles)
    if not (before and after and between):
        raise InputError("the model has no fill-in-the-middle tokens, so it cannot take a suffix; use a model for code")
    encode = tokenizer.encode
    ids = repository + encode("myproject\n") if repository else []
    for name, text in snippets:
        ids += (file + encode(f"{name}\n") if file else encode("\n\n--- snippet ---\n\n")) + encode(text)
    if file:
        ids += file + encode("filename\n")
    ids += encode("", bos=True) + before + encode(prefix) + encode(middle)
    return ids + after + encode(suffix) + between


def _marker(tokenizer: Tokenizer, metadata: Metadata, role: str) -> list[int]:
    """The token that the file names for a role, or else one that is known by its text. Empty if there is neither."""
    for name in (role, _OLDER_KEYS.get(role, role)):
        if 0 <= (token := metadata.integer(f"tokenizer.ggml.{name}_token_id", default=-1)) < len(tokenizer):
            return [token]
    controls = {tokenizer.piece(token, special=True): token for token in tokenizer.control_ids}
    return [controls[text.encode()] for text in INFILL_MARKERS[role] if text.encode() in controls][:1]
