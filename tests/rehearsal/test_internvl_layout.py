"""InternVL3.5 in its original layout, which has model code of its own in vLLM.

This shows that it starts and answers on a V100. tests/vision checks its numbers.
"""

import json
import math
import tempfile
from pathlib import Path

import pytest

from tools.rehearsal import families, plan

CONFIG = {
    "architectures": ["InternVLChatModel"],
    "model_type": "internvl_chat",
    "auto_map": {"AutoConfig": "configuration.InternVLChatConfig"},
    "dtype": "bfloat16",
    "llm_config": {**families.QWEN3.config, "architectures": ["Qwen3ForCausalLM"]},
    "vision_config": {
        "hidden_size": 2 * 64,
        "num_attention_heads": 2,
        "num_hidden_layers": 2,
        "intermediate_size": 128,
        "hidden_act": "gelu",
        "image_size": 112,
        "patch_size": 14,
        "initializer_factor": 1.0,
        "layer_norm_eps": 1e-6,
        "norm_type": "layer_norm",
        "qk_normalization": False,
        "qkv_bias": True,
    },
    "downsample_ratio": 0.5,
    "dynamic_image_size": True,
    "force_image_size": 112,
    "min_dynamic_patch": 1,
    "max_dynamic_patch": 1,
    "ps_version": "v2",
    "select_layer": -1,
    "use_thumbnail": True,
}


def answer_about_a_picture():
    from tests.vision.checkpoints import INTERNVL_CONFIGURATION
    from tools.rehearsal import features
    from tools.rehearsal.tokenizer import make_tokenizer
    from vllm import LLM

    folder = Path(tempfile.mkdtemp())
    (folder / "configuration.py").write_text(INTERNVL_CONFIGURATION)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    make_tokenizer().save_pretrained(folder)
    llm = LLM(
        str(folder),
        trust_remote_code=True,
        load_format="dummy",
        enforce_eager=True,
        **plan.SMALL,
    )
    request = {"prompt": "<image>", "multi_modal_data": {"image": features.picture()}}
    (output,) = llm.generate(request, features.parameters())
    return output.outputs[0].cumulative_logprob


@pytest.mark.exhaustive
def test_it_answers_through_our_kernels(v100):
    record = v100.run(answer_about_a_picture, environment=plan.ONE_PROCESS)
    assert record.problems == []
    assert math.isfinite(record.result)
    ours = {"longtail::paged_attention", "longtail::varlen_attention"}
    assert {op for op in record.names("op") if "attention" in op} == ours
