"""The fixes that several findings share: each is a sentence and a command."""

import shlex
from collections.abc import Iterable

from vllm.longtail.hardware.table import Target

from . import amd
from .facts import Card, Facts

Remedy = tuple[str, str]


def pip(facts: Facts, *arguments: str) -> str:
    return shlex.join([facts.host.python, "-m", "pip", *arguments])


def torch_image(target: Target) -> str | None:
    return next((chip.torch_image for chip in target.chips if chip.torch_image), None)


def install_torch(facts: Facts, target: Target) -> Remedy:
    if image := torch_image(target):
        sentence = (
            "Build in an image whose torch (2.11 or newer), rocBLAS and Triton are "
            f"made for {target.name}, such as this one"
        )
        return sentence, f"docker pull {image}"
    if target.toolkit.is_hip:
        source = (
            "Hygon's image for DTK 26.04 or newer" if target.toolkit.is_dtk else "ROCm"
        )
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
    alone = ["--no-deps"] if target.toolkit.is_hip else []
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
    index = target.toolkit.torch_index
    return ["--extra-index-url", index] if index else []
