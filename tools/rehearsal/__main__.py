"""Rehearse every family on a mocked V100, and rewrite the table in docs/v100.md."""

import argparse
import sys

from tools.rehearsal import plan, table
from tools.rehearsal.families import Family
from tools.rehearsal.mocked_machine import MockedMachine, Record
from tools.rehearsal.v100 import v100


def main() -> int:
    argparse.ArgumentParser(
        "python -m tools.rehearsal", description=__doc__
    ).parse_args()
    all_failures: list[str] = []

    def record_of(family: Family, scenario: plan.Scenario) -> Record:
        record = plan.rehearse(machine, family, scenario)
        failures = plan.failures(record, scenario)
        all_failures.extend(failures)
        verdict = "fails" if failures else "passes"
        print(
            f"{family.name}, {scenario.name}: {verdict}",
            *failures,
            sep="\n",
            flush=True,
        )
        return record

    with MockedMachine(v100()) as machine:
        table.PAGE.write_text(table.page_with_table(record_of))
    return 1 if all_failures else 0


if __name__ == "__main__":
    sys.exit(main())
