"""The checks that `minillm selftest` makes, on this machine's kernels."""

import re

import pytest

from minillm.backends import open_backend
from minillm.selftest import checks


def assert_pass(backend, pattern):
    results = [(check.name, check.run()) for check in checks(backend) if re.match(pattern, check.name)]
    assert results
    assert not "\n".join(line for name, result in results if not result.passed for line in result.lines(name))


@pytest.mark.parametrize("pattern", ["DEQUANT|EXTREME", "F16_F32", "MATMUL", "(?!DEQUANT|EXTREME|F16_F32|MATMUL)"])
def test_cpu(pattern):
    assert_pass(open_backend("cpu", threads=2), pattern)


# A software driver takes minutes to compile every variant of every type, so matmuls are sampled.
@pytest.mark.parametrize(
    "pattern",
    [
        "DEQUANT|EXTREME",
        r"F16_F32\w+ m=8 ",
        "MATMUL q4_K (vector|M_aligned_ll)",
        "(?!DEQUANT|EXTREME|F16_F32|MATMUL|ATTENTION|EXPERTS|MODEL)",
        "ATTENTION.* sinks|EXPERTS q8_0|MODEL q4_0$",
        pytest.param(
            r"F16_F32\w+ m=49 |ATTENTION(?!.* sinks)|EXPERTS (?!q8_0)|MODEL (?!q4_0$)", marks=pytest.mark.exhaustive
        ),
    ],
)
def test_vulkan(vulkan, pattern):
    assert_pass(vulkan, pattern)
