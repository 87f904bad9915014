"""Hygon's torch converts sources in a way of its own. `make check-dtk` builds them."""

import subprocess
import sys

import pytest

from tools.base.checkout import Checkout
from tools.hip import fake_dtk

pytestmark = pytest.mark.slow

SOURCE = """#include <cuda_runtime.h>
#if CUDA_VERSION >= 12000 && __CUDA_ARCH__ >= 800
cudaDeviceProp properties;
#endif
"""
CONVERT = """
import sys
from pathlib import Path
from tools.hip import hipify

torch, folder, undo = sys.argv[1:]
converter = hipify.import_hipify(Path(torch))
if undo:
    hipify.undo_hygons_macros(converter)
converter.hipify(folder, output_directory=folder, is_pytorch_extension=True)
"""


@pytest.fixture(scope="module")
def hygons_torch(real_toolkit, tmp_path_factory):
    fake_dtk.install_torch(site := tmp_path_factory.mktemp("site"), real_toolkit)
    return site / "torch"


def converted(torch, folder, undo):
    (folder / "kernel.cu").write_text(SOURCE)
    command = [sys.executable, "-c", CONVERT, torch, folder, "yes" * undo]
    subprocess.run(command, cwd=Checkout().root, check=True)
    return (folder / "kernel.hip").read_text()


def test_left_alone_it_includes_a_header_that_the_stable_abi_forbids(
    hygons_torch, tmp_path
):
    text = converted(hygons_torch, tmp_path, undo=False)
    assert "ATen/dtk_macros.h" in text and "__CUDA_ARCH__" not in text


def test_its_macros_are_undone_and_its_types_kept(hygons_torch, tmp_path):
    text = converted(hygons_torch, tmp_path, undo=True)
    assert "dtk_macros" not in text
    assert "#if TORCH_HIP_VERSION >= 12000 && __CUDA_ARCH__ >= 800" in text
    assert "hipDeviceProp_t_v2" in text
