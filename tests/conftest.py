from functools import partial

import pytest

from tools.rehearsal.machine import Machine
from tools.rehearsal.mocked_machine import MockedMachine
from tools.rehearsal.v100 import V100, sm70_wheel


@pytest.fixture(scope="session")
def v100():
    """FlashInfer and flash-attn are installed here, so importing either is noticed."""
    with MockedMachine(
        Machine(V100, sm70_wheel(), foreign_packages_installed=True)
    ) as opened:
        yield opened


@pytest.fixture(scope="session")
def bare_v100():
    with MockedMachine(Machine(V100, sm70_wheel())) as opened:
        yield opened


@pytest.fixture
def on_v100(v100):
    def run(function, *arguments, cards=None, environment=None, **keywords):
        record = v100.run(partial(function, *arguments, **keywords), cards, environment)
        print(record.log, *record.problems, sep="\n")
        return record

    return run
