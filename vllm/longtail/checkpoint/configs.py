"""Settings files that say less, or other, than their writer meant."""

import copy
import re
from collections.abc import Iterator
from contextlib import suppress

from transformers.models.auto import image_processing_auto, modeling_auto

from .folder import (
    ENGINE_FILES,
    MODEL_CONFIG,
    PREPROCESSOR_CONFIG,
    PROCESSOR_CONFIG,
    Folder,
    Json,
)
from .headers import PLAIN_FLOATS, Header
from .heads import embedding_and_head
from .model_config import text_model_configs
from .report import CheckpointError, Kind, Repair
from .rope import repair_rope

_WRAPPER_CLASSES = re.compile(
    r"PeftModel(ForCausalLM)?|OptimizedModule|(Distributed|FullySharded)DataParallel"
    r"|AutoModelForCausalLMWithValueHead"
)
# Other methods can have work to do on plain weights, such as quantizing them.
_STORED_FORMATS = (
    *("bitsandbytes", "gptq", "awq", "auto-round", "hqq", "eetq", "fp8", "fbgemm_fp8"),
    *("mxfp4", "compressed-tensors"),
)
_OF_A_QUANTIZER = re.compile(r"(?<!layer_)scale|zero|absmax|quant|qweight|packed")
_UNQUANTIZED_TYPES = {*PLAIN_FLOATS, "I64", "BOOL", "torch.int64", "torch.bool"}
_PIXEL_LIMITS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}


def repair_configs(folder: Folder, tensors: Header | None = None) -> list[Repair]:
    """Put the repaired files in `folder.resaved`, and say what was changed.

    A file that cannot be read is left for the code that needs it to report.
    """
    repairs = []
    for file in sorted(folder.names.intersection(ENGINE_FILES)):
        try:
            table = copy.deepcopy(folder.table(file))
        except CheckpointError:
            continue
        if file == MODEL_CONFIG:
            changes = list(_repair_model_config(folder, table, tensors or {}))
        elif file in (PREPROCESSOR_CONFIG, PROCESSOR_CONFIG):
            changes = list(_repair_processor(folder, table))
        else:
            continue
        if changes:
            folder.replace(file, table)
            repairs += [Repair(Kind.CONFIG, file, each) for each in changes if each]
    encodings = [each for each in folder.report.repairs if each.file in ENGINE_FILES]
    return encodings + repairs


def _repair_model_config(
    folder: Folder, config: Json, tensors: Header
) -> Iterator[str]:
    configs = text_model_configs(config)
    yield from _repair_architectures(config)
    yield from repair_rope(folder, configs)
    if tensors:
        yield from _drop_stale_quantization(configs, tensors)
        yield from _follow_the_embedding(configs, tensors)


def _repair_architectures(config: Json) -> Iterator[str]:
    match config.get("architectures"):
        case [str(saved)]:
            own = saved.removeprefix("FSDP")
        case _:
            return
    if _WRAPPER_CLASSES.fullmatch(own):
        classes = {
            **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
            **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        }
        own = classes.get(str(config.get("model_type")), own)
    if own != saved:
        config["architectures"] = [own]
        yield f"read the wrapper {saved} as {own}"


def _drop_stale_quantization(configs: list[Json], tensors: Header) -> Iterator[str]:
    stale = [each for each in configs if _needs_quantized_weights(each)]
    if stale and not any(
        entry.dtype not in _UNQUANTIZED_TYPES
        or (
            _OF_A_QUANTIZER.search(name.rpartition(".")[2])
            # A norm's "scale" is no quantizer's.
            and not name.endswith((".scale", "per_expert_scale"))
        )
        for name, entry in tensors.items()
    ):
        for config in stale:
            del config["quantization_config"]
        yield "ignored its quantization_config, as no tensor is quantized"


def _needs_quantized_weights(config: Json) -> bool:
    stated = config.get("quantization_config")
    if not isinstance(stated, dict):
        return False
    # Early releases of bitsandbytes' config did not name the method.
    method = stated.get("quant_method", "bitsandbytes" * ("load_in_8bit" in stated))
    rotates = stated.get("transform_config") or stated.get("rotation")
    return method in _STORED_FORMATS and not rotates


def _follow_the_embedding(configs: list[Json], tensors: Header) -> Iterator[str]:
    text = configs[0]
    stated = text.get("vocab_size")
    name, head_name = embedding_and_head(tensors)
    embedding, head = tensors.get(name or ""), tensors.get(head_name or "")
    # A table that is called only "embedding" may be of speakers or of sounds.
    is_of_tokens = head or not re.search(r"\bembeddings?\.weight", name or "")
    if type(stated) is not int or not (embedding and embedding.shape and is_of_tokens):
        return
    rows = embedding.shape[0]
    is_explained = any(
        value == rows
        or (value and re.search("vocab(?!_size(_per_layer_input)?$)", key))
        for config in configs
        for key, value in config.items()
        if key != "vocab_size" and re.search("vocab|embedding_size", key)
    )
    if rows == stated or is_explained or (head and head.shape[:1] != (rows,)):
        return
    for config in configs:
        if config.get("vocab_size") == stated:
            config["vocab_size"] = rows
    yield f"took vocab_size {rows} from the embedding, in place of {stated}"


def _repair_processor(folder: Folder, config: Json) -> Iterator[str]:
    images = config.get("image_processor", config)
    if not isinstance(images, dict):
        return
    size = images.get("size")
    if isinstance(size, dict) and size.keys() & _PIXEL_LIMITS.keys():
        images["size"] = {k: v for k, v in size.items() if k not in _PIXEL_LIMITS} | {
            new: size[old] for old, new in _PIXEL_LIMITS.items() if old in size
        }
        yield "read the pixel limits in size as shortest_edge and longest_edge"
    saved = images.get("image_processor_type")
    if isinstance(saved, str) and (successor := _successor(folder, images, saved)):
        images["image_processor_type"] = successor
        yield f"used {successor} for {saved}, which transformers has withdrawn"


def _successor(folder: Folder, images: Json, saved: str) -> str | None:
    """For a class that bore the model's name, the one that the model has now."""
    model_type = ""
    with suppress(CheckpointError):
        model_type = str(folder.table(MODEL_CONFIG).get("model_type"))
    current = image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES.get(model_type)
    stem = saved.partition("ImageProcessor")[0]
    is_own = stem.lower().replace("_", "") == re.sub("[_-]", "", model_type)
    if not current or not is_own or images.get("auto_map"):
        return None
    successor = next(filter(None, current.values())).removesuffix("Pil")
    return None if successor.startswith(f"{stem}ImageProcessor") else successor
