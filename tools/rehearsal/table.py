"""The model-by-feature table in docs/v100.md."""

import re
from collections.abc import Callable

from tools.base.checkout import Checkout
from tools.base.markdown import text_table
from tools.rehearsal.families import FAMILIES, Family
from tools.rehearsal.mocked_machine import Record
from tools.rehearsal.plan import Scenario, problems, scenarios

PAGE = Checkout().root / "docs" / "v100.md"

_TABLE = re.compile(r"(?<=<!-- rehearsal -->\n).*?(?=<!-- /rehearsal -->)", re.DOTALL)


def _row(
    family: Family, record_of: Callable[[Family, Scenario], Record]
) -> dict[str, str]:
    cells = {"Family": family.name}
    for scenario in scenarios(family):
        record = record_of(family, scenario)
        for dtype in record.names("dtype"):
            cells["Runs in"] = dtype
        for column, feature in scenario.features.items():
            failed = problems(record, scenario) or feature in record.result
            cells[column] = "**fails**" if failed else "✓"
    return cells


def page_with_table(record_of: Callable[[Family, Scenario], Record]) -> str:
    rows = [_row(family, record_of) for family in FAMILIES]
    widest = max(rows, key=len)
    columns = list(widest)
    cells = [[row.get(column, "n/a") for column in columns] for row in rows]
    table = text_table(columns, cells)
    page, count = _TABLE.subn(f"{table}\n", PAGE.read_text())
    if count != 1:
        raise ValueError(f"{PAGE} must hold <!-- rehearsal --> and its end mark once")
    return page
