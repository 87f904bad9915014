"""Keep engines out of `make test-quick`, and deal the files to xdist's workers."""

from collections import defaultdict

import pytest

# The fixtures of conftest.py that give a warm process. Files that use one of the mocked
# machines run on one worker, so that it is mocked once.
_GROUP_BY_FIXTURE = {
    "mi50": "gcn",
    "k100_ai": "gcn",
    "v100": "v100",
    "bare_v100": "v100",
    "warm_cpu": None,
}
_NOT_QUICK = ("engine", "slow", "exhaustive")

running_test = None


def _is_quick(test):
    return not any(test.get_closest_marker(name) for name in _NOT_QUICK)


def require_engine_marker():
    if running_test and _is_quick(running_test):
        pytest.fail("a test that starts an engine needs @pytest.mark.engine")


def mark_engine_tests(tests):
    for test in tests:
        if _GROUP_BY_FIXTURE.keys() & test.fixturenames:
            test.add_marker(pytest.mark.engine)


def assign_groups(tests):
    """Give each file's tests one xdist group, and put the longest groups first, so
    that no worker is left with a long one at the end. Returns the tests in order."""
    files, groups = defaultdict(list), defaultdict(list)
    for test in tests:
        files[test.nodeid.partition("::")[0]].append(test)
    for path, own in files.items():
        fixtures = {name for test in own for name in test.fixturenames}
        shared = (g for name, g in _GROUP_BY_FIXTURE.items() if g and name in fixtures)
        groups[next(shared, path)] += own
    for name, members in groups.items():
        for test in members:
            test.add_marker(pytest.mark.xdist_group(name))
    longest_first = sorted(groups.values(), key=_count_long_tests, reverse=True)
    return [test for group in longest_first for test in group]


def _count_long_tests(tests):
    return sum(not _is_quick(test) for test in tests)
