import functools
import shutil

import pytest

from tests.checkpoint.exports import SOUND


@pytest.fixture(scope="session")
def loader(warm_cpu):
    """Calls functions in one fork, since an engine's config changes its process."""
    with warm_cpu.fork() as fork:
        yield fork.call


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
