import pytest

from minillm.files.gguf import read_gguf
from minillm.files.metadata import Metadata
from minillm.text.tokenizer import Tokenizer


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {}) for name in ("bert-bge", "deepseek-llm", "gpt-2", "llama-spm", "phi-3", "starcoder")),
        # An old file that does not name its pre-tokenizer is known by its merges.
        *((name, {"tokenizer.ggml.pre": None}) for name in ("deepseek-llm", "gpt-2", "starcoder")),
        ("starcoder", {"tokenizer.ggml.pre": "default"}),
    ],
)
def test_ids_equal_the_public_vectors(shared, name, changes):
    path = shared / "tokenizer-vectors" / f"ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer(Metadata(read_gguf(path).metadata | changes))
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        ids = [int(word) for word in line.split()]
        assert tokenizer.encode(text) == ids, text
        assert tokenizer.decode(ids) == text or name == "bert-bge"  # which drops case and spacing
