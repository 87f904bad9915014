"""Run architectures on a mocked card."""

import argparse
import json
import sys

from tools.base.checkout import Checkout
from tools.rehearsal import gcn
from tools.rehearsal.mocked_machine import MockedMachine
from tools.rehearsal.sweep import outcomes
from tools.rehearsal.v100 import v100

_MACHINES = {"v100": v100, "mi50": gcn.mi50, "k100_ai": gcn.k100_ai}


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m tools.rehearsal.sweep", description=__doc__
    )
    parser.add_argument("architectures", nargs="+")
    parser.add_argument("--card", choices=_MACHINES, default="v100")
    parser.add_argument("--engine", type=json.loads, help="arguments of LLM, as JSON")
    parser.add_argument("--config", type=json.loads, help="fields to change, as JSON")
    options = parser.parse_args()
    logs = Checkout().root / "build" / "sweep" / options.card
    logs.mkdir(parents=True, exist_ok=True)
    failed = False
    with MockedMachine(_MACHINES[options.card]()) as machine:
        for name in options.architectures:
            record = outcomes.rehearse(machine, name, options.engine, options.config)
            outcome = outcomes.judge(record)
            log = logs / f"{name}.log"
            log.write_text("\n".join([record.log, *record.problems]))
            print(f"{name}: {outcome.status}: {outcome.detail} ({log})", flush=True)
            failed |= outcome.status == outcomes.Status.FAILS
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
