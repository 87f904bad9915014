"""Which servers tell their clients to leave tokenizing to them."""

from types import SimpleNamespace

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from tests.tokenizer.checkpoints import CONFIG, chat_model, damaged_model, edit, write
from vllm.longtail.tokenizer.info_route import add_info_route
from vllm.tokenizers import get_tokenizer


def info(folder, model=None):
    config = SimpleNamespace(
        model=str(model or folder),
        tokenizer=str(folder),
        tokenizer_mode="auto",
        tokenizer_revision=None,
        runner_type="generate",
        trust_remote_code=False,
        hf_config=None,
    )
    renderer = SimpleNamespace(tokenizer=get_tokenizer(str(folder)))
    app = FastAPI()
    app.state.engine_client = SimpleNamespace(model_config=config, renderer=renderer)
    app.state.args = SimpleNamespace(enable_tokenizer_info_endpoint=False)
    add_info_route(app)
    response = TestClient(app).get("/tokenizer_info")
    return response.json() if response.is_success else None


@pytest.mark.parametrize(
    "save",
    [damaged_model, lambda folder: chat_model(folder, tokenizer_class="GPT2Tokenizer")],
)
def test_a_repaired_tokenizer_is_offered_without_its_template(tmp_path, save):
    save(tmp_path)
    found = info(tmp_path)
    assert found.keys() == {"tokenizer_class", "bos_token", "eos_token", "pad_token"}
    assert (found["bos_token"], found["eos_token"]) == ("<|start|>", "<|end|>")


def test_one_whose_ids_are_right_is_offered_only_for_another_model(tmp_path):
    chat_model(tmp_path)
    with edit(tmp_path / CONFIG) as config:
        template = {"chat_template": config.pop("chat_template")}
    write(tmp_path / "chat_template.json", template)
    assert info(tmp_path) is None
    assert info(tmp_path, model="/models/other")["eos_token"] == "<|end|>"
