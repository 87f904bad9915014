import functools
import shutil

import pytest

from tests.checkpoint.exports import SOUND
from tests.guard.loads import loading_process


@pytest.fixture(scope="session")
def loader():
    with loading_process() as run:
        yield run


@pytest.fixture(scope="session")
def sound(tmp_path_factory):
    """The folder of a sound checkpoint, by its kind. Tests do not change it."""

    @functools.cache
    def folder_of(kind="qwen3"):
        SOUND[kind](folder := tmp_path_factory.mktemp(kind))
        return folder

    return folder_of


@pytest.fixture
def copy_of(sound, tmp_path):
    return lambda kind="qwen3": shutil.copytree(sound(kind), tmp_path / "model")
