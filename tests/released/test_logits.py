"""The bits of every family's logits, past three pages of the cache. `python -m tests.released.test_logits` records."""

import hashlib
import json
import os
import tempfile
from pathlib import Path

import pytest

import minillm
from tests.models import TINY, tiny_model

RECORDED = Path(__file__).parent / "fixtures" / "logits.json"
TOKENS = [(1 + 37 * i * i + 11 * i) % 509 for i in range(800)]
CASES = [f"{isa} {family} {kind}" for isa in ("avx2", "portable") for family in TINY for kind in ("Q4_0", "Q4_K")]


def digest(folder, case):
    _, family, type_name = case.split()
    with minillm.load(tiny_model(folder, family, type_name, context=1024), backend="cpu", threads=2) as model:
        session = model.session()
        rows = [session.eval(TOKENS[:790], all_logits=True), *(session.eval([token]) for token in TOKENS[790:])]
    return hashlib.sha256(b"".join(row.tobytes() for row in rows)).hexdigest()[:16]


@pytest.mark.parametrize("case", CASES)
def test_logits_have_the_recorded_bits(tmp_path, monkeypatch, case):
    monkeypatch.setenv("MINILLM_ISA", case.split()[0])
    try:
        assert digest(tmp_path, case) == json.loads(RECORDED.read_bytes())[case]
    except minillm.BackendError as error:
        if "cannot run" not in str(error):
            raise
        pytest.skip(str(error))


if __name__ == "__main__":
    digests = {}
    with tempfile.TemporaryDirectory() as scratch:
        for case in CASES:
            os.environ["MINILLM_ISA"] = case.split()[0]
            digests[case] = digest(scratch, case)
    RECORDED.write_text(json.dumps(digests, indent=0) + "\n", encoding="utf-8")
