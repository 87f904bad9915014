"""Hold the engine to every stage that sentence-transformers' files list.

It runs the model, one pooling, any dense layers and a normalization, in that order.
Whatever else is listed, or cannot be read, it would skip.
"""

import re
from typing import Any

from .folder import Folder, Json
from .headers import DamagedError, read_header
from .report import quote
from .store import Store

_MODULES = "modules.json"
_SETTINGS = "config_sentence_transformers.json"
_ORDER = re.compile(r"Pooling,(Dense,)*(Normalize,)?")
_MODES = {"cls", "mean", "lasttoken"}
_OLD_MODE_NAMES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_DENSE_FILES = ("model.safetensors", "pytorch_model.bin")
_ELSEWHERE = "Serve this model with sentence-transformers."


def check_stages(store: Store, hf_config: Any, *, pooling_is_chosen: bool) -> None:
    """`pooling_is_chosen` if --pooler-config overrules the files."""
    folder = Folder(store.path)
    modules = folder.read_json(_MODULES) if _MODULES in folder else []
    stages = [m for m in modules if isinstance(m, dict) and _kind(m) != "Dropout"]
    # Sparse and late-interaction models have no pooling, and have code of their own.
    if not any(_kind(stage) == "Pooling" for stage in stages):
        return
    first, *rest = stages
    if not _ORDER.fullmatch("".join(f"{_kind(stage)}," for stage in rest)):
        listed = ", ".join(map(_kind, stages))
        raise folder.error(
            _MODULES,
            f"lists {listed}. After the model, the engine runs only Pooling, Dense and "
            f"Normalize, in that order. {_ELSEWHERE}",
        )
    if first.get("path"):
        raise folder.error(
            _MODULES,
            f"puts the model in {quote(first['path'])}. Move its files up beside this "
            'one, and set its "path" to "".',
        )
    for stage in rest:
        if _kind(stage) == "Dense":
            _check_dense(store, folder, str(stage.get("path")))
        elif _kind(stage) == "Pooling" and not pooling_is_chosen:
            _check_pooling(store, folder, str(stage.get("path")))
    _check_settings(folder, hf_config)


def _kind(stage: Json) -> str:
    return str(stage.get("type")).rpartition(".")[2]


def _stage_config(store: Store, folder: Folder, path: str) -> tuple[str, Json]:
    file = f"{path}/config.json"
    if ".." in file.split("/") or file.startswith("/") or not store.has(file):
        raise folder.error(
            file,
            f"is missing, though {_MODULES} lists this stage. Copy the model again, "
            "with its subfolders.",
        )
    if not isinstance(config := store.read_json(file), dict):
        raise folder.error(file, "is not a JSON object. Download the file again.")
    return file, config


def _check_pooling(store: Store, folder: Folder, path: str) -> None:
    file, config = _stage_config(store, folder, path)
    flags = (
        key.removeprefix("pooling_mode_")
        for key, value in config.items()
        if key.startswith("pooling_mode_") and value is True
    )
    stated = config.get("pooling_mode")
    modes = [stated] if stated else [_OLD_MODE_NAMES.get(flag, flag) for flag in flags]
    if len(modes) != 1 or str(modes[0]) not in _MODES:
        raise folder.error(
            file,
            f"asks for the pooling {quote(modes)}. The engine has one at a time of "
            f"{', '.join(sorted(_MODES))}. {_ELSEWHERE}",
        )


def _check_dense(store: Store, folder: Folder, path: str) -> None:
    from vllm.model_executor.layers.activation import get_act_fn

    file, config = _stage_config(store, folder, path)
    try:
        # sentence-transformers would take tanh, and the engine none.
        get_act_fn(config["activation_function"])
    except Exception:
        stated = quote(config.get("activation_function"))
        cause = f"has the activation_function {stated}, which the engine lacks."
        raise folder.error(file, f"{cause} {_ELSEWHERE}") from None
    source = config.get("module_input_name", "sentence_embedding")
    if config.get("use_residual") or source != "sentence_embedding":
        cause = "describes more than a dense layer on the pooled vector."
        raise folder.error(file, f"{cause} {_ELSEWHERE}")
    outputs = config.get("out_features")
    wanted: Json = {"linear.weight": (outputs, config.get("in_features"))}
    if config.get("bias", True):
        wanted["linear.bias"] = (outputs,)
    files = [f"{path}/{name}" for name in _DENSE_FILES]
    weights = next(filter(store.has, files), files[0])
    try:
        if store.has(weights):
            store.download([weights])
            header = read_header(store, weights) or {}
            if {name: entry.shape for name, entry in header.items()} == wanted:
                return
    except DamagedError:
        pass
    raise folder.error(
        weights, f"is missing, damaged or not what {file} describes. Fetch it again."
    )


def _check_settings(folder: Folder, hf_config: Any) -> None:
    settings = folder.table(_SETTINGS)
    name = settings.get("default_prompt_name")
    prompts = settings.get("prompts")
    prompt = prompts.get(str(name)) if isinstance(prompts, dict) else None
    asked = {
        "default_prompt_name": prompt and f"start each text with {quote(prompt)}",
        "truncate_dim": settings.get("truncate_dim") and "cut each vector to it",
    }
    for key, remedy in asked.items():
        if remedy and getattr(hf_config, key, True) is not None:
            raise folder.error(
                _SETTINGS,
                f"has a {key}, which the engine does not apply. Have the client "
                f"{remedy}, and pass --hf-overrides '{{\"{key}\": null}}'.",
            )
