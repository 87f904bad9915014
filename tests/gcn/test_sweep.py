"""Every row of docs/models.md for the MI50 and the K100-AI, run again."""

import pytest

from tests.support.sweep import assert_as_listed, listed

pytestmark = pytest.mark.exhaustive


@pytest.mark.parametrize("architecture", listed("mi50"))
def test_mi50(mi50, architecture):
    assert_as_listed(mi50, "mi50", architecture)


@pytest.mark.parametrize("architecture", listed("k100_ai"))
def test_k100_ai(k100_ai, architecture):
    assert_as_listed(k100_ai, "k100_ai", architecture)
