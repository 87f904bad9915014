"""The file of `--output`: a line of JSON for each result, written as it comes."""

import errno
import fcntl
import io
import json
import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

FORMAT_VERSION = 1

# One model's part of a `--json` report.
Entry = dict[str, Any]

_OPENING = '{"version": '
_TEXT_FIELDS = ("command", "source", "model", "status", "reason")


class ResultsError(Exception):
    """Names the file, the cause and the remedy."""


@dataclass(frozen=True)
class Record:
    # The model's real path, or its name on the hub.
    source: str
    # Of all that the result depends on. None if it must never be reused.
    fingerprint: str | None
    entry: Entry


class ResultsFile:
    """Locked while it is open. Of two lines for one source, the later one counts."""

    def __init__(self, path: Path, command: str, resume: bool) -> None:
        self.path, self._command = path, command
        self.records: dict[str, Record] = {}
        self._lines = 0
        if path.exists() and not path.is_file():
            raise ResultsError(f"--output {path} is not a regular file.")
        self._file = path.open("a+b", buffering=0)
        try:
            self._lock(self._file)
            # The run before may have replaced the file between those two steps.
            if not os.path.samestat(os.fstat(self._file.fileno()), path.stat()):
                raise self._in_use()
            self._load(resume)
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        # Outdated lines do no harm, so they may stay if there is no room for a copy.
        with self._file, suppress(OSError):
            if self._lines > len(self.records):
                self._rewrite().close()

    def append(self, record: Record) -> None:
        """It is on the disk when this returns. If this fails, the file is as it was."""
        size = self._file.seek(0, os.SEEK_END)
        try:
            _write(self._file, self._line(record))
        except OSError:
            with suppress(OSError):
                self._file.truncate(size)
            raise
        self.records[record.source] = record
        self._lines += 1

    def _lock(self, file: io.FileIO) -> None:
        # Unlike flock's, this lock does not pass to children, which may outlive a kill.
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Any other error is from a file system that has no locks.
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise self._in_use() from None

    def _in_use(self) -> ResultsError:
        return ResultsError(
            f"another run is writing to {self.path}. Wait for it, or name another "
            "--output."
        )

    def _load(self, resume: bool) -> None:
        if self._file.seek(0, os.SEEK_END) and not resume:
            raise ResultsError(
                f"{self.path} exists. Pass --resume to go on with it, or name another "
                "--output."
            )
        self._file.seek(0)
        data = self._file.readall()
        # An editor may have saved it, since deleting a line is how to redo a model.
        try:
            text = data.decode(json.detect_encoding(data.rstrip(b"\0")))
        except UnicodeDecodeError:
            raise ResultsError(
                f"{self.path} is not UTF-8 text. Name another --output."
            ) from None
        lines = io.StringIO(text, newline=None).read().split("\n")
        if _is_cut_short(lines[-1]):
            lines.pop()
        records = [
            self._parse(line, number)
            for number, line in enumerate(lines, 1)
            if line.strip()
        ]
        self.records = {record.source: record for record in records}
        self._lines = len(records)
        as_we_write = b"".join(map(self._line, records))
        if data.startswith(as_we_write):
            self._file.truncate(len(as_we_write))
        else:
            replacement = self._rewrite()
            self._file.close()
            self._file = replacement

    def _parse(self, line: str, number: int) -> Record:
        where = f"line {number} of {self.path}"
        fields = _object(line) or {}
        version = fields.pop("version", None)
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise ResultsError(
                f"{where} has format version {version}, from a newer release. Use that "
                "release, or name another --output."
            )
        has_texts = all(isinstance(fields.get(name), str) for name in _TEXT_FIELDS)
        if version != FORMAT_VERSION or not has_texts or "fingerprint" not in fields:
            raise ResultsError(
                f"{where} is not a result of `vllm {self._command} --output`. If it is "
                "a damaged one, delete that line. Otherwise name another --output."
            )
        if (command := fields.pop("command")) != self._command:
            raise ResultsError(
                f"{where} is from `vllm {command}`. Give each command its own --output."
            )
        return Record(fields.pop("source"), fields.pop("fingerprint"), fields)

    def _line(self, record: Record) -> bytes:
        fields = {"version": FORMAT_VERSION, "command": self._command, **record.entry}
        fields |= {"source": record.source, "fingerprint": record.fingerprint}
        return f"{json.dumps(fields)}\n".encode()

    def _rewrite(self) -> io.FileIO:
        """Replace the file in one step, with a line for each source. Gives it open."""
        path = self.path.resolve()
        descriptor, name = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
        file = io.FileIO(descriptor, "r+")
        try:
            self._lock(file)
            shutil.copymode(path, name)
            _write(file, b"".join(map(self._line, self.records.values())))
            Path(name).replace(path)
        except BaseException:
            file.close()
            Path(name).unlink(missing_ok=True)
            raise
        self._lines = len(self.records)
        return file


def _write(file: io.FileIO, data: bytes) -> None:
    while data:
        data = data[file.write(data) :]
    os.fsync(file.fileno())


def _object(line: str) -> Entry | None:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _is_cut_short(last_line: str) -> bool:
    """By a kill or a full disk. A power cut may leave zeros in place of its end."""
    start = last_line.rstrip("\0")
    return _OPENING.startswith(start[: len(_OPENING)]) and _object(last_line) is None
