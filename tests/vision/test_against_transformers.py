"""Vision models on the cpu engine, against transformers in fp32: text, chat and an
image, with the same tokens and log-probabilities."""

import pytest

from tests.support.servers import SMALL_VISION_MODEL
from tests.verify.models import ONE_TILE, OUR_ATTENTION
from tests.verify.recordings import judge, record
from tests.vision import checkpoints
from vllm.longtail.verify.prompts import NEW_TOKENS

pytestmark = pytest.mark.engine

FLOAT32 = ("--dtype=float32",)
OUR_KERNEL = (*OUR_ATTENTION, "--mm-encoder-attn-backend=VOLTA")
PRECISIONS = pytest.mark.parametrize(
    "flags",
    [pytest.param(FLOAT32, marks=pytest.mark.exhaustive), OUR_KERNEL],
    ids=["float32", "float16-our-kernel"],
)
# The picture as InternVL sees it: two tiles and a thumbnail.
INTERNVL_TOKENS = 3 * 256


def check(model, flags, *others, tolerance, layers=(checkpoints.LAYERS,) * 2, **faults):
    found = record(model, *flags, *others, **faults)
    verdict = judge(found.transcript, 1e-4 if flags == FLOAT32 else tolerance)
    print(verdict.reason, found.launches)
    assert verdict.status == "pass", verdict.reason
    assert not any("does not use" in note for note in verdict.notes)
    assert {"text", "chat", "image"} <= {each.prompt for each in verdict.differences}
    if flags == OUR_KERNEL:
        in_tower, in_decoder = layers
        assert found.launches["tower"] == in_tower
        assert found.launches["prefill_attention"] >= in_decoder
        assert found.launches["decode_attention"] >= (NEW_TOKENS - 1) * in_decoder
    else:
        assert not any(found.launches.values())
    return found


def image_answer(found):
    return next(each for each in found.transcript.answers if each.name == "image")


@pytest.fixture(scope="module")
def internvl(tmp_path_factory):
    return checkpoints.save_internvl(tmp_path_factory.mktemp("internvl"))


@pytest.mark.exhaustive
@PRECISIONS
def test_internvl(internvl, flags):
    found = check(internvl, flags, tolerance=0.003)
    assert len(image_answer(found).prompt) > INTERNVL_TOKENS


@PRECISIONS
def test_internvl_in_its_original_layout(internvl, flags, tmp_path):
    model = checkpoints.save_original_internvl(tmp_path, internvl)
    faults = ["mirrored_patches"]
    found = check(model, flags, "--trust-remote-code", tolerance=0.003, faults=faults)
    assert len(image_answer(found).prompt) > INTERNVL_TOKENS
    # The checkpoint that it came from is a reference that needs no conversion.
    assert judge(found.transcript, 0.003, reference=internvl).status == "pass"
    # Random weights attend little to an image, yet enough to show a fault in the tower.
    verdict = judge(found.planted["mirrored_patches"], 0.003)
    print(verdict.reason)
    assert verdict.stage == "model"
    assert "text agrees" in verdict.reason


@pytest.mark.exhaustive
def test_the_tower_of_internvl_38b(tmp_path):
    source = checkpoints.save_internvl(tmp_path / "hf", checkpoints.LARGE_TOWER, 112)
    model = checkpoints.save_original_internvl(tmp_path / "original", source)
    check(model, OUR_KERNEL, "--trust-remote-code", tolerance=0.003)


@PRECISIONS
def test_qwen2_vl(flags, tmp_path):
    check(checkpoints.save_qwen2_vl(tmp_path), flags, tolerance=0.003)


@pytest.mark.exhaustive
@PRECISIONS
def test_smolvlm_with_its_real_weights(flags):
    short = "--max-model-len=112"
    check(SMALL_VISION_MODEL, flags, ONE_TILE, short, tolerance=0.03, layers=(12, 30))
