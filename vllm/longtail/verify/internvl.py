"""InternVL's original layout, read as the model that transformers has built in.

The code that comes with those checkpoints was written for transformers 4, and they have
no processor.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from vllm.longtail.checkpoint.names import unwrapped

from .verdict import CannotCompare

Config = Mapping[str, Any]

# What its chat templates write for an image, and what the processor looks for.
IMAGE_MARKER, IMAGE_TOKEN = "<image>", "<IMG_CONTEXT>"
_TOKENS = {
    "start_image_token": "<img>",
    "end_image_token": "</img>",
    "context_image_token": IMAGE_TOKEN,
    "video_token": "<video>",
}
_SAME_IN_TOWER = (
    *("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"),
    *("hidden_act", "norm_type", "layer_norm_eps", "image_size", "patch_size"),
)
_NAMES = {
    r"^language_model\.model\.": "model.language_model.",
    r"^language_model\.lm_head\.": "lm_head.",
    r"^mlp1\.0\.": "model.multi_modal_projector.layer_norm.",
    r"^mlp1\.1\.": "model.multi_modal_projector.linear_1.",
    r"^mlp1\.3\.": "model.multi_modal_projector.linear_2.",
    r"^vision_model\.": "model.vision_tower.",
    r"\.class_embedding$": ".cls_token",
    r"\.position_embedding$": ".position_embeddings",
    r"\.patch_embedding\.": ".patch_embeddings.projection.",
    r"\.encoder\.layers\.": ".encoder.layer.",
    r"\.attn\.proj\.": ".attention.projection_layer.",
    r"\.attn\.": ".attention.",
    r"\.norm1\.": ".layernorm_before.",
    r"\.norm2\.": ".layernorm_after.",
    r"\.ls(\d)$": r".lambda_\1",
}


def is_original(config: Config) -> bool:
    return config.get("model_type") == "internvl_chat"


def convert_config(config: Config, tokenizer: Any) -> Any:
    tower, text = config["vision_config"], config["llm_config"]
    if (kind := text.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise CannotCompare(f"transformers lacks its language model, {kind}")
    if (version := config.get("ps_version")) != "v2":
        raise CannotCompare(f"transformers lacks InternVL's ps_version {version}")
    text_config = transformers.AutoConfig.for_model(**text)
    return transformers.InternVLConfig(
        text_config=text_config,
        vision_config={key: tower[key] for key in _SAME_IN_TOWER if key in tower}
        | {
            "attention_bias": tower["qkv_bias"],
            "use_qk_norm": tower["qk_normalization"],
        },
        image_token_id=tokenizer.convert_tokens_to_ids(IMAGE_TOKEN),
        image_seq_length=_tokens_per_tile(config),
        downsample_ratio=config["downsample_ratio"],
        vision_feature_layer=config["select_layer"],
        tie_word_embeddings=text_config.tie_word_embeddings,
    )


def convert_weights(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    converted = {}
    for name, weight in weights.items():
        name = unwrapped(name)
        for old, new in _NAMES.items():
            name = re.sub(old, new, name)
        if ".attention.qkv." not in name:
            converted[name] = weight
            continue
        size = len(weight) // 3
        for index, part in enumerate(("q_proj", "k_proj", "v_proj")):
            converted[name.replace("qkv", part)] = weight[index * size :][:size]
    return converted


def make_processor(config: Config, tokenizer: Any) -> Any:
    """`config` includes --mm-processor-kwargs, whose names are those of its keys."""
    tile = config["vision_config"]["image_size"]
    most = config["max_dynamic_patch"] if config["dynamic_image_size"] else 1
    if most > 1 and not config["use_thumbnail"]:
        raise CannotCompare("transformers cannot tile an image without a thumbnail")
    for role, token in _TOKENS.items():
        setattr(tokenizer, role, token)
        setattr(tokenizer, f"{role}_id", tokenizer.convert_tokens_to_ids(token))
    return transformers.InternVLProcessor(
        # The original resizes with Pillow, whose rounding differs from torchvision's.
        image_processor=transformers.GotOcr2ImageProcessorPil(
            size={"height": tile, "width": tile},
            min_patches=min(config["min_dynamic_patch"], most),
            max_patches=most,
            image_mean=IMAGENET_DEFAULT_MEAN,
            image_std=IMAGENET_DEFAULT_STD,
        ),
        video_processor=transformers.InternVLVideoProcessor(),
        tokenizer=tokenizer,
        image_seq_length=_tokens_per_tile(config),
    )


def _tokens_per_tile(config: Config) -> int:
    tower = config["vision_config"]
    side = tower["image_size"] // tower["patch_size"] * config["downsample_ratio"]
    return int(side**2)
