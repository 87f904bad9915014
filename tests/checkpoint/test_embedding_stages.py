"""Pipelines that sentence-transformers writes: its vectors, or a refusal."""

import os
import shutil

import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.checkpoint.engines import model_config, on_engine, start
from tools.rehearsal.tokenizer import VOCABULARY_SIZE, make_tokenizer

SIZE = 128
TEXT = "a tuned encoder"


@pytest.fixture
def save(tmp_path):
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=VOCABULARY_SIZE,
        hidden_size=SIZE,
        intermediate_size=SIZE,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.1,
    )
    transformers.BertModel(config).save_pretrained(tmp_path / "encoder")
    make_tokenizer().save_pretrained(tmp_path / "encoder")

    def save(*stages, **settings):
        encoder = modules.Transformer(str(tmp_path / "encoder"))
        model = SentenceTransformer(modules=[encoder, *stages], **settings)
        model.save(str(tmp_path / "model"), create_model_card=False)
        return tmp_path / "model", model

    return save


def pooling(mode="mean"):
    return modules.Pooling(SIZE, mode)


def vector(llm):
    return torch.tensor(llm.embed(TEXT)[0].outputs.embedding)


def test_the_stages_that_the_engine_has_give_the_same_vector(warm_cpu, save):
    dense = (
        modules.Dense(SIZE, 64),
        modules.Dropout(),
        modules.Dense(64, 32, bias=False),
    )
    folder, model = save(pooling(), *dense, modules.Normalize())
    with warm_cpu.fork() as fork:
        fork.call(start, folder, skip_tokenizer_init=False, max_num_batched_tokens=32)
        found = fork.call(on_engine, vector)
    assert (found - model.encode(TEXT, convert_to_tensor=True)).norm() < 0.01


@pytest.mark.parametrize(
    ("stages", "said"),
    [
        ([pooling("max")], r"1_Pooling/config\.json: .*'max'"),
        ([pooling("mean_sqrt_len_tokens")], "mean_sqrt_len_tokens"),
        ([pooling(("cls", "mean"))], "'cls', 'mean'"),
        ([pooling(), modules.LayerNorm(SIZE)], r"modules\.json: .*LayerNorm"),
        ([pooling(), modules.Normalize(), modules.Dense(SIZE, 8)], "in that order"),
        (
            [pooling(), modules.Dense(SIZE, SIZE, use_residual=True)],
            "more than a dense",
        ),
        (
            [pooling(), modules.Dense(SIZE, 8, activation_function=torch.nn.Mish())],
            "Mish",
        ),
    ],
)
def test_another_stage_is_refused(loader, save, stages, said):
    with pytest.raises(ValueError, match=said):
        loader(model_config, save(*stages)[0])


@pytest.mark.parametrize(
    ("path", "damage"),
    [
        ("1_Pooling", shutil.rmtree),
        ("2_Dense", shutil.rmtree),
        ("2_Dense/model.safetensors", os.remove),
        ("2_Dense/model.safetensors", lambda path: os.truncate(path, 200)),
    ],
)
def test_a_lost_stage_is_named(loader, save, path, damage):
    folder, _ = save(pooling(), modules.Dense(SIZE, 8))
    damage(folder / path)
    with pytest.raises(ValueError, match=f"{path}.*is missing"):
        loader(model_config, folder)


def pooling_type(folder, **arguments):
    return model_config(folder, **arguments).pooler_config.seq_pooling_type


@pytest.mark.parametrize(
    ("key", "settings"),
    [
        (
            "default_prompt_name",
            {"prompts": {"q": "query: "}, "default_prompt_name": "q"},
        ),
        ("truncate_dim", {"truncate_dim": 16}),
    ],
)
def test_what_the_client_has_to_do_is_said(loader, save, key, settings):
    folder, _ = save(pooling(), **settings)
    with pytest.raises(ValueError, match=f"has a {key}"):
        loader(pooling_type, folder)
    assert loader(pooling_type, folder, hf_overrides={key: None}) == "MEAN"
