"""Present a processor of the old interface to the sampler as one of the new.

The old interface knows only rows, and a processor drops its state with a row. So a
request that is preempted, or sits a step out, keeps a row behind those of the step.
"""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from vllm.longtail.logits_processors.batch_update import Request, update_between
from vllm.longtail.logits_processors.token_feed import TokenFeed
from vllm.sampling_params import SamplingParams
from vllm.utils.platform_utils import is_pin_memory_available
from vllm.v1.worker.gpu.sample.logits_processor import (
    LogitsContext,
    LogitsProcessor,
    LogitsProcRequestState,
)

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class Adapter(LogitsProcessor):
    def __init__(
        self, old: type, config: "VllmConfig", states: LogitsProcRequestState
    ) -> None:
        if config.speculative_config or config.model_config.is_diffusion:
            raise ValueError(
                f"The logits processor {old.__name__} takes one token a request at "
                "each step, so it cannot run with --speculative-config or a diffusion "
                "model. Remove the flag, or the processor."
            )
        self.processor = old(config, states.device, is_pin_memory_available())
        self.feed = TokenFeed(states.all_token_ids.gpu)
        self._states = states
        self.request_ids: Mapping[int, str] = {}  # by slot
        self._unfinished: dict[str | int, Request] = {}
        self._rows: list[Request] = []
        # Such a processor used to run after the temperature. All now run before it.
        self._temperatures = (
            torch.ones(states.max_num_reqs, 1, device=states.device)
            if self.processor.is_argmax_invariant()
            else None
        )

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        # After a preemption, this includes the output so far.
        length = int(self._states.prefill_len.np[req_idx])
        if not length:  # the memory profile's stand-in for a request
            return False
        name = self.request_ids.get(req_idx, req_idx)
        prompt_length = int(self._states.prompt_len.np[req_idx])
        request = self._unfinished.get(name)
        # The scheduler may have discarded a token, or have added to a streamed prompt.
        if (
            not request
            or request.copied > length
            or request.prompt_length != prompt_length
        ):
            request = self._unfinished[name] = Request(sampling_params, prompt_length)
        self.feed.admit(req_idx, request, length)
        if self._temperatures is not None:
            self._temperatures[req_idx].fill_(sampling_params.temperature or 1.0)
        return True

    def finish(self, request_ids: Iterable[str]) -> None:
        for name in request_ids:
            self._unfinished.pop(name, None)

    def apply_staged_writes(self) -> None:
        self.feed.start_copy()

    def apply(self, logits: torch.Tensor, ctx: LogitsContext) -> torch.Tensor:
        slots = ctx.idx_mapping_np.tolist()
        if not self.feed.requests.keys() >= set(slots):  # the memory profile
            return logits
        self.feed.deliver()
        # The token after a row's last is sampled now, or is in the prompt's next chunk.
        lengths = ctx.seq_lens_upper_bound_np[: len(slots)] + 1
        self.feed.expect(slots, lengths.tolist())

        batch = [self.feed.requests[slot] for slot in slots]
        self._arrange(batch, logits)
        if self._temperatures is None:
            return self._run(logits)
        temperatures = self._temperatures[ctx.idx_mapping]
        return self._run(logits.div_(temperatures)).mul_(temperatures)

    def _arrange(self, batch: list[Request], logits: torch.Tensor) -> None:
        absent = set(self._unfinished.values()).difference(batch)
        rows = batch + [request for request in self._rows if request in absent]
        # A processor's tables have no more. Only preemption by priority exceeds it.
        del rows[self._states.max_num_reqs :]
        known = set(self._rows)
        missed = {r: r.output.copy() for r in batch if r.output and r not in known}
        for request in missed:
            request.output.clear()
        self.processor.update_state(update_between(self._rows, rows))
        self._rows = rows
        for request, tokens in missed.items():
            self._replay(rows.index(request), tokens, logits)

    def _replay(self, row: int, tokens: list[int], logits: torch.Tensor) -> None:
        """Rebuild the state of a request that lost its row, a token at a time."""
        scratch = logits.new_zeros(len(self._rows), logits.size(1))
        for token in tokens:
            scratch[row] = 0
            self._apply_to(range(row, row + 1), scratch)
            self._rows[row].output.append(token)
            self.processor.update_state(None)

    def _run(self, logits: torch.Tensor) -> torch.Tensor:
        count = len(logits)
        if count == len(self._rows):
            return self._apply_to(range(count), logits)
        padded = torch.nn.functional.pad(logits, (0, 0, 0, len(self._rows) - count))
        return logits.copy_(self._apply_to(range(count), padded)[:count])

    def _apply_to(self, rows: range, logits: torch.Tensor) -> torch.Tensor:
        if hasattr(self.processor, "rows_in_step"):  # an AdapterLogitsProcessor
            self.processor.rows_in_step = rows
        return self.processor.apply(logits)


def prefetch_tokens(runner: Any, finished: Iterable[str] = ()) -> None:
    """Called before each forward pass, with the requests that have ended meanwhile.

    A copy that started only after the pass would leave the card idle while the
    processors run.
    """
    sampler = getattr(runner, "sampler", None)
    for adapter in getattr(sampler, "logits_processors", ()):
        if isinstance(adapter, Adapter):
            adapter.request_ids = runner.req_states.index_to_req_id
            adapter.finish(finished)
            adapter.feed.start_copy()
