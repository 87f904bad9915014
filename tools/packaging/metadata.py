"""A target's package metadata, derived from upstream's own."""

import tomllib
from collections.abc import Container
from dataclasses import dataclass
from email.parser import HeaderParser
from pathlib import Path

from packaging.requirements import Requirement

from tools.base.checkout import Checkout, Pin
from tools.base.hardware import table
from tools.packaging.libtorch import Torch
from tools.packaging.recipes import Recipe

# Ends the version of a wheel that must not be run. `vllm doctor` knows it too.
COMPILE_CHECK = "compilecheck"
# What vllm/longtail imports beyond upstream's requirements, on every target.
OUR_REQUIREMENTS = ("charset-normalizer>=3.4", "python-rapidjson>=1.20")
# They install CUDA 13 packages, or promise kernels that only upstream's binaries have.
_DROPPED_EXTRAS = frozenset({"b12x", "cvcuda", "deepstream", "flashinfer"})


@dataclass(frozen=True)
class Metadata:
    """The fields are named as setuptools' setup() names them."""

    version: str
    python_requires: str
    install_requires: list[str]
    extras_require: dict[str, list[str]]
    entry_points: dict[str, list[str]]


def version_of(pin: Pin, target: table.Target) -> str:
    return f"{pin.version}+longtail{pin.revision}.{target.name}"


def read_metadata(checkout: Checkout, recipe: Recipe, torch: Torch) -> Metadata:
    upstream, target = checkout.staged, recipe.target
    dropped = _DROPPED_EXTRAS if target.toolkit.is_compiled else ()
    project = tomllib.loads((upstream / "pyproject.toml").read_text())["project"]
    groups = {"console_scripts": project["scripts"], **project["entry-points"]}
    mark = f".{COMPILE_CHECK}" if torch.for_compile_check else ""
    return Metadata(
        version=version_of(checkout.pin, target) + mark,
        python_requires=project["requires-python"],
        install_requires=[
            *recipe.requirements(upstream, torch.version),
            *OUR_REQUIREMENTS,
        ],
        extras_require=_extras(upstream, dropped),
        entry_points={
            group: [f"{name} = {function}" for name, function in points.items()]
            for group, points in groups.items()
        },
    )


def _extras(upstream: Path, dropped: Container[str]) -> dict[str, list[str]]:
    fields = HeaderParser().parsestr((upstream / "PKG-INFO").read_text("utf-8"))
    declared = [Requirement(line) for line in fields.get_all("Requires-Dist", [])]
    return {
        extra: [
            str(requirement).partition(";")[0]
            for requirement in declared
            if requirement.marker
            and requirement.marker.evaluate({"extra": extra})
            and not requirement.marker.evaluate({"extra": ""})
        ]
        for extra in fields.get_all("Provides-Extra", [])
        if extra not in dropped
    }
