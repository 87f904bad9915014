import pytest

from tests.check.cases import Farm


@pytest.fixture(scope="session")
def farm(tmp_path_factory):
    return Farm(tmp_path_factory.mktemp("farm"))
