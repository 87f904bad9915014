"""Keep upstream's Rust front end from a checkpoint that it would misread.

It reads the files itself, as they are written, so no repair of ours reaches it.
"""

import shlex
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from tokenizers import Tokenizer

from vllm.longtail.checkpoint.config_hooks import front_end_repairs
from vllm.longtail.checkpoint.folder import CONFIG, PIPELINE, Folder
from vllm.longtail.checkpoint.report import quote
from vllm.longtail.common.printable import printable
from vllm.tokenizers.registry import (
    cached_tokenizer_from_config,
    tokenizer_args_from_config,
)

from .hooks import verified
from .verify import PROBES, backend_of

if TYPE_CHECKING:
    from vllm.config import ModelConfig
    from vllm.engine.arg_utils import EngineArgs


def why_not_rust(
    args: "Namespace | EngineArgs", model: "ModelConfig | None"
) -> str | None:
    """Raises as the Python front end would, if the tokenizer is refused."""
    if model is None:  # upstream's facts about a model need not include its config
        return None
    tokenizer = None
    if not (model.skip_tokenizer_init or args.tokens_only):
        tokenizer = cached_tokenizer_from_config(model)
    if repairs := "; ".join(map(str, front_end_repairs(model, tokenizer))):
        return printable(f"it would read {model.model} without repair ({repairs})")
    if tokenizer is None:
        return None
    name = str(tokenizer_args_from_config(model)[1])
    if name not in verified:
        return f"the tokenizer of {model.tokenizer} could not be verified"
    path, report = verified[name]
    faults = "; ".join(map(str, report.repairs)) or _misread(path, tokenizer)
    if not faults:
        return None
    return printable(
        f"it would read the tokenizer of {model.tokenizer} without repair ({faults}). "
        f"`vllm tokenizer fix {shlex.quote(model.tokenizer)} --output fixed` writes a "
        "copy that it can read, for `--tokenizer fixed`"
    )


def check_headless_engine(args: "EngineArgs", model: "ModelConfig") -> None:
    """`vllm-rs serve` has chosen itself by the time that it starts an engine."""
    if reason := why_not_rust(args, model):
        raise ValueError(
            f"The Rust frontend cannot serve this configuration: {reason}. Or start "
            "with `vllm serve` and VLLM_USE_RUST_FRONTEND=0."
        )


def _misread(path: Path, tokenizer: object) -> str | None:
    """What transformers takes from the other files, such as add_bos_token, needs no
    repair. Rust takes from them only the tokens in added_tokens_decoder."""
    folder, backend = Folder(path), backend_of(tokenizer)
    if PIPELINE not in folder or backend is None:
        return None
    served = Tokenizer.from_str(backend.to_str())
    written = Tokenizer.from_file(str(path / PIPELINE))
    for each in (served, written):
        each.no_truncation()
        each.no_padding()
    served.encode_special_tokens = backend.encode_special_tokens
    listed = {*map(str, folder.table(CONFIG).get("added_tokens_decoder") or ())}
    in_file = written.get_added_tokens_decoder()
    with_tokens = (
        f"one{token.content}two {token.content} three"
        for index, token in served.get_added_tokens_decoder().items()
        if index in in_file or str(index) not in listed
    )
    for text in (*PROBES, *with_tokens):
        ids = served.encode(text).ids
        if written.encode(text).ids != ids:
            return f"{PIPELINE} alone gives other ids for {quote(text, 30)}"
        if written.decode(ids, False) != served.decode(ids, False):
            return f"{PIPELINE} alone gives other text for {quote(text, 30)}"
    return None
