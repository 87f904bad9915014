"""The publisher's names for tensors that transformers saves under other names.

Upstream's loaders know only the first. Each function leaves those as they are.
"""

import re

_DORYS_PARTS = {
    "self_attn": (0, "mixer"),
    "lambda_1": (0, "attn_alpha"),
    "mlp": (1, "mixer"),
    "lambda_2": (1, "mlp_alpha"),
}
_WHISPER = "mm_whisper_embeddings.whisper_encoder"
_VOXTRAL = {
    r"^language_model\.": "",
    r"^multi_modal_projector\.linear_1\.": "audio_language_projection.0.",
    r"^multi_modal_projector\.linear_2\.": "audio_language_projection.2.",
    # Only under this name do the keys get the bias of zeros that the fused layer needs.
    r"^audio_tower\.(layers\.\d+)\.self_attn\.k_proj\.": (
        rf"{_WHISPER}.transformer.\1.attention.wk."
    ),
    r"^audio_tower\.(layers\.\d+)\.fc": rf"{_WHISPER}.\1.mlp.fc",
    r"^audio_tower\.": f"{_WHISPER}.",
}


def cohere_asr(name: str) -> str:
    return name.removeprefix("model.")


def cosmos3_edge(name: str) -> str:
    """Transformers gives the tower's MLPs the names of the language model's."""
    if not name.startswith("model.visual."):
        return name
    return name.replace(".up_proj.", ".fc1.").replace(".down_proj.", ".fc2.")


def dory(name: str) -> str:
    """Transformers joins each pair of layers, and does not part them when it saves."""

    def parted(match: re.Match[str]) -> str:
        offset, part = _DORYS_PARTS[match[2]]
        return f"layers.{2 * int(match[1]) + offset}.{part}"

    return re.sub(rf"layers\.(\d+)\.({'|'.join(_DORYS_PARTS)})\b", parted, name)


def qianfan_ocr(name: str) -> str:
    """Transformers gives the language model's layers the prefix of the tower's."""
    return name.replace("language_model.model.encoder.", "language_model.model.")


def voxtral(name: str) -> str:
    for saved, published in _VOXTRAL.items():
        name = re.sub(saved, published, name)
    return name


def voxtral_text(name: str) -> str | None:
    """None for a tensor that only sound needs."""
    name = voxtral(name)
    return None if "whisper_encoder." in name or "audio_language_" in name else name
