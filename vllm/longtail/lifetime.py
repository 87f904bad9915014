"""When the server or its engine dies, end the other so that a restart works."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from vllm.logger import init_logger

if TYPE_CHECKING:
    from vllm.config import ParallelConfig

logger = init_logger(__name__)

# An engine that is still loading, or stuck on the card, does not act on SIGTERM.
_GRACE_SECONDS = 30
_LOST_WORKER_SECONDS = 10


def end_with_parent() -> None:
    """Stop this engine once its server is gone. Left alone, it would keep the card's
    memory from the next server for ever. Its workers watch it in the same way."""
    if (parent := multiprocessing.parent_process()) is None:
        return

    def watch() -> None:
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
        logger.error("The engine is stopping, as its parent process has ended.")
        time.sleep(_GRACE_SECONDS)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()


def ending_engine(
    tell_engine: Callable[[], None], parallel: "ParallelConfig"
) -> Callable[[], None]:
    """Extend what Ray's executor calls when it has lost a worker. An engine that waits
    for another machine is not told, and while it starts it would wait for ever."""
    if not parallel.use_ray or parallel.enable_fault_tolerance:
        return tell_engine

    def end() -> None:
        logger.error("Ray has lost a worker or its node. See `ray status`.")
        os._exit(1)

    def on_failure() -> None:
        tell_engine()
        timer = threading.Timer(_LOST_WORKER_SECONDS, end)
        timer.daemon = True
        timer.start()

    return on_failure


async def exit_with_failure() -> NoReturn:
    """A supervisor that restarts on failure takes status 0 for a wanted stop."""
    raise SystemExit("The server has stopped because its engine died. See the log.")
