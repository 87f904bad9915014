"""Give upstream's code the config fields that transformers renames or leaves out.

That code reads the config of the publisher's remote code. A model that transformers
has loaded or saved has transformers' config instead, and would stop start-up.
"""

from collections.abc import Callable
from typing import Any

from transformers import PreTrainedConfig


def _add(config: Any, **fields: Any) -> None:
    for name, value in fields.items():
        if not hasattr(config, name):
            setattr(config, name, value)


def _ergo(config: Any) -> None:
    """Upstream's own class reads this one, and would take its defaults for these."""
    if window := vars(config).get("sliding_window"):
        config.local_attention_window = window
    rope = getattr(config, "rope_parameters", None) or {}
    if theta := (rope.get("sliding_attention") or {}).get("rope_theta"):
        config.rope_theta = theta


def _molmo2(config: Any) -> None:
    tower, adapter = config.vision_config, config.adapter_config
    published_tower = PreTrainedConfig()
    _add(
        published_tower,
        image_default_input_size=tower.image_size,
        image_patch_size=tower.patch_size,
        image_num_pos=tower.num_position_embeddings,
    )
    _add(published_tower, **tower.to_dict())
    _add(config, vit_config=published_tower)
    _add(adapter, vit_layers=adapter.vision_feature_layer, pooling_attention_mask=True)
    text = config.text_config
    _add(text, use_qk_norm=True, rope_theta=text.rope_parameters["rope_theta"])


def _step3p7(config: Any) -> None:
    tower = config.vision_config
    _add(
        tower,
        width=tower.hidden_size,
        layers=tower.num_hidden_layers,
        heads=tower.num_attention_heads,
        ls_init_value=tower.layer_scale_init_value,
        # The rest are choices that transformers' code has built in.
        output_dim=None,
        use_abs_posemb=True,
        use_cls_token=False,
        use_rope2d=True,
        use_ln_pre=True,
        use_ln_post=False,
    )
    text = config.text_config
    text.architectures = text.architectures or ["Step3p5ForCausalLM"]
    _add(
        text,
        need_fp32_gate=True,
        norm_expert_weight=True,
        use_moe_router_bias=True,
        use_head_wise_attn_gate=True,
    )


def _voxtral(config: Any) -> None:
    tower, text = config.audio_config, config.text_config
    text.architectures = text.architectures or ["LlamaForCausalLM"]
    _add(
        tower,
        downsample_factor=tower.intermediate_size // tower.hidden_size,
        # Whisper's spectrogram.
        sampling_rate=16000,
        window_size=400,
        hop_length=160,
        global_log_mel_max=None,
    )


def _refuse_ernie(config: Any) -> None:
    """Its processor differs too, and the transformers back end would send an image's
    tokens to the experts for text."""
    if not hasattr(config, "pixel_hidden_size"):
        raise ValueError(
            f"{config.name_or_path}: config.json has the layout that transformers "
            "saves, and vLLM runs Ernie 4.5 VL only in the publisher's. Serve a "
            "checkpoint in that layout, with --trust-remote-code."
        )


_COMPLETIONS: dict[str, Callable[[Any], None]] = {
    "ErgoConfig": _ergo,
    "Ernie4_5_VLMoeConfig": _refuse_ernie,
    "Molmo2Config": _molmo2,
    "Step3p7Config": _step3p7,
    "VoxtralConfig": _voxtral,
}


def add_publishers_fields(config: PreTrainedConfig) -> None:
    kind = type(config)
    # Remote code has classes of the same names.
    is_known = kind.__module__.startswith(("transformers.models.", "vllm."))
    if is_known and kind.__name__ in _COMPLETIONS:
        _COMPLETIONS[kind.__name__](config)
