"""Convert upstream's CUDA sources to HIP, with its own script and torch's tables."""

import argparse
import contextlib
import importlib
import io
import os
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from tools.extensions.generate import write_if_changed

# What sources on the stable ABI can include.
_STABLE_HEADERS = (
    "torch/headeronly/**/*.h",
    "torch/csrc/stable/**/*.h",
    "torch/csrc/inductor/aoti_torch/c/*.h",
    "torch/csrc/inductor/aoti_torch/generated/c_shim_aten.h",
)
# What AMD's torch makes of these macros. Hygon's renames them to those of a header that
# the stable ABI forbids. Its arch, 520, would also make the bf16 helpers trap.
_MACROS = {
    "CUDA_VERSION": "TORCH_HIP_VERSION",
    "CUDART_VERSION": "CUDART_VERSION",
    "__CUDA_ARCH__": "__CUDA_ARCH__",
}
_HYGONS_TABLES = ("CUDAMACROS_MAP", "CUDATODTK_DICT")


def import_hipify(torch_dir: Path) -> ModuleType:
    """Import torch's converter alone.

    A vendor's torch need not import during a build: pip hides it, and an image being
    built has no driver.
    """
    for name, folder in (("torch", torch_dir), ("torch.utils", torch_dir / "utils")):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(folder)]
    return importlib.import_module("torch.utils.hipify.hipify_python")


def undo_hygons_macros(hipify: ModuleType) -> None:
    """Its other changes stay, since they name DTK's own types and functions."""
    vars(hipify)["HIPIFY_HEADER_FILE"] = ""
    for name in _HYGONS_TABLES:
        table = getattr(hipify, name, {})
        table.update({macro: new for macro, new in _MACROS.items() if macro in table})
    # Hygon's images may set this, which hands the work to another converter.
    os.environ.pop("USE_FASTPT", None)


def convert_sources(upstream: Path, output: Path, sources: Sequence[str]) -> list[str]:
    """Write a converted csrc/ under `output`, and return each source's new path."""
    script = str(upstream / "cmake" / "hipify.py")
    folders = ["-p", str(upstream / "csrc"), "-o", str(output / "csrc")]
    sys.argv = [script, *folders, *(str(upstream / source) for source in sources)]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(script, run_name="__main__")
    return printed.getvalue().splitlines()[-len(sources) :]


def convert_torch_headers(hipify: ModuleType, torch_dir: Path, output: Path) -> None:
    """Do to a CUDA torch's headers what a build of torch for ROCm does to its own."""
    include = torch_dir / "include"
    for pattern in _STABLE_HEADERS:
        for header in include.glob(pattern):
            text = hipify.RE_PYTORCH_PREPROCESSOR.sub(
                lambda found: hipify.PYTORCH_MAP[found[0]], header.read_text()
            )
            write_if_changed(output / header.relative_to(include), text)


def mend_string_leak(torch_dir: Path, output: Path) -> None:
    """Before torch 2.14, this header leaks every string that is passed to an op."""
    name = "torch/csrc/stable/stableivalue_conversions.h"
    text = (torch_dir / "include" / name).read_text()
    mended = text.replace(
        "strptr = new std::string(", "strptr = std::make_unique<std::string>("
    )
    if mended != text:
        write_if_changed(output / name, f"#include <memory>\n{mended}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("upstream_dir", type=Path)
    parser.add_argument("torch_dir", type=Path)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("sources", nargs="+", help="relative to upstream_dir")
    args = parser.parse_args()

    hipify = import_hipify(args.torch_dir)
    undo_hygons_macros(hipify)
    headers = args.output_dir / "torch_headers"
    if (args.torch_dir / "lib" / "libtorch_hip.so").exists():
        mend_string_leak(args.torch_dir, headers)
    else:
        convert_torch_headers(hipify, args.torch_dir, headers)
    converted = convert_sources(args.upstream_dir, args.output_dir, args.sources)
    write_if_changed(
        args.output_dir / "hipified.cmake",
        "".join(
            f'set(hipified_{source} "{path}")\n'
            for source, path in zip(args.sources, converted, strict=True)
        ),
    )


if __name__ == "__main__":
    main()
