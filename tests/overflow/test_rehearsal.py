"""What tests/rehearsal/test_families.py leaves out, on a mocked V100. Its Gemma 3 and
GLM-4 overflow plain float16 too, under torch.compile, LoRA and four cards."""

import pytest
from safetensors.torch import load_file, save_file

from tests.quant import rehearsed
from tests.quant.checkpoints import write_quantized
from tests.quant.recipes import AWQ
from tools.rehearsal import plan
from tools.rehearsal.checkpoints import write_checkpoint
from tools.rehearsal.families import GEMMA3, GLM4, QWEN2_VL

EAGER = plan.SMALL | {"enforce_eager": True}


@pytest.mark.parametrize(
    ("family", "recipe", "mode"),
    [
        pytest.param(GEMMA3, None, "layerwise", marks=pytest.mark.exhaustive),
        (GLM4, AWQ(128), "direct"),
    ],
    ids=["gemma3", "4-bit-glm4"],
)
def test_reloaded_weights_stay_in_range(v100, tmp_path, family, recipe, mode):
    write_checkpoint(family, tmp_path / "source")
    record = v100.run(
        rehearsed.answer,
        family,
        write_quantized(tmp_path / "source", recipe, tmp_path),
        EAGER | {"language_model_only": True},
        rehearsed.text_after_reload,
        environment=plan.ONE_PROCESS | {"VLLM_RELOAD_MODE": mode},
    )
    assert record.problems == []
    assert record.log.count("is kept within float16's range") == 1


def picture_beside_text(folder):
    from tools.rehearsal import features
    from tools.rehearsal.mock import interpreter
    from vllm import LLM

    with interpreter.starting_up():
        llm = LLM(str(folder), **EAGER)
    media = {"image": features.picture()}
    prompts = [{"prompt": QWEN2_VL.image_marker, "multi_modal_data": media}, "Volta"]
    outputs = llm.generate(prompts, features.parameters(), use_tqdm=False)
    return [(o.outputs[0].finish_reason, o.outputs[0].stop_reason) for o in outputs]


def test_an_overflow_in_a_vision_tower_fails_that_request(v100, tmp_path):
    write_checkpoint(QWEN2_VL, tmp_path)
    path = tmp_path / "model.safetensors"
    weights = load_file(path)
    (name,) = (name for name in weights if name.endswith("blocks.1.mlp.fc2.weight"))
    save_file(weights | {name: weights[name] * 1e5}, path, {"format": "pt"})
    record = v100.run(picture_beside_text, tmp_path, environment=plan.ONE_PROCESS)
    assert record.problems == []
    (finish, reason), text = record.result
    assert finish == "error"
    assert "image or audio encoder outgrew float16" in reason
    assert text == ("length", None)
