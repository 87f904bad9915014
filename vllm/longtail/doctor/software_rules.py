"""Do torch, the other packages and the host suit the wheel?"""

import re
from collections.abc import Iterable, Iterator

from vllm.longtail.hardware.architectures import runs_on
from vllm.longtail.hardware.table import Target

from .facts import UNKNOWN_CHIP, Facts
from .findings import Finding, Severity, fatal
from .remedies import (
    apt_install,
    enlarge_shared_memory,
    install_compiler,
    install_torch,
    install_wheel,
    pip,
)

_MIB = 2**20
# Upstream's queues take 160 MiB and 240 MiB a worker as they fill; NCCL takes more.
_SHARED_MEMORY_MIB = 1024


def wrong_torch(facts: Facts, target: Target) -> Iterator[Finding]:
    torch, severity = facts.torch, Severity.FATAL
    needed = target.toolkit.cuda_major
    major = (torch.cuda or "").partition(".")[0]
    pins = facts.wheel.torch_requirements
    pin = next((pin for pin in pins if pin.startswith("torch==")), None)
    if missing := lacking(facts, target, torch.architectures):
        problem = lacks(
            f"The package torch {torch.version}", missing, torch.architectures
        )
    elif needed and major != str(needed):
        problem = (
            f"torch {torch.version} is built for CUDA {torch.cuda}, but the "
            f"{target.name} wheel needs the libraries of CUDA {needed}."
        )
    elif pin and _release(pin.removeprefix("torch==")) != _release(torch.version):
        severity = Severity.WARNING
        problem = f"torch is {torch.version}, but this wheel requires {pin}."
    else:
        return
    yield Finding("wrong-torch", severity, problem, *install_torch(facts, target))


def wrong_companion(facts: Facts, target: Target) -> Iterator[Finding]:
    torch = facts.torch
    if not target.toolkit.cuda_major or fatal(wrong_torch(facts, target)):
        return
    for name, version in torch.companions.items():
        build = re.search(r"\+cu(\d+)\d$", version)
        if build and int(build[1]) != target.toolkit.cuda_major:
            problem = (
                f"{name} {version} is built for CUDA {build[1]}, and does not import "
                f"beside torch {torch.version}."
            )
            remedy = install_torch(facts, target)
            yield Finding("wrong-torch", Severity.FATAL, problem, *remedy)


def wheel_lacks_code(facts: Facts, target: Target) -> Iterator[Finding]:
    for library, code in facts.wheel.libraries.items():
        # Upstream's other libraries are for its newest cards, and are optional.
        if not target.toolkit.is_compiled and "_stable_libtorch" not in library:
            continue
        if missing := lacking(facts, target, code):
            problem = lacks(f"The package vllm, in {library},", missing, code)
            remedy = install_wheel(facts, target)
            yield Finding("wheel-lacks-code", Severity.FATAL, problem, *remedy)
            return


def package_lacks_code(facts: Facts, target: Target) -> Iterator[Finding]:
    # The wrong torch brings its own set of these, and one fix replaces them all.
    if fatal([*wrong_torch(facts, target), *wrong_companion(facts, target)]):
        return
    for name, code in facts.packages.items():
        missing = lacking(facts, target, code)
        other_cuda = name.startswith("nvidia-") and not name.endswith(
            f"-cu{target.toolkit.cuda_major}"
        )
        # Those of another CUDA are left over from an earlier torch, and not loaded.
        if missing and not other_cuda:
            remedy = install_torch(facts, target)
            if not name.startswith(("nvidia-", "torch")):
                sentence = (
                    f"Compile it for {missing} or, if no model needs it, remove it"
                )
                remedy = sentence, pip(facts, "uninstall", name)
            problem = lacks(f"The package {name}", missing, code)
            yield Finding("package-lacks-code", Severity.WARNING, problem, *remedy)


def no_compiler(facts: Facts, target: Target) -> Iterator[Finding]:
    host = facts.host
    if not target.chips or host.c_compiler:
        return
    if host.compiler_variable is None:
        reason = f"neither gcc nor clang is on PATH or beside {host.python}"
        remedy = install_compiler(facts)
    else:
        reason = f"CC={host.compiler_variable!r} is not a program"
        remedy = "Let Triton look for gcc", "unset CC"
    problem = f"Triton compiles a C module when the engine starts, but {reason}."
    yield Finding("no-c-compiler", Severity.FATAL, problem, *remedy)


def no_python_headers(facts: Facts, target: Target) -> Iterator[Finding]:
    host = facts.host
    if target.chips and not host.python_headers:
        problem = (
            "Triton compiles a C module when the engine starts, but Python.h is "
            f"missing for {host.python}."
        )
        remedy = apt_install(facts, f"python{host.python_version}-dev")
        yield Finding("no-python-headers", Severity.FATAL, problem, *remedy)


def small_shared_memory(facts: Facts, target: Target) -> Iterator[Finding]:
    free = facts.host.free_shared_memory_bytes
    # An engine on one card has no worker process. The cpu engine always has.
    has_workers = not target.chips or len(facts.visible_cards) > 1
    if not has_workers or free is None or free >= _SHARED_MEMORY_MIB * _MIB:
        return
    problem = (
        f"/dev/shm has {free // _MIB} MiB free. The engine's worker processes talk "
        f"through it, and may fail with less than {_SHARED_MEMORY_MIB} MiB."
    )
    remedy = enlarge_shared_memory(facts)
    yield Finding("small-shared-memory", Severity.WARNING, problem, *remedy)


def lacking(facts: Facts, target: Target, code: Iterable[str]) -> str | None:
    """An architecture on which `code` should run here, and does not."""
    present = [card.architecture for card in facts.served_cards]
    known = [a for a in present if a != UNKNOWN_CHIP] or target.architectures[:1]
    return next((a for a in known if not runs_on(code, a)), None)


def lacks(subject: str, architecture: str, code: Iterable[str]) -> str:
    return (
        f"{subject} has no {architecture} code (it has {', '.join(code) or 'none'}), "
        'so its kernels would fail with "no kernel image is available".'
    )


def _release(version: str) -> str:
    return version.partition("+")[0]
