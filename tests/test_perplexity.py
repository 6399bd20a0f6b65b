import json

import numpy as np
import pytest

import minillm
from minillm.commands import main
from tests.models import tiny_model

TEXT = "the quick brown fox jumps over the lazy dog and runs away " * 30


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as ending:
        main(["perplexity", *map(str, arguments), "--backend", "reference"])
    return ending.value.code, *capsys.readouterr()


def log_probabilities(path, size, chunks):
    model = minillm.load(path, backend="reference")
    ids = np.array(model.tokenizer.encode(TEXT, bos=True)[: size * chunks]).reshape(chunks, size)
    ids[:, 0] = model.tokenizer.bos_id
    logits = np.concatenate([model.session().eval(chunk, all_logits=True)[size // 2 : -1] for chunk in ids])
    return logits - np.log(np.exp(logits.astype(np.float64)).sum(axis=1, keepdims=True)), ids[
        :, size // 2 + 1 :
    ].ravel()


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(TEXT)
    return tmp_path / "text"


def test_the_figures_follow_their_definitions(tmp_path, text, capsys):
    model, base = tiny_model(tmp_path), tiny_model(tmp_path, "qwen2")
    status, out, _ = command(capsys, model, "-f", text, "-c", 300, "--chunks", 2, "--base", base, "-o", "json")
    (logs, targets), (base_logs, _) = log_probabilities(model, 300, 2), log_probabilities(base, 300, 2)
    report = json.loads(out)
    assert (status, report["chunks"], report["tokens"]) == (0, 2, 298)
    assert report["perplexity"] == pytest.approx(np.exp(-logs[range(298), targets].mean()), rel=1e-5)
    assert report["base_perplexity"] == pytest.approx(np.exp(-base_logs[range(298), targets].mean()), rel=1e-5)
    assert report["kl_divergence"] == pytest.approx((np.exp(base_logs) * (base_logs - logs)).sum(1).mean(), rel=1e-5)
    assert report["same_top"] == (logs.argmax(1) == base_logs.argmax(1)).mean()


def test_a_model_does_not_diverge_from_itself(tmp_path, text, capsys):
    model = tiny_model(tmp_path)
    _, out, _ = command(capsys, model, "-f", text, "-c", 32, "--chunks", 2, "--base", model)
    assert "KL divergence    0.000000" in out and "100.00%" in out


def test_mistakes_are_named(tmp_path, text, capsys):
    model, other = tiny_model(tmp_path, context=4096), tiny_model(tmp_path, "qwen2", vocabulary=600)
    assert "one chunk takes 4096" in command(capsys, model, "-f", text, "-c", 4096)[2]
    assert "different vocabularies" in command(capsys, model, "-f", text, "--base", other)[2]
