"""Drive any `from_pretrained` function, on a folder or on a repaired view of it."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import AutoConfig, PreTrainedTokenizerBase

from vllm.longtail.checkpoint.folder import (
    CONFIG,
    MODEL_CONFIG,
    TEKKEN,
    Folder,
    Json,
)
from vllm.longtail.checkpoint.report import CheckpointError, summarize

from .chat_template import read_chat_templates
from .load import load_repaired
from .repair import Load, load_changed
from .sources import NoVocabularyError, sentencepiece_model
from .special_tokens import is_token_key
from .verify import backend_of

# lm-eval passes the first. They change nothing but the tokens round a prompt.
_PROMPT_SWITCHES = ("add_bos_token", "add_eos_token")
# With one of these, the caller asks for another tokenizer than the files define.
_OVERRIDES = frozenset(
    {
        *("add_prefix_space", "chat_template"),
        *("do_lower_case", "strip_accents", "legacy", "split_special_tokens"),
        *("fix_mistral_regex", "gguf_file", "tokenizer_file", "tokenizer_type"),
    }
)


# All that the `ergo` mode reads. It hands the file to sentencepiece.
_ERGO_FILE = "tokenizer.model"


def load_from(
    folder: Folder,
    from_pretrained: Callable[..., Any],
    name: str | Path,
    args: tuple[Any, ...],
    options: Json,
    rows: int | None = None,
) -> Any:
    """Load the tokenizer in `folder`, and fill in the folder's report."""
    load = bind(from_pretrained, name, args, options)
    overridden = any(
        value is not None and (key in _OVERRIDES or is_token_key(key, value))
        for key, value in options.items()
    )
    if from_pretrained.__module__ == "vllm.tokenizers.ergo" and _ERGO_FILE in folder:
        sentencepiece_model.read_whole(folder, _ERGO_FILE)
    if overridden or not _is_transformers_loader(from_pretrained):
        return load_resaved(folder, load)
    trust = bool(options.get("trust_remote_code"))
    others = {key: options[key] for key in options if key not in _PROMPT_SWITCHES}
    plain = bind(from_pretrained, name, args, others)
    try:
        repaired = load_repaired(folder, plain, trust_remote_code=trust, rows=rows)
    except NoVocabularyError as refusal:
        return _load_with_own_vocabulary(load, refusal)
    switches = [key for key in _PROMPT_SWITCHES if options.get(key) is not None]
    if switches and not backend_of(repaired.tokenizer):
        # A class in Python takes them only as it is made.
        return load_changed(folder, repaired.changes, load)
    for key in switches:
        setattr(repaired.tokenizer, key, options[key])
    return repaired.tokenizer


def _load_with_own_vocabulary(load: Load, refusal: NoVocabularyError) -> Any:
    """A class from outside transformers may need no file. One of transformers' own
    would make up a vocabulary of a few special tokens."""
    try:
        tokenizer = load(None)
    except Exception:
        raise refusal from None
    if isinstance(tokenizer, PreTrainedTokenizerBase):
        raise refusal
    return tokenizer


def bind(
    from_pretrained: Callable[..., Any],
    name: str | Path,
    args: tuple[Any, ...],
    options: Json,
) -> Load:
    def load(view: Path | None) -> Any:
        if view is None:
            return from_pretrained(name, *args, **options)
        in_view = {key: value for key, value in options.items() if key != "subfolder"}
        try:
            loaded = from_pretrained(str(view), *args, **in_view)
        finally:
            _rename(options.get("tokenizer"), str(view), str(name))
        _rename(tokenizer_of(loaded), str(view), str(name))
        return loaded

    return load


def load_resaved(folder: Folder, load: Load) -> Any:
    """Load with no repair but that of the files' encodings."""
    folder.resave_all()
    with suppress(CheckpointError):
        read_chat_templates(folder)
    try:
        return load_changed(folder, dict(folder.resaved), load)
    except Exception:
        # The loader's own error may not say which file it could not read.
        for file in (CONFIG, TEKKEN):
            folder.table(file)
        raise


def model_config_option(folder: Folder, trust_remote_code: bool) -> Json:
    """The `config` that the engine gives AutoTokenizer, if it can be loaded."""
    folder.table(MODEL_CONFIG)
    try:
        config = AutoConfig.from_pretrained(
            folder.path, trust_remote_code=trust_remote_code
        )
    except (ValueError, OSError):
        return {}
    except Exception as error:
        cause = f"is rejected by transformers ({summarize(error)}). Correct it."
        raise folder.error(MODEL_CONFIG, cause) from None
    return {"config": config}


def tokenizer_of(loaded: Any) -> Any:
    if isinstance(loaded, PreTrainedTokenizerBase):
        return loaded
    return getattr(loaded, "tokenizer", None)


def _rename(tokenizer: Any, view: str, name: str) -> None:
    """Point a tokenizer back at the model, since the view does not last."""
    while isinstance(tokenizer, PreTrainedTokenizerBase):
        for table in (vars(tokenizer), getattr(tokenizer, "init_kwargs", {})):
            if str(table.get("name_or_path")) == view:
                table["name_or_path"] = name
        # vLLM's wrappers pickle as the tokenizer that they wrap.
        is_wrapper = type(tokenizer).__reduce__ is not object.__reduce__
        tokenizer = next(iter(tokenizer.__reduce__()[1]), None) if is_wrapper else None


def _is_transformers_loader(from_pretrained: Callable[..., Any]) -> bool:
    """False for modes such as `mistral`, which hand their file to its own library."""
    from vllm.tokenizers.hf import HfTokenizer

    returns = getattr(from_pretrained, "__annotations__", {}).get("return")
    return returns == HfTokenizer or from_pretrained.__module__.startswith(
        "transformers."
    )
