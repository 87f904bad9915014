"""What upstream calls as it reads a checkpoint's settings."""

from __future__ import annotations

import functools
import inspect
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .adapter_folder import ADAPTER_FIELD, base_of
from .configs import repair_configs
from .embedding_stages import check_stages
from .end_of_turn import missing_end_of_turn
from .folder import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    MODEL_CONFIG,
    Folder,
    Json,
)
from .headers import Header
from .heads import has_own_head, is_tied
from .locate import locate
from .log import log_repairs
from .report import Kind, Repair, quote
from .rope import keeping_rope, override_rope, take_overrides
from .store import Store, find_store
from .view import make_view
from .weight_files import examine

if TYPE_CHECKING:
    from vllm.config import ModelConfig
    from vllm.engine.arg_utils import EngineArgs

Read = Callable[..., Any]


def reading_repaired(
    file: str, tensors: Header | None = None
) -> Callable[[Read], Read]:
    """Wrap a function that reads `file` from the model named by its first argument."""

    def wrap(read: Read) -> Read:
        @functools.wraps(read)
        def repaired(model: str | Path, *args: Any, **options: Any) -> Any:
            named = inspect.signature(read).bind(model, *args, **options).arguments
            if (path := locate(model, options | named)) is None:
                return read(model, *args, **options)
            folder = Folder(path)
            folder.table(file)  # its reader may take a damaged one for none
            repair_configs(folder, tensors)
            if not folder.resaved:
                return read(model, *args, **options)
            options.pop("subfolder", None)
            with tempfile.TemporaryDirectory(prefix="vllm-config-") as scratch:
                view = make_view(path, folder.resaved, Path(scratch))
                result = read(str(view), *args, **options)
            if hasattr(result, "name_or_path"):  # the view does not last
                result.name_or_path = str(model)
            return result

        return repaired

    return wrap


def read_model_config(
    get_config: Read, model: ModelConfig, *args: Any, **options: Any
) -> Any:
    """Call `get_config` for the engine's own model, whose weights have a say."""
    name, _, revision, *_ = args
    tensors = stored_tensors(model.model, model.revision)
    if path := locate(name, {"revision": revision}):
        log_repairs(name, repair_configs(Folder(path), tensors))
    options["hf_overrides_kw"], _ = take_overrides(options.get("hf_overrides_kw", {}))
    if override := options["hf_overrides_fn"]:
        options["hf_overrides_fn"] = functools.partial(keeping_rope, override)
    return reading_repaired(MODEL_CONFIG, tensors)(get_config)(*args, **options)


def apply_rope_overrides(model: ModelConfig, tables: Json) -> Json:
    """Return the rest of `tables`, the overrides that upstream applies last."""
    if isinstance(model.hf_overrides, dict):
        _, rope = take_overrides(model.hf_overrides)
        if rope:
            override_rope(model.hf_config, rope)
    return take_overrides(tables)[0]


def stored_tensors(model: str, revision: str | None) -> Header:
    """Empty if the files do not tell. The loader reports what is wrong with them."""
    with suppress(Exception):
        if (store := find_store(model, revision)) and (files := examine(store)):
            is_one_ranks = any("-rank-" in file for file in files.headers)
            return {} if is_one_ranks else files.tensors
    return {}


def check_local_files(arguments: EngineArgs) -> None:
    """Runs before the engine starts, so that the last shard fails at once."""
    if Path(arguments.model).is_dir() and not arguments.model_weights:
        examine(Store(arguments.model, Path(arguments.model)), arguments.load_format)


def has_untied_head(model: ModelConfig, ask_the_hub: Read) -> bool:
    """Whether the config ties a head that the checkpoint stores apart."""
    if not is_tied(model.hf_config):
        return False
    if tensors := stored_tensors(model.model, model.revision):
        return has_own_head(tensors)
    return bool(ask_the_hub(model.model, revision=model.revision))


def use_base_of_adapter(model: ModelConfig) -> None:
    """Given an adapter's folder, load its base, into which the loader merges it."""
    store = find_store(model.model, model.revision)
    if store is None or (base := base_of(store)) is None:
        return
    adapter = {ADAPTER_FIELD: [model.model, model.revision]}
    if model.tokenizer is None and CONFIG in store.files:
        model.tokenizer = model.model
        model.tokenizer_revision = model.tokenizer_revision or model.revision or "main"
    if callable(model.hf_overrides):
        model.hf_overrides = functools.partial(_also, adapter, model.hf_overrides)
    else:
        model.hf_overrides = {**model.hf_overrides, **adapter}
    model.model, model.revision = base


def _also(fields: Json, override: Callable[[Any], Any], config: Any) -> Any:
    config = override(config)
    config.update(fields)
    return config


def check_embedding_stages(model: ModelConfig) -> None:
    if store := find_store(model.model, model.revision):
        pooler = model.pooler_config
        is_chosen = bool(pooler.seq_pooling_type or pooler.tok_pooling_type)
        check_stages(store, model.hf_config, pooling_is_chosen=is_chosen)


def end_of_turn_repairs(
    model: ModelConfig, tokenizer: Any, generation: Json
) -> list[Repair]:
    """Add the end of a turn to the `generation` settings, if they lack it."""
    stated = generation.get("eos_token_id")
    ends = [stated] if isinstance(stated, int) else list(stated or ())
    if model.runner_type != "generate" or tokenizer is None:
        return []
    if not (marker := missing_end_of_turn(tokenizer, [*ends, tokenizer.eos_token_id])):
        return []
    generation["eos_token_id"] = [*ends, tokenizer.convert_tokens_to_ids(marker)]
    detail = f"also stops at {quote(marker)}, which ends a turn in the chat template"
    return [Repair(Kind.CONFIG, GENERATION_CONFIG, detail)]


def add_end_of_turn(model: ModelConfig, tokenizer: Any, generation: Json) -> None:
    log_repairs(model.model, end_of_turn_repairs(model, tokenizer, generation))


def front_end_repairs(model: ModelConfig, tokenizer: Any) -> list[Repair]:
    """Those that a front end misses if it reads the files for itself."""
    repairs = end_of_turn_repairs(model, tokenizer, model.try_get_generation_config())
    if path := locate(model.model, {"revision": model.revision}):
        tensors = stored_tensors(model.model, model.revision)
        repairs += repair_configs(Folder(path), tensors)
    if hasattr(model.hf_config, ADAPTER_FIELD):
        repairs.append(Repair(Kind.WEIGHTS, ADAPTER_CONFIG, "names its base"))
    return repairs
