import pytest
from hypothesis import given
from hypothesis import strategies as st

from minillm.text.chat.stream import TextStream
from tests.text.vocabularies import make_tokenizer

TOKENIZERS = {name: make_tokenizer(name) for name in ("spm-unprefixed", "qwen2")}
SPM = TOKENIZERS["spm-unprefixed"]


def streamed(stream, *texts):
    """What comes out as the tokens of each text go in, and then at the end."""
    return ["".join(map(stream.push, SPM.encode(text))) for text in texts] + [stream.flush()]


def test_a_character_comes_out_with_its_last_byte():
    stream = TextStream(SPM)
    assert [stream.push(token) for token in SPM.encode("🦙")] == ["", "", "", "🦙"]


def test_half_a_character_at_the_end_is_a_replacement_character():
    stream = TextStream(SPM)
    assert (stream.push(SPM.encode("🦙")[0]), stream.flush(), stream.flush()) == ("", "\ufffd", "")


def test_nothing_of_a_stop_string_leaks():
    stream = TextStream(SPM, ["\nUser:"])
    assert streamed(stream, "Yes.\nUs", "er: and", " more") == ["Yes.", "", "", ""]
    assert stream.stopped


def test_held_text_comes_out_when_it_cannot_be_a_stop_string():
    stream = TextStream(SPM, ["\nUser:"])
    assert streamed(stream, "a\nUs", "ually", "\nUser") == ["a", "\nUsually", "", "\nUser"]
    assert not stream.stopped


@pytest.mark.parametrize("name", TOKENIZERS)
@given(text=st.text(st.characters(exclude_categories=["Cs"], exclude_characters="▁")))
def test_text_survives_tokenizing_and_streaming(name, text):
    stream = TextStream(TOKENIZERS[name])
    assert "".join(map(stream.push, TOKENIZERS[name].encode(text))) + stream.flush() == text


@given(ids=st.lists(st.integers(0, 400)))
def test_any_tokens_stream_to_the_whole_text(ids):
    stream = TextStream(SPM)
    assert "".join(map(stream.push, ids)) + stream.flush() == SPM.decode(ids)


@given(parts=st.lists(st.text("ab🦙", max_size=4)), stop=st.text("ab🦙", min_size=1, max_size=4))
def test_the_stream_ends_at_the_first_stop_string_however_it_is_cut(parts, stop):
    stream, text = TextStream(SPM, ["never", stop]), "".join(parts)
    assert "".join(streamed(stream, *parts)) == text.split(stop)[0]
    assert stream.stopped == (stop in text)


@pytest.mark.parametrize(
    ("text", "stops", "kept", "fired"),
    [
        ("a\n<|im_start|>user b", ["\n<|im_start|>user"], "a", "\n<|im_start|>user"),
        ("a\n<|im_start|>us b<|im_start|>", ["\n<|im_start|>user", "<|im_start|>x"], "a\nus b", None),
        ("a<|im_end|><|im_start|>b", ["<|im_end|><|im_start|>"], "a", "<|im_end|><|im_start|>"),
        ("a<|im_start|>b", ["start", "<"], "ab", None),
        ("xa<|im_start|>b", ["ab"], "x", "ab"),
    ],
)
def test_a_hidden_token_counts_only_for_a_stop_string_that_spells_it_whole(text, stops, kept, fired):
    tokenizer = TOKENIZERS["qwen2"]
    stream = TextStream(tokenizer, stops)
    assert "".join(map(stream.push, tokenizer.encode(text, special=True))) + stream.flush() == kept
    assert stream.stop_string == fired
