"""The two ways in which upstream's GPU sources are compiled here."""

from dataclasses import dataclass
from pathlib import Path

_TOOLS = Path(__file__).parents[1]


@dataclass(frozen=True)
class Language:
    name: str
    table: Path  # what is left out or refused
    hardware: str  # as a refusal names it
    # Those that decide what is registered, as cmake/<name>.cmake defines them.
    macros: tuple[str, ...]


SM70 = Language(
    "sm70",
    _TOOLS / "sm70" / "exclusions.toml",
    "sm70",
    ("-DUSE_CUDA", "-DENABLE_FP8", "-DCUDA_VERSION=12060"),
)
HIP = Language(
    "hip",
    _TOOLS / "hip" / "exclusions.toml",
    "this chip",
    ("-DUSE_ROCM", "-DENABLE_FP8"),
)
LANGUAGES = {language.name: language for language in (SM70, HIP)}
