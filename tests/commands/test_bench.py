"""`bench` and `tune`: what they report, never how fast it was."""

import csv
import io
import json
import sys
from types import SimpleNamespace

import pytest

from minillm.backends.base import Limits
from minillm.backends.cpu import timing
from minillm.backends.cpu.backend import CpuBackend
from minillm.backends.cpu.native.team import Team
from minillm.measure import benchmark
from minillm.picker.cost import CostModel
from minillm.picker.profile import load_cost_model, save_profile, user_profile
from minillm.rounding import ceil_div
from tests.models import tiny_model


@pytest.fixture(autouse=True)
def small_measurements(monkeypatch):
    monkeypatch.setattr(timing, "COLD_BYTES", 4 << 20)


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


def test_speeds_and_limits_from_a_known_clock(bench, monkeypatch):
    """The tiny model has two layers of 36,864 weights and a head of 32,768, at 18 bytes for 32."""
    ticks = iter([0, 1, 0, 4, 0, 0.5, 0, 0.25, 0, 1, 0, 0.5, 0, 0.25, 0, 0.125])
    # While the tokens double in speed, so does the best pattern of reads, but for one burst. Another has a burst too.
    reads = iter([1, 4, 99, 1, 8, 1, 1, 16, 1, 1, 500, 1])
    monkeypatch.setattr(timing.Roofline, "read_rate", lambda *_: 62_976 * next(reads))
    monkeypatch.setattr(benchmark, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    # A prompt's last layer only fills its cache: Q, K and V are 8,192 weights.
    # A token reads 59,904 bytes of weights, and at an average depth of 12 another 3,072 of cache.
    monkeypatch.setattr(CpuBackend, "measure_limits", lambda _: Limits(1, 45_056 * 50))
    prompt, generation = json.loads(bench("-p", 8, "-n", 4, "-d", 10, "-o", "json").out)
    names = "samples_ts", "avg_ts", "stddev_ts", "avg_ns", "limit_ts", "share_of_limit"
    assert [prompt[name] for name in names] == [[8, 2], 5, pytest.approx(18**0.5), 2.5e9, 50, 0.1]
    assert [generation[name] for name in names] == [[8, 16], 12, pytest.approx(32**0.5), 3.75e8, 48, 0.25]
    assert generation["read_bytes_per_second"] == 62_976 * 12


def test_a_slow_moment_does_not_lower_a_tests_limits(bench, monkeypatch):
    measured = iter([Limits(1e9, 8e9), Limits(2e9, 7e9), Limits(4e9, 5e9), Limits(3e9, 6e9)])
    monkeypatch.setattr(CpuBackend, "measure_limits", lambda _: next(measured))
    rows = json.loads(bench("-p", "8,16", "-n", 0, "-o", "json").out)
    limits = [(row["read_bytes_per_second"], row["peak_multiply_adds_per_second"]) for row in rows]
    assert limits == [(2e9, 8e9), (4e9, 6e9)]


def test_the_table_names_tests_as_llama_bench_does(bench):
    out, err = bench("-p", 8, "-n", 4, "-d", 5)
    lines = out.splitlines()
    assert err.splitlines()[-1].startswith("limit: ")
    assert [line.split("|")[6].strip() for line in lines[2:]] == ["pp8 @ d5", "tg4 @ d5"]


def test_a_model_that_embeds_has_only_its_prompts_timed(command, tmp_path):
    arguments = ["bench", tiny_model(tmp_path, "bert"), "--backend", "cpu", "-r", 1]
    out, err = command(*arguments, "-p", 300, "-o", "json")
    assert [row["test"] for row in json.loads(out)] == ["pp300"] and "is for embedding" in err
    assert "give -p" in command(*arguments, "-p", 0, status=1).err


def test_a_file_name_stays_text_in_csv(command, path, monkeypatch):
    monkeypatch.chdir(path.parent)
    path.rename(name := "=a,b.gguf" if sys.platform == "win32" else '=a,"b".gguf')
    out = command("bench", name, "--backend", "cpu", "-p", 2, "-n", 0, "-r", 1, "-o", "csv").out
    (row,) = csv.DictReader(io.StringIO(out))
    assert row["model_filename"] == f"'{name}"


def test_kernels_shows_what_a_profile_predicts_and_picks(bench, monkeypatch):
    backend = CpuBackend()
    names = [candidate.name for candidate in backend.candidates("Q4_0")]
    microseconds = {name: 2 if name == names[1] else 7 for name in names}
    costs = {f"Q4_0/{name}": [0, 0, 1e-6 * cost, 0, 0] for name, cost in microseconds.items()}
    save_profile(user_profile(backend.hardware), costs, {})
    monkeypatch.setattr(CpuBackend, "time_matmul", lambda _, shape, rivals, rounds: [3e-6] * len(rivals))
    rows = json.loads(bench("-p", 8, "-n", 1, "--kernels", "-o", "json").out)
    in_layers = {(m, n, k) for m, k in [(32, 64), (64, 64), (128, 64), (64, 128)] for n in (1, 8)}
    assert {(row["m"], row["n"], row["k"]) for row in rows} == in_layers | {(512, 1, 64)}
    shown = {(row["kernel"], round(row["predicted_us"]), round(row["measured_us"]), row["picked"]) for row in rows}
    assert shown == {(name, cost, 3, cost == 2) for name, cost in microseconds.items()}


def test_the_profile_gives_each_kind_of_work_its_time(bench, monkeypatch):
    """If every stage takes a microsecond, a layer has four for matmuls and one for attention, and the head one."""
    monkeypatch.setattr(Team, "time", lambda *_: 1e-6)
    rows = {row["work"]: row for row in json.loads(bench("-p", 0, "-n", 4, "--profile", "-o", "json").out)}
    assert [rows[work]["us_a_token"] for work in ("matmul Q4_0", "attention")] == pytest.approx([9, 2])
    assert rows["attention"]["share"] == pytest.approx(2 / 22)  # rows are worked on before each of those


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [(("-p", "1,x"), 2, "whole numbers"), (("-p", 0, "-n", 0), 2, "both 0"), (("-c", 64), 1, "need 512 tokens")],
)
def test_mistakes(bench, arguments, status, cause):
    assert cause in bench(*arguments, status=status).err


def test_tune_saves_a_profile_that_the_picker_reads(command, path, monkeypatch):
    """Two kernels are far ahead. The wide one has twice the speed, but wastes it on a single token."""
    backend = CpuBackend()
    candidates = backend.candidates("Q4_0")
    narrow, wide = min(candidates, key=lambda each: each.nr), max(candidates, key=lambda each: each.nr)

    def seconds(shape, each):
        padded = ceil_div(shape.m, each.mr) * each.mr * ceil_div(shape.n, each.nr) * each.nr * shape.k
        return padded * (1e-9 if each == wide else 2e-9 if each == narrow else 99e-9)

    monkeypatch.setattr(CpuBackend, "time_matmul", lambda _, shape, rivals, rounds: [seconds(shape, r) for r in rivals])
    misled = CostModel({each.key: [0, 0, 9 if each in (narrow, wide) else 1, 0, 0] for each in candidates})
    monkeypatch.setattr("minillm.measure.tuning.shipped_cost_model", lambda _: misled)
    report = json.loads(command("tune", path, "--backend", "cpu", "-r", 1, "-o", "json").out)
    assert report["types"] == ["Q4_0"] and report["held_out_shapes"] >= 100
    regrets = [report[name]["geomean_regret"] for name in ("held_out", "best_single_kernel", "shipped")]
    assert regrets[0] < regrets[1] < regrets[2]
    model = load_cost_model(backend.family, backend.hardware)
    assert model.costs.keys() == {each.key for each in candidates}
    assert [candidates[model.pick(candidates, 512, n, 512, backend.workers)] for n in (1, 512)] == [narrow, wide]


def test_speed_is_measured_past_the_trained_context(tmp_path, command):
    path = tiny_model(tmp_path, context=32)
    out = command("bench", path, "-p", 0, "-n", 2, "-d", 40, "-r", 1, "--backend", "cpu", "-o", "json").out
    assert [(row["n_gen"], row["n_depth"]) for row in json.loads(out)] == [(2, 40)]
