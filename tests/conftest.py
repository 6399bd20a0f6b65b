"""Keeps tests out of the user's folders, and makes property tests repeatable."""

import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.backends.vulkan.conftest import vulkan  # noqa: F401

ROOT = Path(__file__).parent.parent

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

# Kernels are keyed by their sources, so one cache can serve every test run.
os.environ["MINILLM_CACHE"] = str(ROOT / ".pytest_cache" / "minillm")


@pytest.fixture(autouse=True)
def data_folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("data")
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
