"""Vulkan tests skip without a driver, unless MINILLM_REQUIRE_VULKAN=1. The validation layer must stay silent."""

import os
import sys

import pytest

from minillm.backends import open_backend
from minillm.errors import BackendError

REQUIRED = os.environ.get("MINILLM_REQUIRE_VULKAN") == "1"
os.environ.setdefault("MINILLM_VULKAN_VALIDATE", "1")


def unavailable(reason):
    if REQUIRED:
        pytest.fail(f"MINILLM_REQUIRE_VULKAN=1, but {reason}")
    pytest.skip(reason)


def require_vulkan():
    try:
        from minillm.backends.vulkan import find_devices

        devices = find_devices()
    except BackendError as error:
        unavailable(str(error))
    if all(device.lacks for device in devices):
        unavailable(str(devices[0]))


@pytest.fixture
def vulkan():
    """An open backend."""
    require_vulkan()
    from minillm.backends.vulkan.hardware import complaints

    complaints.clear()
    yield open_backend("vulkan")
    assert not complaints


@pytest.fixture
def package(vulkan):
    """minillm.backends.vulkan, which cannot be imported without a loader."""
    return sys.modules["minillm.backends.vulkan"]
