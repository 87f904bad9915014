"""Fail the engine's requests, and not the engine, while its weights are not ready."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vllm.logger import init_logger
from vllm.longtail.common.switches import is_on
from vllm.outputs import RequestError
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.request import RequestStatus

if TYPE_CHECKING:
    from vllm.v1.engine.core import EngineCore

logger = init_logger(__name__)

Step = Callable[[], tuple[dict[int, EngineCoreOutputs] | None, bool]]


class WeightsGate:
    """Checks before each step, since requests may wait through a sleep or an update."""

    def __init__(self, engine: EngineCore, step: Step) -> None:
        self._engine = engine
        self._step = step
        self._is_on = is_on(engine.vllm_config, "check_updates")
        # A trainer in this process can reach the model without the engine's knowledge.
        self._always_asks = isinstance(engine.model_executor, UniProcExecutor)
        # The engine sets this whenever it wakes the workers or passes them a call.
        engine.weights_may_have_changed = False

    def __call__(self) -> tuple[dict[int, EngineCoreOutputs] | None, bool]:
        engine = self._engine
        if (
            self._is_on
            and (engine.weights_may_have_changed or self._always_asks)
            and engine.scheduler.has_unfinished_requests()
            and not engine.is_scheduler_paused()
        ):
            answers = engine.model_executor.collective_rpc(_ask)
            message = next(filter(None, answers), None)
            engine.weights_may_have_changed = message is not None
            if message and (failures := self._fail_requests(message)):
                return failures, False
        return self._step()

    def _fail_requests(self, message: str) -> dict[int, EngineCoreOutputs]:
        logger.error("%s", message)
        error = RequestError(code="weights_not_ready", message=message)
        failures: dict[int, EngineCoreOutputs] = {}
        scheduler = self._engine.scheduler
        for request in scheduler.finish_requests(None, RequestStatus.FINISHED_ERROR):
            failure = EngineCoreOutput(
                request.request_id,
                [],
                finish_reason=FinishReason.ERROR,
                stop_reason=message,  # all that reaches the offline LLM's caller
                error=error,
            )
            outputs = failures.setdefault(request.client_index, EngineCoreOutputs())
            outputs.outputs.append(failure)
        return failures


def _ask(worker: Any) -> str | None:
    # The engine's own process has no use for the layers that this imports.
    from vllm.longtail.guard.weights.updates import why_not_ready

    return why_not_ready(worker)
