"""The tables of docs/models.md, which are also where the sweep keeps its outcomes."""

import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping

from tools.base.checkout import Checkout
from tools.base.markdown import text_table
from tools.rehearsal.sweep.outcomes import Outcome, Status

PATH = Checkout().root / "docs" / "models.md"

_HEADING = ("Architecture", "Outcome", "What was checked, or why not")
_UNKNOWN_TO_TRANSFORMERS = "others"


def _part(page: str, name: str) -> re.Match[str]:
    found = re.search(rf"(?<=<!-- {name} -->\n).*?(?=<!-- /{name} -->)", page, re.S)
    if not found:
        raise ValueError(f"{PATH} must hold <!-- {name} --> and its end mark")
    return found


def _with_part(page: str, name: str, text: str) -> str:
    part = _part(page, name)
    return f"{page[: part.start()]}{text}\n{page[part.end() :]}"


def outcomes(page: str, card: str) -> dict[str, Outcome]:
    lines = [line for line in _part(page, card)[0].splitlines() if line.startswith("|")]
    rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:])
    return {name: Outcome(Status(status), detail) for name, status, detail in rows}


def with_outcomes(page: str, card: str, found: Mapping[str, Outcome]) -> str:
    counts = Counter(outcome.status for outcome in found.values())
    tally = ", ".join(f"{counts[each]} {each}" for each in Status if counts[each])
    names = sorted(found, key=str.lower)
    rows = [(name, found[name].status.value, found[name].detail) for name in names]
    table = text_table(_HEADING, rows)
    return _with_part(page, card, f"Of {len(found)}: {tally}.\n\n{table}")


def others(page: str) -> list[str]:
    return re.findall(r"\w+", _part(page, _UNKNOWN_TO_TRANSFORMERS)[0])


def with_others(page: str, architectures: Iterable[str]) -> str:
    text = textwrap.fill(", ".join(architectures), width=100)
    return _with_part(page, _UNKNOWN_TO_TRANSFORMERS, text)
