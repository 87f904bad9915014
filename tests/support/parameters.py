"""Parametrize a test so that only some of its cases run in `make test`."""

import pytest


def tiered(values, always):
    """Parameters, of which those not in `always` run only in `make test-all`."""
    values = list(values)
    assert all(each in values for each in always)
    return [
        pytest.param(each, marks=() if each in always else pytest.mark.exhaustive)
        for each in values
    ]
