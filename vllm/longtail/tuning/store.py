"""The cache of checks and timings: versioned JSON, locked and replaced whole."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Literal, TypeVar

from filelock import FileLock
from pydantic import TypeAdapter, ValidationError

from vllm.logger import init_logger
from vllm.longtail.tuning.card import Card
from vllm.longtail.tuning.check.case import Result
from vllm.longtail.tuning.timing.search import Timing

logger = init_logger(__name__)

Entry = TypeVar("Entry")

# Another engine holds a lock for as long as it checks or times.
_LOCK_SECONDS = 600


@dataclass(frozen=True)
class _File(Generic[Entry]):
    version: Literal[1]
    card: Card
    entries: list[Entry]


@dataclass(frozen=True)
class Store(Generic[Entry]):
    """A cache that cannot be used gives a warning, and never an error."""

    path: Path
    card: Card
    kind: type[Entry]

    @property
    def _format(self) -> TypeAdapter[_File[Entry]]:
        return TypeAdapter(_File[self.kind])  # type: ignore[name-defined]

    def read(self) -> list[Entry]:
        try:
            return self._format.validate_json(self.path.read_bytes()).entries
        except (FileNotFoundError, NotADirectoryError):
            pass
        except ValidationError:
            logger.warning_once("%s is damaged, and is made again.", str(self.path))
        except OSError as error:
            self._warn(error)
        return []

    def write(self, entries: list[Entry]) -> bool:
        """Call it with the lock held. Returns whether the entries were kept."""
        draft = self.path.with_suffix(".draft")
        try:
            contents = _File(1, self.card, entries)
            draft.write_bytes(self._format.dump_json(contents, indent=1))
            draft.replace(self.path)
        except OSError as error:
            self._warn(error)
            return False
        return True

    @contextmanager
    def locked(self) -> Iterator[bool]:
        """Yields whether the lock is held, and so whether the file may be written."""
        with ExitStack() as stack:
            is_held = False
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                lock = FileLock(self.path.with_suffix(".lock"), timeout=_LOCK_SECONDS)
                is_held = bool(stack.enter_context(lock))
            except (OSError, NotImplementedError) as error:
                self._warn(error)
            yield is_held

    def _warn(self, error: Exception) -> None:
        logger.warning_once(
            "The cache of kernels in %s cannot be used (%s). So each start checks the "
            "kernels again, and times none. Set VLLM_CACHE_ROOT to a writable folder.",
            str(self.path.parent),
            getattr(error, "strerror", None) or str(error),
        )


def checks(card: Card, serial: str) -> Store[Result]:
    """A fault may be one card's own."""
    return Store(card.folder / f"check-{serial}.json", card, Result)


def timings(card: Card) -> Store[Timing]:
    return Store(card.folder / "timings.json", card, Timing)
