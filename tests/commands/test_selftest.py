import json
import re

import pytest

from minillm import backends, selftest
from minillm.errors import BackendError
from tests.backends.vulkan import faults as vulkan_faults
from tests.models import tiny_model
from tests.selftest import cpu_faults


@pytest.fixture(autouse=True)
def few_checks(monkeypatch):
    every = selftest.checks
    wanted = re.compile(r"DEQUANT q5|F16_F32\w*_[SL] m=100 n=46 k=576")
    monkeypatch.setattr(
        selftest, "checks", lambda *given: [check for check in every(*given) if wanted.match(check.name)]
    )


def test_the_report_mirrors_the_log(command, tmp_path, monkeypatch):
    monkeypatch.setattr(backends, "real_gpus", list)
    text = command("selftest", tiny_model(tmp_path), "-t", 2).out
    assert re.match(r"cpu: Using .* isa: .* threads: 2\n", text) and "(32.00 BPW)" in text
    assert re.search(r"^TEST DEQUANT q5_0 time=(?!0\.000)[\d.]+ms avg_err=0\.014\d+ .* PASS$", text, re.M)
    assert re.search(
        r"^TEST F16_F32_L m=100 n=46 k=576 batch=2 split_k=4 matmul (?!0\.000)[\d.]+ms avg_err=", text, re.M
    )
    assert "\nSKIP vulkan: no GPU" in text and text.endswith("\n7 passed, 0 failed, 1 skipped\n")


def test_quiet_prints_only_the_summary_that_ends_the_log(command):
    summary = command("selftest", "--backend", "cpu", "-q").out
    assert re.fullmatch(r"cpu: PASS on .*\n  DEQUANT=\d/\d, F16_F32=4/4\n7 passed, 0 failed, 0 skipped\n", summary)
    assert command("selftest", "--backend", "cpu").out.endswith(f"PASS\n\n{summary}")


def test_a_backend_that_was_asked_for_is_never_skipped(command, monkeypatch):
    def absent(*_, **__):
        raise BackendError("no driver")

    monkeypatch.setattr(backends, "open_backend", absent)
    assert "no driver" in command("selftest", "--backend", "vulkan", status=1).err


@pytest.fixture(params=["cpu", "vulkan"])
def faulty(request, monkeypatch, tmp_path):
    """The name of a backend with both of the log's faults."""
    if request.param == "cpu":
        cpu_faults.plant_unwritten_rows(monkeypatch, "L")
        cpu_faults.plant_nan_dequantiser(monkeypatch, "Q5_1")
    else:
        request.getfixturevalue("vulkan")
        vulkan_faults.plant_unwritten_rows(monkeypatch, tmp_path, "L")
        vulkan_faults.plant_nan_dequantiser(monkeypatch, tmp_path, "Q5_1")
    return request.param


@pytest.mark.filterwarnings("ignore:the kernel .* failed")
def test_the_logs_two_faults_fail(command, faulty):
    text = command("selftest", "--backend", faulty, status=1).out
    assert re.search(r"^TEST DEQUANT q5_1 .* avg_err=nan .* FAIL\nm = 0 n = 0 b = 0", text, re.M)
    assert text.count("Actual result:") == text.count("Expected result:") == 3
    assert text.count("Split-k partial") == 4 and "\n4 passed, 3 failed, " in text

    quiet = command("selftest", "--backend", faulty, "-q", status=1).out
    assert "PASS" not in quiet and quiet.count("Actual result:") == quiet.count("\n  failed: ") == 3
    assert f"\n{faulty}: FAIL on " in quiet and "DEQUANT=2/3, F16_F32=2/4\n" in quiet

    report = json.loads(
        command("selftest", "--backend", faulty, "-o", "json", status=1).out, parse_constant=pytest.fail
    )
    failed = [test for test in report["backends"][0]["tests"] if not test["passed"]]
    assert [test["name"].split(" m=")[0].replace("ALIGNED_", "") for test in failed] == [
        "DEQUANT q5_1",
        *["F16_F32_L"] * 2,
    ]
    assert report["failed"] == 3 and len(failed[2]["failure"]["windows"]["Split-k partial 3"]) == 10
