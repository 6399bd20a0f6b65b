"""Compares the tokenizers with llama.cpp's. Needs llama-cpp-python.

python -m tools.record_tokenizers                     # rewrites tests/text/recorded/tokenizers.json
python -m tools.record_tokenizers --fuzz 2000 [GGUF...]   # on random texts; by default with the tests' vocabularies
"""

import argparse
import ctypes
import json
import random
import sys
import tempfile
import unicodedata
from pathlib import Path

import llama_cpp

from minillm import Tokenizer
from tests.text import vocabularies

RECORD = Path(__file__).parent.parent / "tests" / "text" / "recorded" / "tokenizers.json"


class Peer:
    """llama.cpp's tokenizer, behind our interface."""

    def __init__(self, path: Path) -> None:
        options = llama_cpp.llama_model_default_params()
        options.vocab_only = True
        model = llama_cpp.llama_model_load_from_file(bytes(path), options)
        self._vocabulary = llama_cpp.llama_model_get_vocab(model)
        self.end_ids = {token for token in range(len(self)) if llama_cpp.llama_vocab_is_eog(self._vocabulary, token)}

    def __len__(self) -> int:
        return llama_cpp.llama_vocab_n_tokens(self._vocabulary)

    def encode(self, text: str, bos: bool = False, special: bool = False) -> list[int]:
        data = text.encode()
        ids = (llama_cpp.llama_token * (3 * len(data) + 8))()
        return ids[: llama_cpp.llama_tokenize(self._vocabulary, data, len(data), ids, len(ids), bos, special)]

    def piece(self, token: int, special: bool) -> bytes:
        buffer = ctypes.create_string_buffer(4096)
        return buffer[: llama_cpp.llama_token_to_piece(self._vocabulary, token, buffer, len(buffer), 0, special)]


def fuzz(path: Path, count: int) -> bool:
    ours, peer, generator = Tokenizer.from_gguf(path), Peer(path), random.Random(0)
    specials = [ours.piece(token, True).decode() for token in sorted(ours.control_ids | ours.end_ids)]

    def part() -> str:
        character = chr(generator.randrange(generator.choice((0x80, 0x3000, 0x20000))))
        # The two libraries' Unicode tables are of different years, so this keeps to characters older than both.
        character = "" if unicodedata.category(character) in ("Cn", "Cs") else character
        piece = ours.piece(generator.randrange(len(ours))).decode(errors="ignore")
        return generator.choice((vocabularies.random_text(generator, 8), character, piece, generator.choice(specials)))

    texts = ["".join(part() for _ in range(generator.randrange(12))) for _ in range(count)]
    wrong = [
        (text, special)
        for text in texts
        for special in (False, True)
        if ours.encode(text, special=special) != peer.encode(text, special=special)
    ]
    seen, expected = vocabularies.observe(ours), vocabularies.observe(peer)
    differing = [key for key in seen if seen[key] != expected[key]]
    shortest = min(wrong, key=lambda case: len(case[0]), default="")
    print(f"{path.name}: {len(wrong)} of {2 * count} differ", *differing, ascii(shortest) if wrong else "")
    return not wrong and not differing


@llama_cpp.llama_log_callback
def silence(level: int, text: bytes, state: object) -> None:
    pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--fuzz", type=int, metavar="TEXTS")
    parser.add_argument("files", nargs="*", type=Path)
    arguments = parser.parse_args()
    llama_cpp.llama_log_set(silence, None)
    with tempfile.TemporaryDirectory() as folder:
        own = (vocabularies.write_vocabulary(Path(folder, name), name) for name in vocabularies.NAMES)
        if arguments.fuzz:
            results = [fuzz(path, arguments.fuzz) for path in arguments.files or own]
            sys.exit(not all(results))
        lines = [f'"{path.name}": {json.dumps(vocabularies.observe(Peer(path)))}' for path in own]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
