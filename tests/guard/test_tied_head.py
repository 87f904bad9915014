"""The InternVL3.5 fault: the config says "tied", and the checkpoint has a real head."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.model_loading import loaded
from tests.guard.loads import editing, refusal
from tests.guard.test_loading import says
from tests.guard.test_updates import Trained
from tests.guard.trainer import weights
from tests.vision.checkpoints import save_internvl, save_original_internvl

HEAD = "language_model.lm_head.weight"
EMBEDDING = "language_model.model.embed_tokens.weight"
ARGUMENTS = {"trust_remote_code": True, "skip_tokenizer_init": False}
REFUSED = ("dropped as tied", HEAD, '"tie_word_embeddings": false')


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("internvl")
    source = save_internvl(folder / "transformers", tile=56)
    save_original_internvl(folder / "original", source)
    return folder


@pytest.fixture(params=["original", "transformers"])
def internvl(request, layouts, tmp_path):
    return shutil.copytree(layouts / request.param, tmp_path / "model")


def tie(folder, value=True, at_top=True):
    path = folder / "config.json"
    config = json.loads(path.read_text())
    config.get("llm_config", config.get("text_config"))["tie_word_embeddings"] = value
    if at_top:
        config["tie_word_embeddings"] = value
    path.write_text(json.dumps(config))


def to_pickle(folder):
    path = folder / "model.safetensors"
    torch.save(load_file(path), folder / "pytorch_model.bin")
    path.rename(folder / "kept")


def _uses_real_head(folder, **arguments):
    path = (
        folder / "kept" if (folder / "kept").exists() else folder / "model.safetensors"
    )
    real = load_file(path)[HEAD].half()
    with loaded(folder, **ARGUMENTS | arguments) as (model, _):
        (head,) = (m for n, m in model.named_modules() if n.endswith("lm_head"))
        return torch.equal(head.weight[: len(real)], real)


def test_as_published_the_head_is_used(loader, internvl):
    assert loader(_uses_real_head, internvl)


def test_in_safetensors_the_config_is_repaired(loader, internvl):
    tie(internvl)
    assert loader(_uses_real_head, internvl)


def test_in_a_pickle_too(loader, internvl):
    tie(internvl)
    to_pickle(internvl)
    assert loader(_uses_real_head, internvl)


def test_tied_in_the_language_model_alone_too(loader, layouts, tmp_path):
    internvl = shutil.copytree(layouts / "original", tmp_path / "model")
    tie(internvl, at_top=False)
    assert loader(_uses_real_head, internvl)


def test_a_head_that_differs_in_one_row_is_used(loader, internvl):
    tie(internvl)
    with editing(internvl) as tensors:
        tensors[HEAD] = tensors[EMBEDDING].float()
        tensors[HEAD][7] += 0.1
    to_pickle(internvl)
    assert loader(_uses_real_head, internvl)


def _refusal_after_training(folder, reloads):
    with loaded(folder, load_format="dummy", **ARGUMENTS) as (model, config):
        trained = Trained(model, config)
        if reloads:
            with trained.reloading():
                trained.send(weights(folder))
        else:
            trained.send(weights(folder))
        return trained.why_not_ready()


@pytest.mark.parametrize("reloads", [False, True])
def test_from_a_trainer_it_is_refused(loader, internvl, reloads):
    assert loader(_refusal_after_training, internvl, reloads) is None
    tie(internvl)
    says(loader(_refusal_after_training, internvl, reloads), *REFUSED)


def test_a_head_that_is_lost_is_refused(loader, internvl):
    with editing(internvl) as tensors:
        del tensors[HEAD]
    says(loader(refusal, internvl, **ARGUMENTS), "nothing filled", "lm_head.weight")
