"""Read the torch ops that upstream declares and implements, without compiling."""

import re
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tools.base.errors import BuildError
from tools.base.toolchain import system_cxx_compiler
from tools.extensions.language import Language

_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_REGISTRATION = re.compile(
    r"STABLE_TORCH_LIBRARY\w*\(\s*(?P<namespace>\w+)"
    r'|\.def\(\s*"(?P<declared>[\w.]+)(?P<signature>(?:\\.|[^"\\])*)'
    r'|\.impl\(\s*"(?P<implemented>[\w.]+)"\s*,\s*(?:TORCH_BOX\(\s*&(?P<function>[\w:]+))?'
)


@dataclass(frozen=True)
class Implementation:
    source: str
    # The C++ function given to TORCH_BOX, or None where it is boxed some other way.
    function: str | None


@dataclass(frozen=True)
class Ops:
    """Names are qualified, such as `_C::rms_norm` and `_C::scaled_fp4_quant.out`."""

    declared: frozenset[str]  # on any platform, whatever the preprocessor leaves out
    signatures: dict[str, str]  # of those that the build declares
    implemented: dict[str, Implementation]  # in the build


def read_ops(upstream_dir: Path, sources: Iterable[str], language: Language) -> Ops:
    declared: set[str] = set()
    signatures = {}
    implemented = {}
    for source in sources:
        text = (upstream_dir / source).read_text()
        if "STABLE_TORCH_LIBRARY" not in text:
            continue
        # Comments go, and a string literal that was wrapped becomes one again.
        text = re.sub(r'"\s+"', "", _COMMENT.sub(lambda found: found[1] or "", text))
        declared.update(op for op, _ in _registrations(text, "declared"))
        active = _active(text, source, language)
        for op, found in _registrations(active, "declared"):
            signatures[op] = found["signature"].replace('\\"', '"')
        for op, found in _registrations(active, "implemented"):
            implemented[op] = Implementation(source, found["function"])
    return Ops(frozenset(declared), signatures, implemented)


def _registrations(text: str, kind: str) -> Iterable[tuple[str, re.Match[str]]]:
    namespace = ""
    for found in _REGISTRATION.finditer(text):
        namespace = found["namespace"] or namespace
        if found[kind]:
            yield f"{namespace}::{found[kind]}", found


def _active(text: str, source: str, language: Language) -> str:
    """Drop the `#if` branches that the build does not take."""
    without_includes = re.sub(r"^\s*#\s*include.*$", "", text, flags=re.MULTILINE)
    result = subprocess.run(
        [system_cxx_compiler(), "-E", "-P", "-xc++", *language.macros, "-"],
        input=without_includes,
        capture_output=True,
        text=True,
    )
    if result.returncode:
        raise BuildError(f"cannot preprocess upstream's {source}:\n{result.stderr}")
    return result.stdout
