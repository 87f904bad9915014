import pytest

from tools.rehearsal import gcn
from tools.rehearsal.mocked_machine import MockedMachine


# Both have the vendors' add-ons installed, so that importing one is noticed.
@pytest.fixture(scope="session")
def mi50():
    with MockedMachine(gcn.mi50()) as opened:
        yield opened


@pytest.fixture(scope="session")
def k100_ai():
    with MockedMachine(gcn.k100_ai()) as opened:
        yield opened
