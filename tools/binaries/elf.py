"""What a shared library asks of the dynamic loader."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from auditwheel.elfutils import elf_find_versioned_symbols
from elftools.common.exceptions import ELFError
from elftools.elf.dynamic import DynamicSection
from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerSymSection
from elftools.elf.sections import SymbolTableSection

from tools.base.errors import BuildError


@dataclass(frozen=True)
class Linkage:
    needed: tuple[str, ...]  # such as "libc.so.6"
    search_paths: tuple[str, ...]  # RPATH and RUNPATH entries
    symbol_versions: frozenset[str]  # such as "GLIBC_2.34"
    unversioned_imports: frozenset[str]  # symbols taken from whoever defines them


def is_elf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def read_linkage(library: Path) -> Linkage:
    try:
        with library.open("rb") as file:
            return _linkage(ELFFile(file))
    except (ELFError, OSError) as error:
        raise BuildError(f"{library} is not a shared library: {error}") from error


def _linkage(elf: ELFFile) -> Linkage:
    tags = [
        tag
        for section in elf.iter_sections()
        if isinstance(section, DynamicSection)
        for tag in section.iter_tags()
    ]
    paths = (getattr(tag, kind, None) for tag in tags for kind in ("rpath", "runpath"))
    return Linkage(
        needed=tuple(tag.needed for tag in tags if hasattr(tag, "needed")),
        search_paths=tuple(
            folder for path in paths if path is not None for folder in path.split(":")
        ),
        symbol_versions=frozenset(name for _, name in elf_find_versioned_symbols(elf)),
        unversioned_imports=frozenset(_unversioned_imports(elf)),
    )


def _unversioned_imports(elf: ELFFile) -> Iterator[str]:
    symbols = elf.get_section_by_name(".dynsym")
    versions = elf.get_section_by_name(".gnu.version")
    if not isinstance(symbols, SymbolTableSection):
        return
    for index, symbol in enumerate(symbols.iter_symbols()):
        # pyelftools names the two indexes that mean "no version", and numbers the rest.
        versioned = isinstance(versions, GNUVerSymSection) and isinstance(
            versions.get_symbol(index)["ndx"], int
        )
        if symbol.name and symbol["st_shndx"] == "SHN_UNDEF" and not versioned:
            yield symbol.name
