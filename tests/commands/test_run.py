import json
import os
import signal
import subprocess
import sys
import warnings

import jsonschema
import pytest

import minillm
from minillm.commands import main
from minillm.commands.terminal import show
from minillm.runtime.model_file import ModelFile
from tests.models import tiny_model
from tests.talk import MINILLM, PERSON, user

ENDLESS = ["--grammar", "root ::= [a-z]{60000}"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), context=100_000)


@pytest.fixture
def run(path, capsys):
    def run(*arguments, model=path):
        with pytest.raises(SystemExit) as ending:
            main(["run", str(model), "--backend", "cpu", *map(str, arguments)])
        return ending.value.code, *capsys.readouterr()

    return run


def test_the_answer_goes_to_stdout_and_its_speed_to_stderr(run, path):
    model = minillm.load(path, backend="cpu")
    status, out, err = run("-p", "hi", "-n", 9, "--seed", 4, "--top-k", 5)
    assert (status, out) == (0, "".join(model.chat(user("hi"), max_tokens=9, seed=4, top_k=5)) + "\n")
    assert err.count("tokens/s") == 2 and "generation: 9 tokens" in err
    raw = "".join(model.generate("hi", max_tokens=9, temperature=0))
    assert run("-p", "hi", "-n", 9, "--temp", 0, "--raw")[1] == raw + "\n"


def test_the_final_prompt_shows_system_template_and_reasoning(run, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}{{ enable_thinking }}")
    options = ["--system", "be kind", "--chat-template-file", template, "--reasoning", "off", "--print-prompt"]
    assert run("-p", "hi", *options)[1] == "[system:be kind][user:hi]False"


def test_a_windows_prompt_file_gives_the_same_prompt(run, tmp_path):
    (tmp_path / "prompt").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\n")
    assert run("-f", tmp_path / "prompt", "--print-prompt") == run("-p", "one\ntwo", "--print-prompt")


def test_a_schema_may_be_a_file_or_inline(run, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(PERSON))
    status, out, _ = run("-p", "who?", "--seed", 1, "--json-schema", tmp_path / "schema.json")
    jsonschema.validate(json.loads(out), PERSON)
    assert (status, out) == run("-p", "who?", "--seed", 1, "--json-schema", json.dumps(PERSON))[:2]


def test_a_model_without_a_template_continues_the_text(run, tmp_path):
    model = tiny_model(tmp_path, **{"tokenizer.chat_template": None})
    assert run("-p", "hi", "--print-prompt", model=model)[1] == "hi"
    assert "no chat template" in run("-p", "hi", "--system", "x", model=model)[2]


def test_a_model_that_embeds_says_what_it_is_for(run, command, tmp_path):
    model = tiny_model(tmp_path, "bert")
    assert "is for embedding texts (minillm embed" in run("hi", "--system", "x", model=model)[2]
    assert "is for embedding texts" in command("perplexity", model, "-f", os.devnull, "-c", 8, status=1).err


def test_a_broken_template_does_not_block_raw(run, tmp_path):
    model = tiny_model(tmp_path, **{"tokenizer.chat_template": "{% if"})
    assert run("-p", "hi", "-n", 1, model=model)[0] == 1
    assert run("-p", "hi", "-n", 1, "--raw", model=model)[0] == 0


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["-p", "word " * 50, "-c", 20], 1, "context of 20"),
        (["-p", ""], 1, "empty"),
        (["-p", "\udcff"], 1, "UTF-8"),
        (["-f", "missing.txt"], 1, "missing.txt"),
        (["-p", "a", "--chat-template-file", os.devnull], 1, "template is empty"),
        (["-p", "a", "--grammar", ""], 1, "grammar"),
        (["-p", "a", "--top-p", 3], 1, "top_p"),
        (["-p", "a", "--json-schema", "missing.json"], 1, "missing.json"),
        (["-p", "a", "--json-schema", json.dumps(PERSON), "-n", 2], 1, "unfinished"),
        (["-p", "a", "--reasoning", "on", "--print-prompt"], 1, "reasoning cannot be turned on"),
        (["-p", "a", "b"], 2, "give one prompt"),
        (["why", "is", "it"], 2, "in quotes"),
        (["-f", ".", "a"], 1, "is a folder"),
        (["-f", "-", "-f", "-"], 2, "only once"),
        (["a", "--raw", "--continue"], 2, "--raw"),
        (["-p", "a", "--raw", "--system", "b"], 2, "--raw"),
    ],
)
def test_a_mistake_gets_a_short_message(run, arguments, status, cause):
    code, _, err = run(*arguments)
    assert code == status and cause in err.splitlines()[-1]


def test_a_model_that_always_reasons_can_still_answer_in_a_grammar(run, tmp_path):
    model = tiny_model(tmp_path, **{"tokenizer.chat_template": "{{ messages[0].content }}<think>"})
    assert run("-p", "a", "--grammar", 'root ::= "yes"', model=model)[:2] == (0, "yes\n")
    assert "cannot be turned off" in run("-p", "a", "--reasoning", "off", model=model)[2]


@pytest.mark.parametrize(("closed", "out"), [("stdout", ""), ("stderr", "yes\n")])
def test_a_closed_stream_loses_only_its_own_output(run, monkeypatch, closed, out):
    with monkeypatch.context() as patch:
        patch.setattr(sys, closed, None)
        assert run("-p", "a", "--grammar", 'root ::= "yes"')[:2] == (0, out)


def test_a_warning_is_one_line(run, monkeypatch):
    monkeypatch.setattr(ModelFile, "_check_head", lambda *_: warnings.warn("slow", stacklevel=1))
    warning, _speed = run("-p", "a", "-n", 1)[2].splitlines()
    assert warning == "warning: slow"


def test_escape_codes_reach_a_pipe_but_not_a_terminal(capsys, monkeypatch):
    show("\x1b[2J\r\n")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    show("\x1b[2J\r\n")
    assert capsys.readouterr().out == "\x1b[2J\r\n" + "\\x1b[2J\n"


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("how", ["ctrl-c", "closed pipe"])
def test_an_answer_from_stdin_can_be_cut_off_cleanly(path, how):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(
        [*MINILLM, "run", path, "--backend", "cpu", "-c", "0", *ENDLESS],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits SIG_IGN
        **pipes,
    ) as process:
        process.stdin.write(b"hi")
        process.stdin.close()
        assert process.stdout.read(5).isalpha()
        if how == "ctrl-c":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
        assert process.stderr.read().strip() == b""
    assert process.returncode == (130 if how == "ctrl-c" else 1)
