import pytest

from tests.doctor import mocked_machine
from tests.support import harness, samples
from tools.base.checkout import Checkout
from tools.sm70 import requirements
from tools.sm70.toolkit import find_toolkit

# vllm itself is imported afresh for each machine, since it looks at the cards.
_SLOW_IMPORTS = (
    "fastapi",
    "openai.types.responses",
    "torch._inductor.pattern_matcher",
    "transformers.modeling_utils",
    "transformers.models.auto.processing_auto",
    "xgrammar",
)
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


@pytest.fixture(scope="session")
def cuda_library():
    """A real library with the given code."""
    toolkit, source = find_toolkit(), "__global__ void store(int* p) { *p = 1; }\n"
    return lambda number, code: samples.cuda_library(
        toolkit, source, f"-gencode=arch=compute_{number},code=[{code}]"
    )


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

    def run(*command, target="sm70", extension=None, packages=None, **changes):
        folder = tmp_path_factory.mktemp("machine")
        site = folder / "site"
        install_wheel(site, target, extension or cuda_library(70, "sm_70"))
        for name, library in (packages or {}).items():
            add_package(site, name, library)
        places = {"site": str(site), "no_model": str(folder)}
        scenario = {**_HEALTHY, **changes, **places, "command": list(command)}
        warm = harness.importing(mocked_machine.__name__, *_SLOW_IMPORTS)
        return warm.command(mocked_machine.run, scenario)

    return run
