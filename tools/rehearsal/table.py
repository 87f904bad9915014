"""The model-by-feature table in docs/v100.md."""

import re
from collections.abc import Callable

from tools.base.checkout import Checkout
from tools.rehearsal.families import FAMILIES, Family
from tools.rehearsal.mocked_machine import Record
from tools.rehearsal.plan import Scene, problems, scenes

PAGE = Checkout().root / "docs" / "v100.md"

_TABLE = re.compile(r"(?<=<!-- rehearsal -->\n).*?(?=<!-- /rehearsal -->)", re.DOTALL)


def _row(
    family: Family, record_of: Callable[[Family, Scene], Record]
) -> dict[str, str]:
    cells = {"Family": family.name}
    for scene in scenes(family):
        record = record_of(family, scene)
        for dtype in record.names("dtype"):
            cells["Runs in"] = dtype
        for column, feature in scene.features.items():
            failed = problems(record, scene) or feature in record.result
            cells[column] = "**fails**" if failed else "✓"
    return cells


def page_with_table(record_of: Callable[[Family, Scene], Record]) -> str:
    rows = [_row(family, record_of) for family in FAMILIES]
    widest = max(rows, key=len)
    columns = list(widest)
    lines = [
        columns,
        ["---"] * len(columns),
        *([row.get(column, "n/a") for column in columns] for row in rows),
    ]
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    page, count = _TABLE.subn(table, PAGE.read_text())
    if count != 1:
        raise ValueError(f"{PAGE} must hold <!-- rehearsal --> and its end mark once")
    return page
