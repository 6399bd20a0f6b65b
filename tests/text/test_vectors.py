import pytest

from minillm.text.tokenizer import Tokenizer


@pytest.mark.parametrize("name", ["bert-bge", "deepseek-llm", "gpt-2", "llama-spm", "phi-3", "starcoder"])
def test_ids_equal_the_public_vectors(shared, name):
    path = shared / "tokenizer-vectors" / f"ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer.from_gguf(path)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        ids = [int(word) for word in line.split()]
        assert tokenizer.encode(text) == ids, text
        assert tokenizer.decode(ids) == text or name == "bert-bge"  # which drops case and spacing
