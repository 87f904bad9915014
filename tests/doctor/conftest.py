import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from tests.support.servers import ENGINE_ENVIRONMENT
from tools.base.checkout import Checkout
from tools.sm70 import requirements
from tools.sm70.toolkit import find_toolkit

_HEALTHY = {
    "cards": [("Tesla V100-SXM2-32GB", (7, 0))],
    "driver": ("570.172.08", 12080),
    "torch": ("2.14.0+cu126", "12.6", ["sm_60", "sm_70", "sm_80"]),
    "environment": {},
    "extensions_load": True,
    "real_paths": False,
    "fault": None,
    "broken": None,
    "hip": None,
    "triton_target": None,
}
_CLEARED = (
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"),
    *("NCCL_P2P_DISABLE", "VLLM_TARGET_DEVICE"),
)


@pytest.fixture(scope="session")
def cuda_library(tmp_path_factory):
    """A real library with the given code. Like our extensions, it links CUDA 12."""
    toolkit = find_toolkit()

    @cache
    def build(number, code):
        folder = tmp_path_factory.mktemp("library")
        source, library = folder / "kernel.cu", folder / "kernel.so"
        source.write_text("__global__ void store(int* p) { *p = 1; }\n")
        flags = ["-shared", "-Xcompiler=-fPIC", "-cudart=shared"]
        flags += [f"-L{toolkit.library('libcudart.so').parent}"]
        flags += [f"-gencode=arch=compute_{number},code=[{code}]"]
        subprocess.run([*toolkit.command(), *flags, source, "-o", library], check=True)
        return library

    return build


def install_wheel(site, target, extension):
    """The development tree, under another wheel's name and with its extension."""
    (site / "vllm").mkdir(parents=True)
    for entry in (Checkout().editable / "vllm").iterdir():
        if ".so" not in entry.name:
            (site / "vllm" / entry.name).symlink_to(entry)
    (site / "vllm/_C_stable_libtorch.abi3.so").symlink_to(extension)
    lines = ["Name: vllm", f"Version: 0.36.0+longtail1.{target}"]
    pins = requirements.TORCH_BUILDS if target == "sm70" else {}
    lines += [f"Requires-Dist: {name}=={version}" for name, version in pins.items()]
    (site / "vllm-0.36.0.dist-info").mkdir()
    (site / "vllm-0.36.0.dist-info/METADATA").write_text("\n".join(lines))
    # These hide the development environment's, which are built for CUDA 13.
    for name in ("torchaudio", "torchvision"):
        add_package(site, name, extension)


def add_package(site, name, library):
    info = site / f"{name}-1.0.dist-info"
    info.mkdir()
    (site / f"lib{name}.so").symlink_to(library)
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    (info / "RECORD").write_text(f"lib{name}.so,,\n")


@pytest.fixture(scope="session")
def machine(tmp_path_factory, cuda_library):
    """Run `vllm ...` on a healthy V100 machine, or on one with the given changes."""
    environment = {k: v for k, v in os.environ.items() if k not in _CLEARED}
    environment["TRITON_CACHE_DIR"] = str(tmp_path_factory.mktemp("triton"))
    with subprocess.Popen(
        [sys.executable, Path(__file__).with_name("mocked_machine.py")],
        env={**environment, **ENGINE_ENVIRONMENT, "HF_HUB_OFFLINE": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as server:

        def run(*command, target="sm70", extension=None, packages=None, **changes):
            folder = tmp_path_factory.mktemp("machine")
            site = folder / "site"
            install_wheel(site, target, extension or cuda_library(70, "sm_70"))
            for name, library in (packages or {}).items():
                add_package(site, name, library)
            places = {"site": str(site), "output": str(folder)}
            scenario = {**_HEALTHY, **changes, **places, "command": command}
            print(json.dumps(scenario), file=server.stdin, flush=True)
            status = int(server.stdout.readline())
            output = ((folder / name).read_text() for name in ("stdout", "stderr"))
            return subprocess.CompletedProcess(command, status, *output)

        yield run
