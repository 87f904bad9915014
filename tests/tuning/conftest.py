import pytest

from vllm.longtail import kernels
from vllm.longtail.kernels import choices


@pytest.fixture
def library():
    """The installed kernels, with nothing learnt about them before or after."""
    kernels.load()
    choices.reset()
    yield
    choices.reset()
