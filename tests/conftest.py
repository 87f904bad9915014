import pytest

from tests.support import harness, tiers


@pytest.fixture(scope="session")
def warm_cpu():
    return harness.cpu()


@pytest.fixture(scope="session")
def v100():
    """FlashInfer and flash-attn are installed here, so importing either is noticed."""
    return harness.mocked("v100")


@pytest.fixture(scope="session")
def bare_v100():
    return harness.mocked("bare_v100")


@pytest.fixture(scope="session")
def mi50():
    return harness.mocked("mi50")


@pytest.fixture(scope="session")
def k100_ai():
    return harness.mocked("k100_ai")


# Before `-m` selects by marker, and xdist reads the groups.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    tiers.mark_engine_tests(items)
    if hasattr(config, "workerinput"):
        items[:] = tiers.assign_groups(items)


def pytest_runtest_protocol(item):
    tiers.running_test = item
