"""Keeps tests out of the user's folders, makes property tests repeatable, and spares every test some overhead."""

import compileall
import gc
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from tests.backends.vulkan.conftest import vulkan  # noqa: F401

ROOT = Path(__file__).parent.parent

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

# Kernels are keyed by their sources, so one cache can serve every test run.
os.environ["MINILLM_PROMPTS_GIB"] = "0"  # or a test would start from an earlier run's prompts
os.environ["MINILLM_CACHE"] = str(ROOT / ".pytest_cache" / "minillm")
# For xdist's workers and the commands that tests start, where BLAS's idle threads would spin on cores that others need.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_configure():
    """Under PYTHONDONTWRITEBYTECODE, each command that a test starts would otherwise compile the package again."""
    compileall.compile_dir(ROOT / "minillm", quiet=2)


def pytest_collection_finish():
    """Emitting a kernel sets off many garbage collections, which need not search all that was imported."""
    gc.freeze()


@pytest.fixture(autouse=True)
def data_folder(tmp_path_factory, monkeypatch):
    folder = Path(tempfile.mkdtemp(prefix="data", dir=tmp_path_factory.getbasetemp()))  # mktemp lists all the others
    monkeypatch.setenv("MINILLM_DATA", str(folder))
    monkeypatch.setenv("OLLAMA_MODELS", str(folder / "no ollama"))
    return folder


@pytest.fixture(scope="session")
def shared():
    """Other people's test data, which is never copied into the project."""
    folder = ROOT.parent / "shared"
    if not folder.is_dir():
        pytest.skip("../shared is absent")
    return folder
