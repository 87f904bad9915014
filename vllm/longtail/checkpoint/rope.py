"""RoPE settings that transformers 5 would take in part, or not at all."""

from collections.abc import Callable, Iterator
from typing import Any

from .folder import MODEL_CONFIG, Folder, Json

_NEW, _OLD, _THETA = "rope_parameters", "rope_scaling", "rope_theta"
# These belong to the model, whatever scaling is put over it.
_OF_THE_MODEL = (_THETA, "partial_rotary_factor", "mrope_section", "mrope_interleaved")
# transformers 4 adds this to a config whose rope_parameters it does not know.
_DEFAULT_THETA = 10_000
# Where each type of layer has its own settings, scaling is for these.
_SCALED_LAYERS = "full_attention"


def repair_rope(folder: Folder, configs: list[Json]) -> Iterator[str]:
    """`configs` are the text model's, and then those that enclose it.

    Yields a description of each change, which is empty if it alters no meaning.
    """
    text, *enclosing = configs
    for outer in enclosing:
        scaling = outer.get(_OLD) or outer.get(_NEW) or {}
        if _scales(scaling) and not any(map(_scales, _settings(text))):
            del outer[_OLD if outer.get(_OLD) else _NEW]
            text[_OLD] = scaled(text.get(_OLD) or {}, scaling)
            yield "gave the RoPE scaling at the top to the language model"
    for config in configs:
        if config.get(_NEW) and isinstance(config[_NEW], dict):
            yield from _join_forms(folder, config)


def _join_forms(folder: Folder, config: Json) -> Iterator[str]:
    own, theta = config[_NEW], config.get(_THETA)
    if theta is not None and own.get(_THETA, theta) != theta:
        if theta != _DEFAULT_THETA:
            raise folder.error(
                MODEL_CONFIG,
                f"has {_THETA} {theta}, and {own[_THETA]} in {_NEW}. Remove the one "
                "that the model was not trained with.",
            )
        del config[_THETA]
        yield f"kept the {_THETA} of {_NEW} over the default beside it"
    if _OLD not in config or config[_OLD] == own:
        return
    scaling = config.pop(_OLD)
    if not isinstance(scaling, dict) or not scaling:
        yield ""  # transformers would take it for the new form's value
        return
    joined = scaled(own, scaling)
    before = own.get(_SCALED_LAYERS, own)
    if _scales(before) and not _agree(before, scaling):
        raise folder.error(
            MODEL_CONFIG,
            f"has one scaling in {_OLD} and another in {_NEW}. Remove the former, and "
            "put the one that you mean in the latter.",
        )
    config[_NEW] = own if _scales(before) else joined
    yield "" if config[_NEW] == own else f"added {_OLD} to {_NEW}, which keeps {_THETA}"


def _settings(config: Json) -> Iterator[Any]:
    for rope in (config.get(_OLD), config.get(_NEW)):
        if isinstance(rope, dict):
            yield rope.get(_SCALED_LAYERS, rope)


def _kind(rope: Json) -> str:
    return rope.get("rope_type") or rope.get("type") or "default"


def _scales(rope: object) -> bool:
    return isinstance(rope, dict) and _kind(rope) not in ("default", "mrope")


def _agree(own: Json, scaling: Json) -> bool:
    stated = {key: scaling[key] for key in scaling.keys() - {"type", "rope_type"}}
    return _kind(own) == _kind(scaling) and own == own | stated


def scaled(own: Json, scaling: Json) -> Json:
    """The model's settings under another scaling."""
    if isinstance(own.get(_SCALED_LAYERS), dict):
        by_layer = (
            scaling if scaling.keys() <= own.keys() else {_SCALED_LAYERS: scaling}
        )
        return own | {k: scaled(own[k] or {}, v or {}) for k, v in by_layer.items()}
    kept = {key: own[key] for key in _OF_THE_MODEL if key in own}
    if not scaling.keys() & {"type", "rope_type"}:
        return own | scaling
    kind = _kind(scaling)
    return kept | scaling | {"rope_type": "default" if kind == "mrope" else kind}


def take_overrides(overrides: Json) -> tuple[Json, Json]:
    """Split --hf-overrides into the rest, and what it says of the model's RoPE."""
    rest: Json = {}
    rope: Json = {}
    for key, value in overrides.items():
        if key in (_NEW, _OLD) and isinstance(value, dict | None):
            rope |= value or {"rope_type": "default"}
        elif key == "text_config" and isinstance(value, dict):
            rest[key], inner = take_overrides(value)
            rope |= inner
        else:
            rest[key] = value
            if key == _THETA:
                rope[key] = value
    return rest, rope


def override_rope(config: Any, rope: Json) -> None:
    text = config.get_text_config()
    own = getattr(text, _NEW, None) or {}
    if not own and (theta := getattr(text, _THETA, None)):  # a checkpoint's own class
        own = {_THETA: theta}
    setattr(text, _NEW, scaled(own, rope))


def keeping_rope(override: Callable[[Any], Any], config: Any) -> Any:
    """Apply --hf-overrides that are a function."""
    before = dict(getattr(config.get_text_config(), _NEW, None) or {})
    config = override(config)
    text = config.get_text_config()
    if before and (after := getattr(text, _NEW, None)) and _THETA in before:
        kept = {key: before[key] for key in _OF_THE_MODEL if key in before}
        setattr(text, _NEW, kept | after)
    return config
