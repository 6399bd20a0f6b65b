"""Whole numbers of tiles, blocks and pages."""

from typing import Any


def ceil_div(count: Any, size: Any) -> Any:
    """For Python's integers and a kernel's alike."""
    return (count + size - 1) // size


def round_up(count: Any, multiple: Any) -> Any:
    return ceil_div(count, multiple) * multiple
