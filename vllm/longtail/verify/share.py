"""The part of the machine that one job of `vllm verify --jobs` has to itself."""

import argparse
import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Share:
    """With no arguments, the whole machine."""

    # As the variables name them: by number or by UUID.
    cards: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()
    # On the cpu wheel.
    cores: tuple[int, ...] = ()
    # These come before the user's, which outrank them.
    flags: tuple[str, ...] = ()

    def enter(self) -> None:
        """Confine this process and its children. No card may have been opened yet."""
        os.environ.update(dict.fromkeys(self.variables, ",".join(self.cards)))
        if self.cores:
            os.sched_setaffinity(0, self.cores)

    def require_fit(self, args: argparse.Namespace) -> None:
        """Refuse flags of `vllm serve` under which an engine would leave its share."""
        if not self.cards and not self.cores:
            return
        backends = (args.distributed_executor_backend, args.data_parallel_backend)
        if args.device_ids or "ray" in backends:
            raise argparse.ArgumentError(
                None,
                "--jobs chooses each job's cards, as do --device-ids and Ray. Leave "
                "out one or the other",
            )
        needed = (
            args.tensor_parallel_size
            * args.pipeline_parallel_size
            * args.prefill_context_parallel_size
            * args.data_parallel_size
        )
        if self.cards and needed > len(self.cards):
            raise argparse.ArgumentError(
                None,
                f"these flags need {needed} cards for each model, and --jobs leaves "
                f"each {len(self.cards)}. Lower --jobs",
            )
