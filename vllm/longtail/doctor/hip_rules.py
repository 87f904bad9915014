"""For a HIP wheel: are the cards within reach, and is the software the vendor's?"""

import re
import shlex
from collections.abc import Iterator

from vllm.longtail.hardware.table import Target

from .amd import NO_DEVICE
from .facts import Driver, Facts
from .findings import Finding, Severity
from .remedies import install_torch, install_wheel, pip
from .software_rules import lacking, lacks

_OLDEST_TORCH = (2, 11)
_KERNEL_LOG = "sudo dmesg | grep -iE 'kfd|amdgpu|hyd?cu'"
# Hygon's builds name what they were built with: 0.6.0+das.dtk2604.torch290
_BUILT_WITH = {"DTK": re.compile(r"dtk(\d{4})"), "torch": re.compile(r"torch(\d+)\d")}


def compile_check(facts: Facts, target: Target) -> Iterator[Finding]:
    if facts.wheel.version.endswith(".compilecheck"):
        problem = (
            f"vllm {facts.wheel.version} is only a compile check: it was built without "
            "ROCm, against a torch for CUDA."
        )
        remedy = install_wheel(facts, target)
        yield Finding("compile-check", Severity.FATAL, problem, *remedy)


def no_card(facts: Facts, target: Target) -> Iterator[Finding]:
    driver = facts.driver
    if driver.cards or _is_unreadable(driver):
        return
    if facts.host.in_container:
        options = "--device=/dev/kfd --device=/dev/dri --group-add video"
        if target.toolkit.is_dtk or "DTK" in (facts.host.hip_toolkit or ""):
            options += " --device=/dev/mkfd -v /opt/hyhal:/opt/hyhal:ro"
        remedy = (
            "Check that the host has /dev/kfd, then pass the cards in",
            f"docker run {options} ...",
        )
    else:
        remedy = "Load the card's driver. To see why it is not loaded", _KERNEL_LOG
    problem = (
        f"The {target.name} wheel is for {target.hardware}, but no such card is found: "
        f"{driver.error or 'the driver lists none'}."
    )
    yield Finding("no-card", Severity.FATAL, problem, *remedy)


def faulty_card(facts: Facts, target: Target) -> Iterator[Finding]:
    driver = facts.driver
    if _is_unreadable(driver) and not driver.denied:
        problem = f"The driver is loaded, but {driver.error} cannot be found."
        remedy = (
            "Pass /dev/dri into a container. Else see the kernel's log",
            _KERNEL_LOG,
        )
        yield Finding("faulty-card", Severity.WARNING, problem, *remedy)


def no_access(facts: Facts, target: Target) -> Iterator[Finding]:
    if path := facts.driver.denied:
        group = f'"$(stat -c %g {path})"'
        remedy = "Join its group, and log in again", f'sudo usermod -aG {group} "$USER"'
        if facts.host.in_container:
            remedy = (
                "Give the container its group",
                f"docker run --group-add {group} ...",
            )
        problem = f"This user may not read and write {path}, so HIP finds no card."
        yield Finding("no-access", Severity.FATAL, problem, *remedy)


def wrong_torch(facts: Facts, target: Target) -> Iterator[Finding]:
    torch = facts.torch
    release = tuple(map(int, re.findall(r"\d+", torch.version)[:2]))
    code = torch.architectures
    for_cuda = [f"{n} {v}" for n, v in torch.companions.items() if "+cu" in v]
    if not torch.hip:
        problem = f"torch {torch.version} is not built for ROCm or DTK."
    elif release < _OLDEST_TORCH:
        needed = ".".join(map(str, _OLDEST_TORCH))
        problem = f"torch is {torch.version}, but this wheel needs {needed} or newer."
    elif code and (missing := lacking(facts, target, code)):
        problem = lacks(f"The package torch {torch.version}", missing, code)
    elif for_cuda:
        problem = f"{for_cuda[0]} is built for CUDA, and does not import here."
    else:
        return
    yield Finding("wrong-torch", Severity.FATAL, problem, *install_torch(facts, target))


def wrong_triton(facts: Facts, target: Target) -> Iterator[Finding]:
    version = facts.torch.builds.get("triton")
    # A vendor's build has a local version. The index's compiles for AMD's chips too.
    if target.toolkit.is_dtk and version and "+" not in version:
        problem = (
            f"triton {version} seems to be the package index's, which cannot compile "
            f"for {target.name}."
        )
        yield Finding(
            "wrong-triton", Severity.WARNING, problem, *install_torch(facts, target)
        )


def no_xgrammar(facts: Facts, target: Target) -> Iterator[Finding]:
    if not facts.wheel.has_xgrammar:
        problem = (
            "xgrammar is missing. The wheel leaves it out where pip would bring "
            "another Triton along, over the vendor's."
        )
        names = f"$({shlex.quote(facts.host.python)} -m tools.hip.requirements)"
        command = f"{pip(facts, 'install', '--no-deps')} {names}"
        remedy = "In the checkout that built the wheel, install it alone", command
        yield Finding("no-xgrammar", Severity.FATAL, problem, *remedy)


def wrong_toolkit(facts: Facts, target: Target) -> Iterator[Finding]:
    toolkit, build = facts.host.hip_toolkit or "", facts.torch.builds.get("torch", "")
    needed = _built_with(build).get("DTK")
    if needed and toolkit and f"DTK{needed}" not in re.sub(r"[ .]", "", toolkit):
        problem = f"torch {build} is built for another toolkit than {toolkit}."
        script = f"/opt/dtk-{needed[:2]}.{needed[2:]}/env.sh"
        remedy = "Use the DTK that torch names", f"source {script}"
        yield Finding("wrong-toolkit", Severity.WARNING, problem, *remedy)


def stale_add_on(facts: Facts, target: Target) -> Iterator[Finding]:
    release = "".join(re.findall(r"\d+", facts.torch.version)[:2])
    ours = _built_with(facts.torch.builds.get("torch", "")) | {"torch": release}
    for name, version in facts.add_ons.items():
        theirs = _built_with(version).items()
        if other := [what for what, built in theirs if ours.get(what, built) != built]:
            problem = (
                f"{name} {version} is built for another {other[0]}. The engine ignores "
                "it, but whatever imports it first may crash."
            )
            remedy = (
                "The engine needs no add-on. Remove it",
                pip(facts, "uninstall", name),
            )
            if name == "flash_attn":
                remedy = (
                    "Keep it: Hygon's torch calls its library for attention. Install "
                    "Hygon's build for this torch over it. To compare the two",
                    pip(facts, "show", "torch", name),
                )
            yield Finding("stale-add-on", Severity.WARNING, problem, *remedy)


def _is_unreadable(driver: Driver) -> bool:
    """The device is there, so the cards may work although the rest is not found."""
    return driver.error not in (None, NO_DEVICE)


def _built_with(version: str) -> dict[str, str]:
    found = {what: pattern.search(version) for what, pattern in _BUILT_WITH.items()}
    return {what: match[1] for what, match in found.items() if match}
