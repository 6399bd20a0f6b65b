"""`bench` and `tune`: what they report, never how fast it was."""

import csv
import io
import json
from itertools import groupby

import pytest

from minillm import tuning
from minillm.backends.base import Limits
from minillm.backends.cpu import CpuBackend, roofline
from minillm.picker.profile import load_cost_model
from tests.models import tiny_model


@pytest.fixture(autouse=True)
def small_measurements(monkeypatch):
    monkeypatch.setattr(roofline, "COLD_BYTES", 4 << 20)
    monkeypatch.setattr(tuning, "_SECONDS_A_SHAPE", 0)


@pytest.fixture
def path(tmp_path):
    return tiny_model(tmp_path, type_name="Q4_0")


@pytest.fixture
def bench(command, path):
    return lambda *arguments, **status: command("bench", path, "--backend", "cpu", "-r", 2, *arguments, **status)


def test_sweeps_give_one_entry_a_test_with_llama_benchs_names(bench):
    rows = json.loads(bench("-p", "8,16", "-n", 4, "-d", "0,5", "-t", "1,2", "-o", "json").out)
    expected = [(t, p, n, d) for t in (1, 2) for d in (0, 5) for p, n in [(8, 0), (16, 0), (0, 4)]]
    assert [(row["n_threads"], row["n_prompt"], row["n_gen"], row["n_depth"]) for row in rows] == expected
    for row in rows:
        assert row["avg_ts"] == pytest.approx(sum(row["samples_ts"]) / 2) and row["stddev_ts"] >= 0
        assert row["share_of_limit"] == pytest.approx(row["avg_ts"] / row["limit_ts"])


def test_a_slow_moment_does_not_lower_a_tests_limits(bench, monkeypatch):
    measured = iter([Limits(1e9, 8e9), Limits(2e9, 7e9), Limits(4e9, 5e9), Limits(3e9, 6e9)])
    monkeypatch.setattr(CpuBackend, "measure_limits", lambda _: next(measured))
    rows = json.loads(bench("-p", 8, "-n", 4, "-o", "json").out)
    limits = [(row["read_bytes_per_second"], row["peak_multiply_adds_per_second"]) for row in rows]
    assert limits == [(2e9, 8e9), (4e9, 6e9)]


def test_the_table_names_tests_as_llama_bench_does(bench):
    lines = bench("-p", 8, "-n", 4, "-d", 5).out.splitlines()
    assert [line.split("|")[6].strip() for line in lines[2:]] == ["pp8 @ d5", "tg4 @ d5"]


def test_a_file_name_stays_text_in_csv(command, path, monkeypatch):
    monkeypatch.chdir(path.parent)
    path.rename('=a,"b".gguf')
    out = command("bench", '=a,"b".gguf', "--backend", "cpu", "-p", 2, "-n", 0, "-r", 1, "-o", "csv").out
    (row,) = csv.DictReader(io.StringIO(out))
    assert row["model_filename"].endswith('=a,"b".gguf') and not row["model_filename"].startswith("=")


def test_kernels_picks_the_cheapest_prediction_for_each_shape(bench):
    rows = json.loads(bench("-p", 8, "-n", 1, "--kernels", "-o", "json").out)
    assert {row["n"] for row in rows} == {1, 8}
    for _, group in groupby(rows, lambda row: (row["m"], row["n"], row["k"])):
        rivals = list(group)
        assert [row for row in rivals if row["picked"]] == [min(rivals, key=lambda row: row["predicted_us"])]


def test_the_profile_accounts_for_a_whole_token(bench):
    rows = json.loads(bench("-p", 0, "-n", 4, "--profile", "-o", "json").out)
    assert {"matmul Q4_0", "attention"} <= {row["work"] for row in rows}
    assert sum(row["share"] for row in rows) == pytest.approx(1)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [(("-p", "1,x"), 2, "whole numbers"), (("-p", 0, "-n", 0), 2, "both 0"), (("-c", 64), 1, "need 512 tokens")],
)
def test_mistakes(bench, arguments, status, cause):
    assert cause in bench(*arguments, status=status).err


def test_tune_saves_a_profile_that_the_picker_reads(command, path):
    report = json.loads(command("tune", path, "--backend", "cpu", "-r", 1, "-o", "json").out)
    assert report["types"] == ["Q4_0"] and report["held_out_shapes"] >= 100
    for name in ("held_out", "shipped", "best_single_kernel"):
        assert 1 <= report[name]["geomean_regret"] <= report[name]["worst_regret"] >= report[name]["total_regret"]
    backend = CpuBackend()
    assert load_cost_model(backend.family, backend.hardware).costs.keys() == {c.key for c in backend.candidates("Q4_0")}
