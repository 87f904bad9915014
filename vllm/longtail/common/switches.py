"""The one way to turn a guard off: `--additional-config '{"longtail": {…}}'`."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig

SECTION = "longtail"
NAMES = (
    "check_weights",
    "check_updates",
    "check_logits",
    "keep_fp16_in_range",
    "quantize_draft_head",
    "check_kernels",
    "tune_kernels",
)


def is_on(vllm_config: VllmConfig, name: str) -> bool:
    """Whether a guard is on. A mistake anywhere in our section is refused."""
    if name not in NAMES:
        raise ValueError(f"There is no guard named {name!r}.")
    return _read(vllm_config.additional_config).get(name, True)


def flag_to_turn_off(name: str) -> str:
    """The flag as a user would type it, for error messages."""
    return f"--additional-config '{json.dumps({SECTION: {name: False}})}'"


def with_values(
    additional_config: object, values: dict[str, bool]
) -> dict[str, object]:
    """A copy of --additional-config in which those switches are set."""
    others = additional_config if isinstance(additional_config, dict) else {}
    return others | {SECTION: _read(additional_config) | values}


def _read(additional_config: object) -> dict[str, bool]:
    # A plugin may put its own object here, which then has no section of ours.
    if not isinstance(additional_config, dict):
        return {}
    section = additional_config.get(SECTION, {})
    if not isinstance(section, dict):
        raise ValueError(
            f'"{SECTION}" in --additional-config must be an object, not {section!r}. '
            f"For example: {flag_to_turn_off(NAMES[0])}"
        )
    for name, value in section.items():
        if name not in NAMES:
            raise ValueError(
                f'"{SECTION}" in --additional-config has no switch {name!r}. '
                f"Its switches are {', '.join(NAMES)}."
            )
        if not isinstance(value, bool):
            raise ValueError(
                f"{SECTION}.{name} in --additional-config must be true or false, "
                f"not {value!r}."
            )
    return section
