"""The line that tells of a repair."""

import re
from collections.abc import Sequence

from vllm.logger import init_logger
from vllm.longtail.common.printable import printable

from .report import Repair

logger = init_logger(__name__)
_LINE = re.compile(r"Repaired the checkpoint (.*)\.$", re.MULTILINE)
# Upstream compares a head with the embedding, and says so itself.
_UNTIED = "which has been used instead of tying"


def log_repairs(model: str, repairs: Sequence[Repair]) -> None:
    if repairs:
        details = "; ".join(map(str, repairs))
        logger.warning_once(
            "Repaired the checkpoint %s.", printable(f"{model}: {details}")
        )


def logged_repairs(log: str, model: str) -> list[str]:
    """From an engine's log, as each of its processes makes some of them."""
    lines = dict.fromkeys(_LINE.findall(log))
    repairs = [line.removeprefix(f"{printable(model)}: ") for line in lines]
    if _UNTIED in log:
        repairs.append("config.json: used the trained head, which it ties")
    return repairs
