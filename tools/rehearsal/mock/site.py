"""The installed packages, as the mocked machine has them."""

import sys
from importlib.metadata import version
from pathlib import Path

from tools.rehearsal import events
from tools.rehearsal.machine import Machine

_STUB = """\
from tools.rehearsal import events

events.note("fault", f"{__name__} was imported")
"""
_COMPILERS = ("nvcc", "hipcc")


def _add_distribution(folder: Path, name: str, version: str) -> None:
    info = folder / f"{name}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


def _add_plugins(folder: Path, package: str) -> None:
    (info,) = folder.glob(f"{package}-*.dist-info")
    groups = ("vllm.platform_plugins", "vllm.general_plugins")
    entries = (f"[{group}]\n{package} = {package}:register\n" for group in groups)
    (info / "entry_points.txt").write_text("".join(entries))


def _watch_for_compilers(event: str, arguments: tuple[object, ...]) -> None:
    if event == "subprocess.Popen" and Path(str(arguments[0])).name in _COMPILERS:
        events.note("fault", f"{Path(str(arguments[0])).name} was run")


def install(machine: Machine, folder: Path) -> None:
    folder.mkdir()
    _add_distribution(folder, "vllm", machine.wheel.version)
    for package in ("torchaudio", "torchvision"):
        # Hides which CUDA the development builds are for.
        _add_distribution(folder, package, version(package).partition("+")[0])
    foreign = machine.wheel.foreign_packages
    for package in {*foreign, *machine.wheel.dropped_packages}:
        if package in foreign and machine.foreign_packages_installed:
            _add_distribution(folder, package, "2.8.0")
            (folder / f"{package}.py").write_text(_STUB)
            if package.startswith("vllm_"):
                _add_plugins(folder, package)
        else:
            sys.modules[package] = None  # type: ignore[assignment]
    sys.path.insert(0, str(folder))
    sys.addaudithook(_watch_for_compilers)
