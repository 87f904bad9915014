"""Where things are in a checkout, and what its upstream.toml pins."""

import tomllib
from dataclasses import dataclass
from pathlib import Path

from tools.base.errors import BuildError


@dataclass(frozen=True)
class Archive:
    filename: str
    sha256: str


@dataclass(frozen=True)
class Pin:
    version: str
    revision: int
    sdist: Archive
    wheel: Archive | None = None  # only the cuda target needs it


@dataclass(frozen=True)
class Checkout:
    root: Path = Path(__file__).resolve().parents[2]

    @property
    def patches(self) -> Path:
        return self.root / "patches"

    @property
    def overlay(self) -> Path:
        """Our package, which is laid over upstream's."""
        return self.root / "vllm" / "longtail"

    @property
    def build(self) -> Path:
        return self.root / "build"

    @property
    def staged(self) -> Path:
        """Upstream with the patches applied."""
        return self.build / "upstream"

    @property
    def editable(self) -> Path:
        """The folder that an editable install puts on sys.path."""
        return self.build / "editable"

    @property
    def pin(self) -> Pin:
        path = self.root / "upstream.toml"
        try:
            fields = tomllib.loads(path.read_text())
            sdist = Archive(**fields["sdist"])
            wheel = Archive(**fields["wheel"]) if "wheel" in fields else None
            return Pin(fields["version"], fields["revision"], sdist, wheel)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise BuildError(
                f"cannot read {path}: {error}. It needs version, revision, and an "
                "[sdist] table with filename and sha256."
            ) from error
