"""Facts in, findings out. A fact that is not known gives no finding."""

from . import card_rules, hip_rules, software_rules
from .facts import Facts
from .findings import Finding, Severity

_RULES = (
    card_rules.no_card,
    card_rules.faulty_card,
    card_rules.wrong_wheel,
    card_rules.hidden_cards,
    card_rules.mixed_cards,
    card_rules.old_driver,
    software_rules.wrong_torch,
    software_rules.wrong_companion,
    software_rules.wheel_lacks_code,
    software_rules.package_lacks_code,
    software_rules.no_compiler,
    software_rules.no_python_headers,
    software_rules.small_shared_memory,
)
_HIP_RULES = (
    hip_rules.compile_check,
    hip_rules.no_card,
    hip_rules.no_access,
    hip_rules.faulty_card,
    card_rules.wrong_wheel,
    card_rules.hidden_cards,
    card_rules.mixed_cards,
    hip_rules.wrong_torch,
    hip_rules.wrong_triton,
    hip_rules.no_xgrammar,
    hip_rules.wrong_toolkit,
    hip_rules.stale_add_on,
    software_rules.wheel_lacks_code,
    software_rules.no_compiler,
    software_rules.no_python_headers,
    software_rules.small_shared_memory,
)
# Replacing the wheel replaces these too, so their own fixes would mislead.
_COME_WITH_THE_WHEEL = {"wrong-torch", "wheel-lacks-code", "package-lacks-code"}


def diagnose(facts: Facts) -> list[Finding]:
    target = facts.wheel.target
    if target is None:
        problem = (
            f"The installed vllm {facts.wheel.version} names no target of vLLM "
            "Longtail, so nothing was checked."
        )
        remedy = "In a checkout of vLLM Longtail, install it anew", "pip install ."
        return [Finding("unknown-wheel", Severity.WARNING, problem, *remedy)]
    rules = _HIP_RULES if target.toolkit.is_hip else _RULES
    findings = [finding for rule in rules for finding in rule(facts, target)]
    if any(finding.code == "wrong-wheel" for finding in findings):
        return [f for f in findings if f.code not in _COME_WITH_THE_WHEEL]
    return findings
