"""`--output` and `--resume`: which models of a batch are done, and which are not."""

import argparse
import errno
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from vllm.version import __version__

from .results_file import Entry, Record, ResultsError, ResultsFile

_FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# A reason with one of these tells of the machine, and says nothing of the model.
_MACHINE_FAULTS = (
    *map(os.strerror, _FULL_DISK),
    "Free memory on device",
    "vLLM cannot run here.",
)


def add_batch_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output",
        type=Path,
        metavar="FILE",
        help="write each result to this file as it comes, as a line of JSON",
    )
    parser.add_argument(
        "--resume",
        action="store_true",
        help="keep the results in --output whose files and flags have not changed",
    )


class Batch:
    """Holds the results in memory alone."""

    def __init__(self, models: Sequence[str]) -> None:
        self._models = models
        self._entries: dict[str, Entry] = {}
        self.kept: list[Entry] = []
        self.pending = list(models)

    def add(self, entry: Entry) -> None:
        self._entries[entry["model"]] = entry

    def entries(self) -> list[Entry]:
        """In the order of the models, once all are done."""
        return [self._entries[model] for model in self._models]


class _SavedBatch(Batch):
    def __init__(
        self,
        models: Sequence[str],
        file: ResultsFile,
        flags: Sequence[str],
        settings: Mapping[str, object],
        timeout: float,
    ) -> None:
        from .fingerprint import Files, digest, engine_variables, grouped, source_of

        super().__init__(models)
        self._file = file
        files, groups = Files(ignored=file.path), grouped(flags)
        revision = {group[0]: group[-1] for group in groups}.get("--revision")
        engine = __version__, engine_variables(), groups, files.named_in(groups)
        shared = digest(engine, settings)
        # Taken before the work, so that files which change during it count as changed.
        self._inputs: dict[str, tuple[str, str, str]] = {}
        for model in models:
            source = source_of(model)
            usual = digest(shared, files.of_model(model, revision))
            timed_out = digest(usual, float(timeout))
            self._inputs[model] = source, usual, timed_out
            record = file.records.get(source)
            if record and record.fingerprint in (usual, timed_out):
                self._entries[model] = record.entry | {"model": model}
        self.kept = list(self._entries.values())
        self.pending = [model for model in models if model not in self._entries]

    def add(self, entry: Entry) -> None:
        from vllm.longtail.common.isolation import TIMED_OUT

        source, usual, timed_out = self._inputs[entry["model"]]
        fingerprint: str | None = timed_out if TIMED_OUT in entry["reason"] else usual
        if any(fault in entry["reason"] for fault in _MACHINE_FAULTS):
            fingerprint = None
        with _writing(self._file.path):
            self._file.append(Record(source, fingerprint, entry))
        super().add(entry)


@contextmanager
def open_batch(
    args: argparse.Namespace,
    command: str,
    models: Sequence[str],
    flags: Sequence[str],
    settings: Mapping[str, object],
) -> Iterator[Batch]:
    """A result depends on the engine's `flags` and on the command's own `settings`.

    Trouble with the file or the disk ends the command, with status 2.
    """
    try:
        if args.output is None:
            if args.resume:
                raise ResultsError("--resume needs the --output FILE of the first run.")
            yield Batch(models)
            return
        with _writing(args.output):
            file = ResultsFile(args.output, command, args.resume)
        with file:
            batch = _SavedBatch(models, file, flags, settings, args.timeout)
            if args.resume:
                counts = f"{len(batch.kept)} done, {len(batch.pending)} to do"
                print(f"Resuming {args.output}: {counts}", file=sys.stderr)
            yield batch
    except (ResultsError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in _FULL_DISK:
            raise
        print(f"vllm {command}: error: {error}", file=sys.stderr)
        sys.exit(2)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "Name another --output."
        if error.errno in _FULL_DISK:
            remedy = "Its results are intact. Make room, and go on with --resume."
        raise ResultsError(f"cannot write {path}: {error.strerror}. {remedy}") from None
