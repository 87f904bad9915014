"""Which compiled code runs on which card."""

import re
from collections.abc import Iterable

from .table import CHIPS, TARGETS, Target

_NVIDIA = re.compile(r"(sm|compute)(\d+)([af]?)")


def capability(architecture: str) -> int:
    """70 for sm70 or compute70, and 0 for another vendor's."""
    match = _NVIDIA.fullmatch(architecture)
    return int(match[2]) if match else 0


def upstream_target(architecture: str) -> Target | None:
    """The wheel with upstream's binaries, if this card is as new as its oldest."""
    for target in TARGETS.values():
        if not target.toolkit.is_compiled:
            oldest = min(map(capability, target.architectures))
            return target if capability(architecture) >= oldest else None
    return None


def runs_on(code: Iterable[str], card: str) -> bool:
    return any(_runs_on(architecture, card) for architecture in code)


def _runs_on(code: str, card: str) -> bool:
    match = _NVIDIA.fullmatch(code)
    if not match:
        return code == card or (card in CHIPS and code == CHIPS[card].generic_target)
    built, actual = capability(code), capability(card)
    if match[3] == "a":
        return built == actual
    # The driver compiles PTX for any later card. Machine code stays in its generation.
    portable = match[1] == "compute" and not match[3]
    return built <= actual and (portable or built // 10 == actual // 10)
