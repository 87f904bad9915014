"""The fixes that several findings share: each is a sentence and a command."""

import shlex
from collections.abc import Iterable

from . import amd
from .facts import Card, Facts, Target

Remedy = tuple[str, str]

# Its torch and Triton are built for gfx906, with the rocBLAS kernels that others lack.
_GFX906_IMAGE = "aiinfos/vllm-gfx906-mobydick:v0.23.1rc0.x-rocm7.2.1-pytorch2.11.0"


def pip(facts: Facts, *arguments: str) -> str:
    return shlex.join([facts.host.python, "-m", "pip", *arguments])


def install_torch(facts: Facts, target: Target) -> Remedy:
    if target.name == "gfx906":
        sentence = (
            "Build in an image whose torch (2.11 or newer), rocBLAS and Triton are "
            "made for gfx906, such as this one"
        )
        return sentence, f"docker pull {_GFX906_IMAGE}"
    if target.is_hip:
        source = "Hygon's image for DTK 26.04 or newer" if target.needs_dtk else "ROCm"
        sentence = (
            f"Use the torch (2.11 or newer, with {target.name} code), torchvision and "
            f"Triton of {source}, never the package index's. To see what is installed"
        )
        return sentence, pip(facts, "show", "torch", "torchvision", "triton")
    pins = facts.wheel.torch_requirements or ("torch",)
    # Forced, because a torch for another CUDA writes over the files of cuDNN and NCCL
    # without pip's noticing. That would also upgrade numpy, past what numba allows.
    numpy = f"numpy=={facts.torch.numpy}"
    return (
        "Install the torch that this wheel requires",
        pip(facts, "install", "--force-reinstall", *pins, numpy, *_index(target)),
    )


def install_wheel(facts: Facts, target: Target) -> Remedy:
    # Reinstalling a HIP wheel's requirements would replace the vendor's torch.
    alone = ["--no-deps"] if target.is_hip else []
    install = pip(facts, "install", "--force-reinstall", *alone, *_index(target))
    return (
        f"In a checkout of vLLM Longtail, build and install the {target.name} wheel",
        f"make wheel TARGET={target.name} && {install} dist/vllm-*.{target.name}-*.whl",
    )


def install_compiler(facts: Facts, with_headers: bool = False) -> Remedy:
    headers = f" python{facts.host.python_version}-dev" if with_headers else ""
    sentence, command = apt_install(facts, f"gcc libc6-dev{headers}")
    without_root = (
        "Without root, `make serve` in a checkout fetches a compiler, and "
        "conda-forge's gcc and gxx will do too"
    )
    return f"{without_root}. {sentence}", command


def apt_install(facts: Facts, packages: str) -> Remedy:
    if facts.host.in_container:
        command = f"RUN apt-get update && apt-get install -y {packages}"
        return "On Debian or Ubuntu, add to the Dockerfile", command
    return "On Debian or Ubuntu", f"sudo apt install {packages}"


def enlarge_shared_memory(facts: Facts) -> Remedy:
    if facts.host.in_container:
        sentence = "Start the container with a larger /dev/shm"
        return sentence, "docker run --shm-size=8g ..."
    return "Enlarge /dev/shm", "sudo mount -o remount,size=8g /dev/shm"


def select_cards(facts: Facts, cards: Iterable[Card]) -> str:
    indices = ",".join(str(card.index) for card in cards)
    if facts.driver.vendor == "NVIDIA":
        return (
            f"export CUDA_DEVICE_ORDER=PCI_BUS_ID {facts.selection.variable}={indices}"
        )
    first, variable, last = amd.VARIABLES
    return f"unset {first} {last}; export {variable}={indices}"


def _index(target: Target) -> list[str]:
    return ["--extra-index-url", target.torch_index] if target.torch_index else []
