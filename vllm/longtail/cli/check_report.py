"""The report of `vllm check`: as text, as JSON and as CSV."""

import csv
import io
import json
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, TextIO

from vllm.longtail.check.machine import Machine
from vllm.longtail.check.verdict import Estimate, Status
from vllm.longtail.common.printable import printable

FORMAT_VERSION = 1

Entry = dict[str, Any]

_WIDTH = max(map(len, Status)) + 1
_TEXT_COLUMNS = (
    *("model", "status", "cause", "reason"),
    *("architecture", "dtype", "quantization"),
)
# A spreadsheet runs the first kind, and takes the second for a number or a date.
_NOT_TAKEN_AS_TEXT = re.compile(r"\s*[=+\-@].*|[\d\s.,:/%eE+-]+|(?i:true|false)")


def describe(entry: Entry) -> str:
    details = [f"note: {note}" for note in entry["notes"]]
    details += [f"not checked: {part}" for part in entry["unchecked"]]
    if entry["estimate"] and entry["status"] != Status.TOO_LARGE:
        details.append(f"estimate: {Estimate(**entry['estimate'])}")
    details += [f"would fit with: {shlex.join(flags)}" for flags in entry["would_fit"]]
    lines = [f"{entry['status']:{_WIDTH}} {entry['model']}: {entry['reason']}"]
    lines += [f"{'':{_WIDTH}} {detail}" for detail in details]
    return "\n".join(map(printable, lines))


def summary(entries: Sequence[Entry]) -> str:
    lines = [", ".join(f"{n} {status}" for status, n in _counts(entries).items())]
    lines += [
        f"{each['count']:6}  {each['status']}: {each['cause']}"
        for each in _causes(entries)
    ]
    if partly := sum(bool(entry["unchecked"]) for entry in entries):
        lines.append(f"{partly:6}  checked only in part")
    return "\n".join(lines)


def _counts(entries: Sequence[Entry]) -> dict[str, int]:
    return {name: sum(e["status"] == name for e in entries) for name in Status}


def _causes(entries: Sequence[Entry]) -> list[Entry]:
    counts = Counter((e["status"], e["cause"]) for e in entries if e["cause"])
    return [
        {"status": status, "cause": cause, "count": count}
        for wanted in Status
        for (status, cause), count in counts.most_common()
        if status == wanted
    ]


def card_as_json(machine: Machine) -> Entry | None:
    if (card := machine.card) is None:
        return None
    return {
        "name": card.title,
        "chip": card.chip.name,
        "memory_bytes": card.memory_bytes,
    }


def print_json(
    entries: Sequence[Entry], machine: Machine, caveats: list[str], results: TextIO
) -> None:
    report = {
        "version": FORMAT_VERSION,
        "card": card_as_json(machine),
        "caveats": caveats,
        "models": entries,
        "summary": _counts(entries),
        "causes": _causes(entries),
    }
    print(json.dumps(report, indent=2), file=results)


def print_csv(entries: Sequence[Entry], results: TextIO) -> None:
    sizes = [each.name for each in fields(Estimate)]
    table = io.StringIO()
    writer = csv.writer(table, quoting=csv.QUOTE_NONNUMERIC)
    estimated = (f"estimated_{name}" for name in sizes)
    writer.writerow([*_TEXT_COLUMNS, *estimated, "would_fit", "notes", "unchecked"])
    for entry in entries:
        ways = [f"with {shlex.join(flags)}" for flags in entry["would_fit"]]
        lists = ways, entry["notes"], entry["unchecked"]
        writer.writerow(
            [
                *(_as_text(entry[name] or "") for name in _TEXT_COLUMNS),
                *((entry["estimate"] or {}).get(name) for name in sizes),
                *(_as_text("; ".join(each)) for each in lists),
            ]
        )
    text = table.getvalue()
    # Without the mark, Excel reads UTF-8 in the machine's code page.
    results.flush()
    results.buffer.write(text.encode("ascii" if text.isascii() else "utf-8-sig"))


def _as_text(cell: str) -> str:
    cell = printable(cell)
    return f"'{cell}" if _NOT_TAKEN_AS_TEXT.fullmatch(cell) else cell
