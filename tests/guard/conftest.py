import shutil

import pytest

from tests.support.models import save_tiny_qwen3
from tools.rehearsal.sweep.checkpoints import save_model


@pytest.fixture(scope="session")
def loader(warm_cpu):
    """Calls functions in one fork, since an engine's config changes its process."""
    with warm_cpu.fork() as fork:
        yield fork.call


@pytest.fixture(scope="session")
def _originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    save_tiny_qwen3(folder / "dense")
    save_model("Qwen3MoeForCausalLM", folder / "experts")
    return folder


@pytest.fixture
def dense(_originals, tmp_path):
    """A checkpoint for the test to spoil."""
    return shutil.copytree(_originals / "dense", tmp_path / "dense")


@pytest.fixture
def experts(_originals, tmp_path):
    return shutil.copytree(_originals / "experts", tmp_path / "experts")
