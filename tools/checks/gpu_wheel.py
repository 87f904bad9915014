"""What the checks of the sm70 wheel and of the HIP wheels share."""

import re
import zipfile
from collections.abc import Collection, Iterator
from email.message import Message
from email.parser import BytesHeaderParser
from pathlib import Path

from tools.base.commands import announce
from tools.base.errors import BuildError
from tools.binaries.elf import Linkage
from tools.extensions.check_kernels import DeviceCode

OUR_KERNELS = "vllm/longtail/_C.so"
C_RUNTIMES = r"(ld-linux-x86-64|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+))\.so\.\d+"
_WITH_KERNELS = (
    OUR_KERNELS,
    "vllm/_C_stable_libtorch.abi3.so",
    "vllm/_moe_C_stable_libtorch.abi3.so",
)
_EXPECTED = (
    *_WITH_KERNELS,
    "vllm/cumem_allocator.abi3.so",
    "vllm/fs_io_C.abi3.so",
    "vllm/spinloop.abi3.so",
)


def unpack(wheel: Path, root: Path, remedy: str) -> tuple[Message, list[Path]]:
    """Return the wheel's metadata and its libraries, extracted under `root`."""
    try:
        with zipfile.ZipFile(wheel) as archive:
            names = archive.namelist()
            metadata = [name for name in names if name.endswith(".dist-info/METADATA")]
            if not metadata:
                raise BuildError(f"{wheel} has no METADATA, so is no wheel. {remedy}")
            return BytesHeaderParser().parsebytes(archive.read(metadata[0])), [
                Path(archive.extract(name, root))
                for name in names
                if re.search(r"\.so(\.\d+)*$", name)
            ]
    except (OSError, zipfile.BadZipFile) as error:
        raise BuildError(f"cannot read the wheel {wheel}: {error}. {remedy}") from error


def check_contents(root: Path, libraries: Collection[Path]) -> Iterator[str]:
    return (f"{name} is missing" for name in _EXPECTED if root / name not in libraries)


def check_stable_abi(library: Path, linkage: Linkage) -> Iterator[str]:
    # libstdc++ versions its symbols, so any other C++ symbol comes from torch, and
    # another build of torch need not have it.
    if unstable := [s for s in linkage.unversioned_imports if s.startswith("_Z")]:
        yield f"{library.name} uses {min(unstable)}, which is not in torch's stable ABI"


def needs_kernels(library: Path) -> bool:
    return library.as_posix().endswith(_WITH_KERNELS)


def check_architectures(library: Path, code: DeviceCode, wanted: str) -> Iterator[str]:
    if others := sorted(code.architectures - {wanted}):
        yield f"{library.name} holds code for {', '.join(others)}, not {wanted} alone"
    if code.kernel_count:
        announce(f"Disassembled {code.kernel_count} kernels in {library.name}")
    elif needs_kernels(library):
        yield f"{library.name} holds no kernel"
