"""Cases for `parametrize`, of which the default run takes a few and `pytest -m exhaustive` the rest."""

from itertools import product

import pytest


def sweep(cases, usual):
    """`usual` lists the default run's cases, or is a function of a case's values that tells them."""
    rows = [_values(case) for case in cases]
    chosen = [row for row in rows if usual(*row)] if callable(usual) else [_values(case) for case in usual]
    assert chosen and all(row in rows for row in chosen)
    return [pytest.param(*row, marks=() if row in chosen else pytest.mark.exhaustive) for row in rows]


def covering(*axes):
    """Every combination. The default run takes just enough of them for each value of each axis to appear."""
    axes = [list(axis) for axis in axes]
    usual = [tuple(axis[index % len(axis)] for axis in axes) for index in range(max(map(len, axes)))]
    return sweep(product(*axes), usual)


def _values(case):
    return case if isinstance(case, tuple) else (case,)
