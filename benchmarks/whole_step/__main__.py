"""python -m benchmarks.whole_step [--cards 4] [--plot FILE]"""

import argparse
from pathlib import Path

from benchmarks import shapes
from benchmarks.whole_step.loads import LOADS, record
from benchmarks.whole_step.pipes import Pipes
from benchmarks.whole_step.plot import plot
from benchmarks.whole_step.steps import Step, launch_table, summary_table
from tools.base.checkout import Checkout
from tools.base.commands import announce
from tools.rehearsal.mocked_machine import MockedMachine
from tools.rehearsal.v100 import v100

PLOT = Checkout().root / "docs" / "whole-step.svg"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.whole_step")
    parser.add_argument(
        "--cards", type=int, nargs="+", choices=shapes.CARDS, default=shapes.CARDS
    )
    parser.add_argument("--plot", type=Path, default=PLOT)
    options = parser.parse_args()
    pipes, steps = Pipes(), []
    with MockedMachine(v100()) as machine:
        for model in shapes.HYBRIDS:
            for cards in options.cards:
                rank = model.on_cards(cards)
                announce(f"Recording {rank.name}")
                recordings = record(machine, model, cards)
                steps += [Step.model(rank, each, pipes.of) for each in recordings]
    steps.sort(key=lambda step: LOADS.index(step.recording.load))
    for step in steps:
        title = f"{step.rank.name}, {step.recording.load.name}"
        print(f"\n### {title} (modelled)\n\n{launch_table(step)}")
    print("\n## Whole steps: modelled lower bounds, not timings\n")
    print(summary_table(steps))
    plot(steps, options.plot)
    print(f"\nThe plot is in {options.plot}.")


if __name__ == "__main__":
    main()
