"""What the mocked card was asked to do, gathered from every process of an engine."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

Event = dict[str, Any]

_lines: set[str] = set()
_path: Path | None = None


def start(path: Path) -> None:
    """Write to `path` from now on, beginning with what was noted so far."""
    global _path
    _path = path
    path.write_text("".join(_lines))


def note(kind: str, name: str, **facts: object) -> None:
    """Record an event, unless this process has recorded the same one."""
    line = json.dumps({"kind": kind, "name": name, **facts}, default=str) + "\n"
    if line not in _lines:
        _lines.add(line)
        if _path:
            with _path.open("a") as file:
                file.write(line)


def read(path: Path) -> dict[str, list[Event]]:
    events = defaultdict(list)
    for line in sorted(set(path.read_text().splitlines())):
        event = json.loads(line)
        events[event.pop("kind")].append(event)
    return events
