"""GBNF means the language that it defines: masks against a plain definition, and against llama.cpp's engine."""

import contextlib
import ctypes
import itertools
import random
import re

import numpy as np
import pytest
from llguidance.gbnf_to_lark import GbnfToLarkError, gbnf_to_lark

from minillm.errors import InputError
from minillm.runtime.grammar import Constraint, Guide
from minillm.runtime.settings import Settings
from minillm.text.grammar.gbnf import read_gbnf
from minillm.text.grammar.lexemes import as_lark, nodes_under
from tests.text.vocabularies import make_tokenizer, write_vocabulary

TOKENIZER = make_tokenizer("qwen2")
END = min(TOKENIZER.end_ids)
THINK, THOUGHT = TOKENIZER.encode("<think></think>")
A, B = TOKENIZER.encode("a") + TOKENIZER.encode("b")
UNFORCED = '%llguidance {"no_forcing": true}\n'
TEXTS = ['"a"', '"b"', '"ab"', '"é"', '"ll"', '" "', '""', "[ab]", "[a-l]", "[^a]", "[É-é]", r"[^\n ]", ".", r'"\x61b"']
TOKENS = ["<think>", "</think>", "!</think>", f"<[{A}]>", f"!<[{A},{THINK}]>", f"<[{A}-{B}]>"]


@pytest.fixture(scope="module")
def guide():
    return Guide(TOKENIZER)


def allowed(constraint):
    if constraint.ended(60):
        return set(TOKENIZER.end_ids)
    return set(np.flatnonzero(constraint.mask(np.zeros(len(TOKENIZER))) == 0).tolist())


def any_spelling(guide, grammar):
    """A constraint that takes forced text in any tokens, as llama.cpp does, and not only in the usual ones."""
    if grammar.startswith(UNFORCED):
        return Constraint(guide, Settings(grammar=grammar))
    compiled = guide.from_gbnf(grammar)
    return Constraint(guide, Settings(grammar=grammar if compiled.classes else UNFORCED + compiled.lark))


def accepts(guide, grammar, *parts):
    constraint = any_spelling(guide, grammar)
    spelled = ([TOKENIZER.encode(letter) for letter in part] if isinstance(part, str) else [[part]] for part in parts)
    for token in (token for part in spelled for ids in part for token in ids):
        if token not in allowed(constraint):
            return False
        constraint.take(token)
    return END in allowed(constraint)


def random_grammar(rng, leaves):
    """Every rule can end, and none is left-recursive, which llama.cpp refuses."""

    def expression(rule, depth):
        kind = rng.randrange(7) if depth else 0
        if kind < 2:
            return rng.choice(leaves + [f"r{later}" for later in range(rule + 1, 3)] * 3)
        first, second = expression(rule, depth - 1), expression(rule, depth - 1)
        if kind == 2:
            return f"({first} | {second})"
        if kind == 3:
            return f"({first} {rng.choice(TEXTS[:6])})" + rng.choice(["*", "+", "?", "{2}", "{0,3}", "{2,}"])
        if kind == 4:
            return rng.choice(leaves[7:]) + rng.choice("*+?")
        return f"{first} {second}"

    def recursion():
        return f" | {rng.choice(TEXTS[:6])} r{rng.randrange(3)} {rng.choice(leaves)}" * (rng.random() < 0.5)

    # To llama.cpp, a token is named even by a rule that is never used.
    rules, used = [f"r{rule} ::= {expression(rule, 3)}{recursion()}\n" for rule in range(3)], {0}
    for _ in rules:
        used |= {int(other) for rule in used for other in re.findall(r"r(\d)", rules[rule])}
    return "root ::= r0\n" + "".join(rules[rule] for rule in sorted(used))


def compare_with_llama_cpp(guide, folder, seeds):
    """Walk each grammar at random, and return how many masks were compared."""
    llama = pytest.importorskip("llama_cpp")
    parameters = llama.llama_model_default_params()
    parameters.vocab_only = True
    model = llama.llama_model_load_from_file(bytes(write_vocabulary(folder / "v.gguf", "qwen2")), parameters)
    # llama.cpp also takes a control token as text, refuses NUL, and takes some parts of characters that none completes.
    pieces = {token: TOKENIZER.piece(token) for token in range(len(TOKENIZER))}
    plain = {token for token, piece in pieces.items() if re.fullmatch("[^\0\ufffd]+", piece.decode(errors="replace"))}
    masks = 0
    for seed in seeds:
        rng = random.Random(seed)
        grammar = random_grammar(rng, TEXTS + TOKENS * (seed % 3 == 0))
        theirs = llama.llama_sampler_init_grammar(llama.llama_model_get_vocab(model), grammar.encode(), b"root")
        assert theirs, grammar
        ours, walked = any_spelling(guide, grammar), []
        for _ in range(12):
            rows = np.zeros(len(TOKENIZER), [("id", "i4"), ("logit", "f4"), ("p", "f4")])
            rows["id"] = range(len(rows))
            array = llama.llama_token_data_array(rows.ctypes.data_as(llama.llama_token_data_p), len(rows), -1, False)
            llama.llama_sampler_apply(theirs, ctypes.byref(array))
            expected = set(np.flatnonzero(rows["logit"] == 0).tolist()) & (plain | {END})
            assert allowed(ours) & (plain | {END}) == expected, (grammar, walked)
            masks += 1
            choices = sorted(expected - {END})
            if not choices:
                break
            near = [token for token in choices if re.fullmatch("[abl é]+|</?think>", pieces[token].decode())]
            walked.append(rng.choice(near if near and rng.random() < 0.8 else choices))
            ours.take(walked[-1])
            llama.llama_sampler_accept(theirs, walked[-1])
        llama.llama_sampler_free(theirs)
    llama.llama_model_free(model)
    return masks


def test_masks_equal_llama_cpps_on_generated_grammars(guide, tmp_path):
    assert compare_with_llama_cpp(guide, tmp_path, range(150)) > 900


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        ('root ::= "a" text "ba"\ntext ::= [^\\n]+', "a.+ba"),
        ('root ::= "a" text "b" | "c" root\ntext ::= [^\\n]+', "c*a.+b"),
        ('root ::= x "bc" | y | "c" root\nx ::= "a"\ny ::= "abb"', "c*(abc|abb)"),
        ('root ::= x x "a" | root "c"\nx ::= [ab]{1,2}', "[ab]{2,4}ac*"),
        ('root ::= (\r\n  A_b # why\r\n  | a-b\r\n)+?\r\nA_b ::= "a" |\r\n "b"{0}\r\na-b ::= "c"', "[ac]*"),
    ],
)
def test_every_short_text_is_judged_as_by_a_regular_expression(guide, grammar, pattern):
    for text in ("".join(letters) for size in range(6) for letters in itertools.product("abc", repeat=size)):
        assert accepts(guide, grammar, text) == bool(re.fullmatch(pattern, text)), text


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        ('root ::= (number "=" number "\\n")+\nnumber ::= [0-9]+ [ \\n]*', "1=1\n"),  # as in arithmetic.gbnf
        (r'root ::= "\u00e9"', "é"),
        (r"root ::= [a\-z]", "-"),
        ("root ::= <think>", THINK),
        ("root ::= .+", "a\nb"),
    ],
)
def test_the_cases_that_keep_us_from_using_llguidances_converter(guide, grammar, text):
    """Once it is right on all of these, try it in place of gbnf.py and lexemes.py."""
    assert accepts(guide, grammar, text)
    with contextlib.suppress(GbnfToLarkError, InputError):
        assert not accepts(guide, gbnf_to_lark(grammar).replace("%llguidance {}\n", UNFORCED), text)


def test_tokens_are_matched_whole_and_a_named_one_is_no_text(guide):
    assert allowed(Constraint(guide, Settings(grammar="root ::= <[1000]>"))) == {1000}
    thinking = "root ::= <think> !</think>* </think> .*"
    assert accepts(guide, thinking, THINK, "a", THINK, THOUGHT, "b</think>")
    assert not accepts(guide, thinking, THINK, "a</think>")
    assert not accepts(guide, thinking, THINK, THOUGHT, THOUGHT)
    assert not accepts(guide, thinking, THINK, END)
    either = 'root ::= !<think> "a" | "bb"'
    assert accepts(guide, either, "ba") and accepts(guide, either, "bb") and not accepts(guide, either, "ab")


def test_only_the_lexeme_that_could_overrun_is_taken_apart():
    lark = as_lark(nodes_under(read_gbnf('root ::= "(" root ")" | [a-z]+ "z" | "<" [0-9]+', TOKENIZER)), {})
    assert len(re.findall(r"(?m)^r\d+:", lark)) == 4  # the root, its rule, the first option and its reference
    lark = as_lark(nodes_under(read_gbnf('root ::= [a-z]+ root "z" | "<" [0-9]+', TOKENIZER)), {})
    assert re.search(r"(?m)^r\d+: /.*x\{61\}", lark) and re.search(r"(?m)^T\d+: /.*x\{30\}", lark)


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('a ::= "b"', "no rule named 'root'"),
        ('root ::= "a"\nb ::= "c', "line 2"),
        (r'root ::= "\d"', "known escape"),
        ('root ::= "a"{3,2}', "out of order"),
        ("root ::= [z-a]", "range"),
        ("root ::= <[99999]>", "token ids"),
        ("root ::= <nothing>", "not one token"),
        ('root ::= "a" <|im_end|>', "ends the text"),
        ("root ::= " + "(" * 5000, "nested"),
    ],
)
def test_a_faulty_grammar_is_refused_with_its_cause(guide, grammar, cause):
    with pytest.raises(InputError, match=cause):
        Constraint(guide, Settings(grammar=grammar))


def test_a_grammar_that_takes_too_long_is_refused_and_others_go_on(guide):
    other = any_spelling(guide, 'root ::= "a" "b"+')
    other.take(A)
    endless = {"type": "integer", "multipleOf": 999983, "minimum": 10**17, "maximum": 10**18}
    with pytest.raises(InputError, match="takes over 1 s"):
        Constraint(guide, Settings(json_schema=endless))
    other.take(B)  # in a new process, which must be told all that came before
    assert B in allowed(other) and END in allowed(other) and A not in allowed(other)
