"""The kernel tests run on the host executor, or with `--device cuda` on a card.

A process holds one family of kernels. test_gcn.py runs the suite again for GCN's.
"""

from pathlib import Path

import pytest
import torch

from tools.kernels import build
from tools.kernels.executor import MATRIX_INSTRUCTIONS, Executor
from vllm.longtail import kernels


def pytest_addoption(parser):
    parser.addoption("--device", choices=["host", "cuda"], default="host")
    parser.addoption("--family", choices=kernels.FAMILIES, help="for the executor")
    parser.addoption(
        "--matrix-cores", choices=MATRIX_INSTRUCTIONS, help="for GCN's executor"
    )
    parser.addoption("--kernel-library", type=Path, help="test this _C.so; build none")


def pytest_configure(config):
    for marker in (
        "no_card: has nothing to say about a card",
        "no_matrix_cores: is about the choices of a chip that has none",
        "only_on(family): needs that family's kernels",
        "own_build: builds what it tests, so it is not repeated on a card or for GCN",
    ):
        config.addinivalue_line("markers", marker)


def family_of(config):
    if config.getoption("device", "host") == "cuda":
        return "gcn" if torch.version.hip else "volta"
    return config.getoption("family", None) or "volta"


def pytest_collection_modifyitems(config, items):
    def applies(item):
        if item.get_closest_marker("no_card") and on_card:
            return False
        if item.get_closest_marker("own_build") and is_repeat:
            return False
        if item.get_closest_marker("no_matrix_cores") and has_matrix_cores:
            return False
        only = item.get_closest_marker("only_on")
        return only is None or only.args == (family_of(config),)

    on_card = config.getoption("device", "host") == "cuda"
    has_matrix_cores = config.getoption("matrix_cores", None)
    is_repeat = on_card or family_of(config) != "volta"
    items[:] = filter(applies, items)


@pytest.fixture(scope="session")
def on_card(pytestconfig):
    return pytestconfig.getoption("device", "host") == "cuda"


@pytest.fixture(scope="session")
def library(pytestconfig, on_card):
    path = pytestconfig.getoption("kernel_library", None)
    family = family_of(pytestconfig)
    if path is None and kernels.is_loaded():
        kernels.load(family)  # fails if it is the other family
        return  # an earlier test has loaded the installed build, of the same source
    if path is None:
        path = (
            build.build_for_card() if on_card else build.build_for_host(family=family)
        )
    torch.ops.load_library(path)
    if instruction := pytestconfig.getoption("matrix_cores", None):
        Executor().set_matrix_cores(instruction)


@pytest.fixture(scope="session")
def device(library, on_card):
    """The torch device on which the loaded kernels run."""
    return "cuda" if on_card else "cpu"


@pytest.fixture
def executor(library):
    executor = Executor()
    executor.reset()
    yield executor
    executor.reset()
