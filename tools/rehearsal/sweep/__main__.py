"""Run architectures on a mocked card, and rewrite their rows in docs/models.md."""

import argparse
import json
import sys

from tools.base.checkout import Checkout
from tools.rehearsal import gcn
from tools.rehearsal.mocked_machine import MockedMachine
from tools.rehearsal.sweep import outcomes, page, registry
from tools.rehearsal.v100 import v100

_MACHINES = {"v100": v100, "mi50": gcn.mi50, "k100_ai": gcn.k100_ai}


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m tools.rehearsal.sweep",
        description=__doc__,
        epilog="With --engine or --config, the page is left as it is.",
    )
    parser.add_argument("architectures", nargs="*", help="by default, all")
    parser.add_argument("--card", choices=_MACHINES, default="v100")
    parser.add_argument("--engine", type=json.loads, help="arguments of LLM, as JSON")
    parser.add_argument("--config", type=json.loads, help="fields to change, as JSON")
    return parser.parse_args()


def main() -> int:
    options, failed = _options(), False
    card, text = options.card, page.PATH.read_text()
    logs = Checkout().root / "build" / "sweep" / card
    logs.mkdir(parents=True, exist_ok=True)
    with MockedMachine(_MACHINES[card]()) as machine:
        shared, others = machine.call(registry.generating)
        if unknown := set(options.architectures) - set(shared):
            sys.exit(f"vLLM and transformers do not both have {', '.join(unknown)}.")
        text = page.with_others(text, others)
        rows = {k: v for k, v in page.outcomes(text, card).items() if k in shared}
        default = shared if card == "v100" else registry.POPULAR
        for name in options.architectures or default:
            record = outcomes.rehearse(machine, name, options.engine, options.config)
            rows[name] = outcome = outcomes.judge(record)
            log = logs / f"{name}.log"
            log.write_text("\n".join([record.log, *record.problems]))
            print(f"{name}: {outcome.status}: {outcome.detail} ({log})", flush=True)
            failed |= outcome.status == outcomes.Status.FAILS
            if not (options.engine or options.config):
                page.PATH.write_text(page.with_outcomes(text, card, rows))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
