"""Write the table of chips into docs/hardware.md, from the table of hardware."""

import argparse
import re

from tools.base.checkout import Checkout
from tools.base.errors import BuildError
from tools.base.hardware import table
from tools.base.markdown import text_table

PAGE = Checkout().root / "docs" / "hardware.md"
_START = "<!-- `python -m tools.chip_table` writes this table. -->"
_END = "<!-- end of the table -->"
_HEADING = ("cards", "chip", "target", "bf16", "matrix cores", "our kernels", "checks")


def with_current_table(page: str) -> str:
    chips = text_table(_HEADING, map(_row, table.CHIPS.values()))
    between = re.compile(f"{re.escape(_START)}.*{re.escape(_END)}", re.DOTALL)
    text, count = between.subn(lambda _: f"{_START}\n\n{chips}\n\n{_END}", page)
    if not count:
        raise BuildError(f"{PAGE} needs the lines {_START} and {_END}. Put them back.")
    return text


def _row(chip: table.Chip) -> tuple[str, ...]:
    return (
        chip.cards,
        f"`{chip.name}`",
        f"`{chip.target}`",
        "yes" if chip.has_bfloat16 else "no",
        "yes" if chip.has_matrix_cores else "no",
        f"`{chip.kernel_family}`" if chip.kernel_family else "none",
        ", ".join(chip.checks) or "none",
    )


def main() -> None:
    argparse.ArgumentParser(
        prog="python -m tools.chip_table", description=__doc__
    ).parse_args()
    PAGE.write_text(with_current_table(PAGE.read_text("utf-8")), "utf-8")
    print(f"{PAGE} is current.")


if __name__ == "__main__":
    main()
