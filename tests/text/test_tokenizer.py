import json
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from minillm import InputError, ModelError, Tokenizer
from minillm.files.metadata import Metadata
from minillm.text.tokenizer.merging import Merger, RankedMerges, SentencePiece
from tests.text.vocabularies import FRAGMENTS, NAMES, TEXTS, fields, make_tokenizer, observe, write_vocabulary

RECORDED = json.loads((Path(__file__).parent / "recorded" / "tokenizers.json").read_text())
KINDS = {name: make_tokenizer(name) for name in ("spm-unprefixed", "gemma4", "llama-bpe", "gpt-4o", "deepseek-coder")}
texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=5)).map("".join)


@pytest.mark.parametrize("name", NAMES)
def test_ids_pieces_and_ends_equal_those_of_llama_cpp(name):
    seen, recorded = observe(make_tokenizer(name)), RECORDED[name]
    cases = zip(TEXTS, seen["ids"].split(), recorded["ids"].split(), strict=True)
    assert [text for text, ours, theirs in cases if ours != theirs] == []
    assert seen == recorded


def test_the_record_tells_every_way_of_cutting_apart():
    distinct = "gpt-2 starcoder falcon default deepseek-coder llama-bpe dbrx qwen2 qwen35 tekken gpt-4o"
    distinct += " bloom viking deepseek-llm deepseek-v3 minicpm5 seed-coder ufakzeka tekken-num3 inkling2"
    assert len({RECORDED[name]["ids"] for name in distinct.split()}) == len(distinct.split())


@pytest.mark.parametrize("name", KINDS)
@given(text=texts)
def test_text_survives_tokenizing(name, text):
    tokenizer = KINDS[name]
    assume("<0x41>" not in text)  # these vocabularies can merge it into the byte token, and so does llama.cpp
    # SentencePiece's alphabet cannot tell its own sign for a space from a space.
    expected = text.replace("▁", " ") if name in ("spm-unprefixed", "gemma4") else text
    for special in (False, True):
        assert tokenizer.decode(tokenizer.encode(text, special=special), special=True) == expected


def test_doclings_tags_are_text_and_its_markers_are_not():
    tags, markers = ["<doctag>", "</text>", "<key_"], ["<image>", "<row_1_col_2>", "<global-img>", "<|start_of_role|>"]

    def shown(added):
        keys = dict(fields("gpt-2"))
        tokens, kinds = keys["tokenizer.ggml.tokens"], keys["tokenizer.ggml.token_type"]
        keys["tokenizer.ggml.tokens"] = [*tokens, *added]
        keys["tokenizer.ggml.token_type"] = np.array([*kinds, *[3] * len(added)])
        return Tokenizer(Metadata(keys)).decode(range(len(tokens), len(tokens) + len(added)))

    assert shown(tags + markers) == "".join(tags) and shown(tags[1:] + markers) == ""


def test_sentencepiece_puts_a_space_first_and_after_each_special_token():
    tokenizer = make_tokenizer("spm")
    ids = tokenizer.encode("a</s>b", special=True)
    assert b"".join(tokenizer.piece(token, special=True) for token in ids) == b" a</s> b"
    assert tokenizer.decode(tokenizer.encode("  a", bos=True)) == "  a"


def test_a_vocabulary_only_file_gives_the_same_tokenizer(tmp_path):
    tokenizer = Tokenizer.from_gguf(write_vocabulary(tmp_path / "vocabulary.gguf", "qwen2"))
    assert observe(tokenizer) == RECORDED["qwen2"]
    assert observe(pickle.loads(pickle.dumps(tokenizer))) == RECORDED["qwen2"]


def test_bos_is_added_once_and_only_where_the_model_expects_it():
    assert make_tokenizer("llama-bpe").encode("<s>", bos=True, special=True) == [1]
    assert make_tokenizer("llama-bpe", add_bos_token=False).encode("", bos=True) == []
    assert make_tokenizer("qwen2").encode("", bos=True) == []
    assert make_tokenizer("gemma4", add_bos_token=False).encode("", bos=True) == [1]
    assert not make_tokenizer("gemma4", bos_token_id=None).add_bos


def test_a_turn_ends_at_more_than_the_eos_id():
    tokenizer = make_tokenizer("qwen2", eot_token_id=7)
    ends = {tokenizer.decode([token], special=True) for token in tokenizer.end_ids}
    assert ends == {"</s>", "<|endoftext|>", "<|im_end|>", "<|end|>", "<|eot_id|>", "<|file_sep|>", "<|user|>"}


@pytest.mark.parametrize("name", ["spm", "gemma4", "qwen2"])
@pytest.mark.parametrize("letters", ["ab", " ", "你好"])
def test_a_long_word_takes_a_few_lookups_a_byte(name, letters, monkeypatch):
    tokenizer, word, looked_up = make_tokenizer(name), letters * 10_000, []
    merger = SentencePiece if name == "spm" else RankedMerges
    rank = merger.rank
    monkeypatch.setattr(merger, "rank", lambda *pair: looked_up.append(1) or rank(*pair))
    assert tokenizer.decode(tokenizer.encode(word)) == word
    assert 0 < len(looked_up) <= 3 * len(word.encode()) + 3


@pytest.mark.parametrize("name", ["spm", "gemma4", "qwen2"])
def test_a_repeated_word_is_merged_once(name, monkeypatch):
    merged, merge = [], Merger.merge
    monkeypatch.setattr(Merger, "merge", lambda self, word: merged.append(word) or merge(self, word))
    make_tokenizer(name).encode(" Hello WORLD" * 1000)
    assert 0 < len(merged) <= 3


def test_a_byte_without_a_token_is_unknown():
    tokenizer = make_tokenizer("spm-unprefixed", tokens=["<unk>", "<s>", "</s>", "a"], token_type=None, scores=None)
    assert tokenizer.encode("aba") == [3, 0, 3]


def test_a_missing_pretokenizer_is_not_guessed():
    with pytest.raises(ModelError, match=r"tokenizer\.ggml\.pre.*newer GGUF"):
        make_tokenizer("default", pre=None)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen2", {"pre": "qwen99"}, "'qwen99'.*not supported"),
        ("qwen2", {"model": "rwkv"}, "'rwkv' is not supported"),
        ("qwen2", {"model": None}, "no tokenizer"),
        ("qwen2", {"model": "no_vocab"}, "no tokenizer"),
        ("qwen2", {"merges": None}, "merges"),
        ("qwen2", {"tokens": []}, "empty"),
        ("qwen2", {"tokens": np.arange(4)}, "array of strings"),
        ("qwen2", {"token_type": np.ones(3, np.int32)}, "token_type has 3 entries"),
        ("qwen2", {"bos_token_id": "one"}, "bos_token_id"),
        ("spm", {"scores": np.zeros(5)}, "scores has 5 entries"),
        ("spm", {"tokens": ["x" * 257], "token_type": np.array([3])}, "256 characters"),
        ("spm", {"tokens": ["x"] * 70_000, "token_type": np.full(70_000, 4)}, "65,536 special"),
    ],
)
def test_a_bad_vocabulary_is_refused_by_name(name, changes, message):
    with pytest.raises(ModelError, match=message):
        make_tokenizer(name, **changes)


odd_tokens = st.lists(st.sampled_from(["", " ", "a", "aa", "▁", "]▁", "<0x", "<0xZZ>", "<0x61>", "</s>", "\\▁", "é"]))
odd_numbers = st.lists(st.sampled_from([0, 1, 2, 3, 4, 5, 6, -1, 99, math.nan, math.inf]), min_size=8).map(np.array)
odd_values = odd_tokens | odd_numbers | st.none() | st.booleans() | st.integers(-2, 2**33) | st.text(max_size=3)


@given(
    name=st.sampled_from(["spm", "gemma4", "llama-bpe"]),
    scheme=st.sampled_from([{}, {}, {"model": "bert", "unknown_token_id": 0}, {"model": "t5"}]),
    base=st.fixed_dictionaries({"tokens": odd_tokens, "merges": odd_tokens, "token_type": odd_numbers}),
    changes=st.dictionaries(st.sampled_from([key.split(".")[-1] for key in fields("spm")]), odd_values, max_size=2),
)
def test_any_vocabulary_works_or_gives_a_clean_error(name, scheme, base, changes):
    try:
        tokenizer = make_tokenizer(name, **base | scheme | changes)
    except ModelError:
        return
    ids = tokenizer.encode("aa a</s> é] \\ \n", bos=True, special=True)
    assert set(ids) | tokenizer.end_ids <= set(range(len(tokenizer)))
    assert isinstance(tokenizer.decode(range(len(tokenizer)), special=True), str)


def test_bad_input_is_refused():
    tokenizer = KINDS["llama-bpe"]
    with pytest.raises(InputError, match="not valid UTF-8"):
        tokenizer.encode("caf\udce9")
    with pytest.raises(InputError, match="must be a string"):
        tokenizer.encode(b"bytes")
    for token in (-1, len(tokenizer)):
        with pytest.raises(InputError, match="outside the vocabulary"):
            tokenizer.decode([token])
