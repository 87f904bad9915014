"""Multimodal processors, which may load a tokenizer for themselves."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from vllm.longtail.checkpoint.folder import (
    PREPROCESSOR_CONFIG,
    PROCESSOR_CONFIG,
    Folder,
    Json,
)
from vllm.longtail.checkpoint.report import CheckpointError

from .load import load_repaired
from .loaders import bind, load_resaved, tokenizer_of
from .repair import adopt_pipeline, load_changed
from .verify import pipeline_differences


def _is_settings(file: str) -> bool:
    return file.endswith("processor_config.json")


def load_processor(
    folder: Folder,
    get_processor: Callable[..., Any],
    name: str,
    args: tuple[Any, ...],
    options: Json,
) -> Any:
    def is_own(processor: Any) -> bool:
        """Whether it read this folder's tokenizer, not a given one or another's."""
        tokenizer = tokenizer_of(processor)
        if tokenizer is given or not isinstance(tokenizer, PreTrainedTokenizerBase):
            return False
        origin = str(tokenizer.init_kwargs.get("name_or_path"))
        return origin == name or Path(origin) == folder.path

    given = options.get("tokenizer")
    load = bind(get_processor, name, args, options)
    try:
        processor = load_resaved(folder, load)
    except CheckpointError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and not any(map(_is_settings, folder.names)):
            raise folder.error(
                PREPROCESSOR_CONFIG,
                f"is missing, and so is {PROCESSOR_CONFIG}. Copy them from the base "
                "model. A model that runs on transformers' code always needs them, and "
                "another can serve text without them under --language-model-only.",
            ) from error
        processor, failure = None, error
    else:
        # A text model has no processor. vLLM asks, gets a tokenizer and drops it.
        if isinstance(processor, PreTrainedTokenizerBase) or not is_own(processor):
            return processor

    # A processor may change its tokenizer, so the repair is found without it.
    trust = bool(options.get("trust_remote_code"))
    load_alone = bind(
        AutoTokenizer.from_pretrained, folder.path, (), {"trust_remote_code": trust}
    )
    resaved = dict(folder.resaved)
    try:
        repaired = load_repaired(folder, load_alone, trust_remote_code=trust)
    except CheckpointError as refusal:
        if processor is None and given is not None:
            raise failure from refusal
        raise
    if repaired.changes != resaved:
        processor = load_changed(folder, repaired.changes, load)
    elif processor is None:
        raise failure

    if is_own(processor):
        tokenizer = tokenizer_of(processor)
        adopt_pipeline(tokenizer, repaired.definition)
        if difference := next(
            pipeline_differences(tokenizer, repaired.definition), None
        ):
            folder.report.warn(
                difference.file, f"in the processor, {difference.detail}"
            )
    return processor


def with_publishers_size(processor: Any) -> Any:
    """Upstream rejects every image for Molmo 2 unless this size is a mapping."""
    if type(processor).__module__.startswith("transformers.models.molmo2."):
        images = getattr(processor, "image_processor", processor)
        images.size = dict(images.size)
    return processor
