import json

import pytest
import torch
from PIL import Image

from tests.checkpoint.engines import model_config
from tests.checkpoint.exports import edit, put, read, take
from vllm.longtail.checkpoint.config_hooks import front_end_repairs, stored_tensors
from vllm.longtail.checkpoint.configs import repair_configs
from vllm.longtail.checkpoint.folder import Folder
from vllm.transformers_utils.processor import get_processor

PLAIN = {"rope_type": "default", "rope_theta": 1e6}
FACTOR = {"factor": 4.0, "original_max_position_embeddings": 64}
YARN, OLD_YARN = {"rope_type": "yarn", **FACTOR}, {"type": "yarn", **FACTOR}


def rope(folder, **arguments):
    return model_config(folder, **arguments).hf_text_config.rope_parameters


def has(found, wanted):
    return {key: found.get(key) for key in wanted} == wanted


@pytest.fixture
def rope_of(loader):
    return lambda folder, **arguments: loader(rope, folder, **arguments)


@pytest.fixture
def folder(copy_of):
    edit(folder := copy_of(), rope_parameters=PLAIN)
    return folder


def set_by_a_function(config):
    config.rope_parameters = dict(YARN)
    return config


@pytest.mark.parametrize("scaling", [YARN, OLD_YARN])
def test_scaling_added_to_a_newer_config_keeps_its_base(rope_of, folder, scaling):
    edit(folder, rope_scaling=scaling)
    assert has(rope_of(folder), PLAIN | YARN)


@pytest.mark.parametrize(
    "overrides",
    [{"rope_scaling": OLD_YARN}, {"rope_parameters": YARN}, set_by_a_function],
)
def test_an_override_keeps_the_base(rope_of, folder, overrides):
    assert has(rope_of(folder, hf_overrides=overrides), PLAIN | YARN)


def test_an_override_that_removes_the_scaling_keeps_the_base(rope_of, folder):
    edit(folder, rope_parameters=PLAIN | YARN)
    assert rope_of(folder, hf_overrides={"rope_scaling": None}) == PLAIN


def test_an_override_of_the_base_is_taken(rope_of, folder):
    assert rope_of(folder, hf_overrides={"rope_theta": 5e6})["rope_theta"] == 5e6


@pytest.mark.parametrize("where", ["file", "override", "nested override"])
def test_scaling_reaches_a_vision_models_text(rope_of, copy_of, where):
    before = rope_of(folder := copy_of("qwen2_vl"))
    overrides = {"rope_scaling": OLD_YARN}
    if where == "file":
        edit(folder, **overrides)
        overrides = {}
    elif where == "nested override":
        overrides = {"text_config": overrides}
    kept = {key: before[key] for key in ("rope_theta", "mrope_section")}
    assert has(rope_of(folder, hf_overrides=overrides), kept | YARN)


def test_gemma_3_scales_only_its_full_layers(rope_of, copy_of):
    before = rope_of(folder := copy_of("gemma3"))
    linear = {"rope_type": "linear", "factor": 2.0}
    after = rope_of(folder, hf_overrides={"rope_scaling": linear})
    assert after == before | {"full_attention": before["full_attention"] | linear}


def test_what_transformers_4_adds_changes_nothing(rope_of, folder):
    edit(folder, rope_parameters=PLAIN | YARN, rope_theta=1e4, rope_scaling=None)
    assert has(rope_of(folder), PLAIN | YARN)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"rope_theta": 5e6}, "rope_theta 5000000"),
        (
            {"rope_parameters": PLAIN | YARN, "rope_scaling": YARN | {"factor": 8}},
            "one sc",
        ),
    ],
)
def test_two_settings_that_disagree_are_refused(folder, fields, named):
    edit(folder, **fields)
    with pytest.raises(ValueError, match=f"config.json: has {named}"):
        repair_configs(Folder(folder))


def repairs(folder):
    return repair_configs(Folder(folder), stored_tensors(str(folder), None))


def test_a_config_over_quantized_weights_stays(folder):
    edit(folder, quantization_config={"quant_method": "fp8"})
    tensors = take(folder)
    put(folder, tensors | {"model.layers.0.self_attn.k_scale": torch.ones(1)})
    assert not repairs(folder)


def test_a_padded_embedding_is_no_contradiction(folder):
    edit(folder, vocab_size=300, pad_vocab_size_multiple=64)
    assert not repairs(folder)


def rust_would_miss(folder):
    return list(map(str, front_end_repairs(model_config(folder), None)))


def test_a_repaired_config_is_kept_from_the_rust_front_end(loader, folder):
    assert not loader(rust_would_miss, folder)
    edit(folder, rope_scaling=YARN)
    assert "rope_scaling" in loader(rust_would_miss, folder)[0]


def generation_settings(folder):
    return model_config(folder).try_get_generation_config()


def test_a_generation_config_is_read_however_it_was_saved(loader, folder):
    (folder / "generation_config.json").write_text(
        '{"eos_token_id": [2, 7],}', "utf-16"
    )
    assert loader(generation_settings, folder)["eos_token_id"] == [2, 7]


def test_a_damaged_generation_config_is_named(loader, folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, ')
    with pytest.raises(ValueError, match=r"generation_config\.json: is cut short"):
        loader(generation_settings, folder)


def pixels(folder):
    image = Image.radial_gradient("L").convert("RGB").resize((900, 600))
    return get_processor(str(folder)).image_processor(images=[image]).pixel_values


@pytest.mark.parametrize("fault", ["withdrawn class", "limits in size"])
def test_an_older_processor_gives_the_same_pixels(sound, copy_of, fault):
    folder = copy_of("qwen2_vl")
    images = read(folder, "processor_config.json")["image_processor"]
    if fault == "withdrawn class":
        edit(folder, model_type="qwen2_5_vl")
        images["image_processor_type"] = "Qwen2_5_VLImageProcessor"
    else:
        size = images["size"]
        images["size"] = {
            "min_pixels": size["shortest_edge"],
            "max_pixels": size["longest_edge"],
        }
    (folder / "processor_config.json").unlink()
    images["processor_class"] = "Qwen2VLProcessor"
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    assert torch.equal(
        *(torch.as_tensor(pixels(f)) for f in (folder, sound("qwen2_vl")))
    )


def test_a_missing_processor_is_named(copy_of):
    ((folder := copy_of("qwen2_vl")) / "processor_config.json").unlink()
    with pytest.raises(
        ValueError, match=r"processor_config\.json.*language-model-only"
    ):
        get_processor(str(folder))
