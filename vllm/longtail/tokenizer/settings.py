"""The plain options of tokenizer_config.json, with their proper types."""

import math
from typing import Any

from transformers import TokenizersBackend

from vllm.longtail.checkpoint.folder import CONFIG, Folder, Json
from vllm.longtail.checkpoint.report import Kind, quote

_SWITCHES = (
    *("add_bos_token", "add_eos_token", "add_prefix_space", "legacy"),
    *("do_lower_case", "strip_accents", "tokenize_chinese_chars"),
    *("clean_up_tokenization_spaces", "split_special_tokens"),
)
_SWITCH_VALUES = {
    **dict.fromkeys(("true", "yes", "1"), True),
    **dict.fromkeys(("false", "no", "0"), False),
    **dict.fromkeys(("null", "none", ""), None),
}
_NEVER_NULL = ("padding_side", "truncation_side", "model_input_names")


def read_settings(folder: Folder) -> Json:
    settings = {}
    for key, value in folder.table(CONFIG).items():
        if callable(getattr(TokenizersBackend, key, None)):
            # transformers raises on a setting that has the name of a method.
            detail = f"dropped {key}, which is not a setting"
            folder.report.repair(Kind.SETTINGS, CONFIG, detail)
            continue
        try:
            settings[key] = _typed(key, value)
        except (KeyError, TypeError, ValueError):
            cause = f"{quote(value)} is not a value of {key}. Correct or remove it."
            raise folder.error(CONFIG, cause) from None
        if settings[key] is None and key in _NEVER_NULL:
            del settings[key]
            folder.report.repair(Kind.SETTINGS, CONFIG, f"dropped {key}, which is null")
        elif settings[key] is not value and settings[key] != value:
            detail = f"read {key} {quote(value)} as {settings[key]!r}"
            folder.report.repair(Kind.SETTINGS, CONFIG, detail)
    return settings


def _typed(key: str, value: Any) -> Any:
    if value is None:
        return None
    if key in _SWITCHES:
        return _SWITCH_VALUES[str(value).strip().lower()]
    if key in ("padding_side", "truncation_side"):
        return {"left": "left", "right": "right"}[str(value).strip().lower()]
    if key == "model_input_names":
        return [value] if isinstance(value, str) else list(value)
    if key == "model_max_length" and not isinstance(value, int | float):
        length = float(value)
        return int(length) if math.isfinite(length) else None
    return value
