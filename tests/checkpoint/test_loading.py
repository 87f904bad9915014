"""A repaired folder gives the very parameters of the sound one."""

import functools

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.checkpoint import exports
from tests.checkpoint.engines import PROMPT, weights_and_log
from tests.checkpoint.exports import EMBEDDING, HEAD, REPAIRED, put, take
from tests.guard.loads import refusal
from vllm.longtail.tokenizer.fix import write_fixed_copy
from vllm.longtail.verify.reference import Reference
from vllm.longtail.verify.transcript import Checkpoint

each_repair = pytest.mark.parametrize(
    ("kind", "change", "said"), REPAIRED.values(), ids=REPAIRED
)


@pytest.fixture(scope="module")
def truth(loader, sound):
    return functools.cache(lambda kind: loader(weights_and_log, sound(kind)))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@each_repair
def test_the_engine_repairs(loader, truth, copy_of, kind, change, said):
    change(folder := copy_of(kind))
    before = contents(folder)
    weights, logits, log = loader(weights_and_log, folder)
    assert sorted(weights.values()) == sorted(truth(kind)[0].values())
    assert torch.equal(logits, truth(kind)[1])
    assert sum(said in line for line in log) == 1, log
    assert contents(folder) == before


@each_repair
def test_verify_reads_the_same_model(sound, copy_of, kind, change, said):
    change(folder := copy_of(kind))
    models = (
        Reference(Checkpoint(str(folder)))._model,
        exports.in_transformers(sound(kind)),
    )
    with torch.no_grad():
        found, wanted = (m(input_ids=torch.tensor([PROMPT])).logits for m in models)
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "name",
    ["stale index", "earlier run", "stale bitsandbytes", "vocab_size", "PowerShell"],
)
def test_a_fixed_copy_loads_in_stock_transformers(sound, copy_of, tmp_path, name):
    kind, change, said = REPAIRED[name]
    change(folder := copy_of(kind))
    report = write_fixed_copy(folder, tmp_path / "fixed", trust_remote_code=False)
    assert said in "; ".join(map(str, report.repairs))
    found, wanted = map(exports.in_transformers, (tmp_path / "fixed", sound(kind)))
    torch.testing.assert_close(found.state_dict(), wanted.state_dict())


@pytest.mark.parametrize("kind", ["qwen3", "tied", "qwen2_vl"])
def test_a_sound_checkpoint_is_not_repaired(truth, kind):
    assert not [line for line in truth(kind)[2] if "Repaired" in line]


@pytest.mark.parametrize("kind", ["gemma2", "cohere"])
def test_a_model_with_no_head_in_its_code_uses_the_trained_one(truth, sound, kind):
    model = exports.in_transformers(sound(kind))
    logits = model.lm_head(torch.linspace(-1, 1, model.config.hidden_size))
    assert torch.corrcoef(torch.stack([logits, truth(kind)[1]]))[0, 1] > 0.999


@pytest.mark.parametrize("kind", ["qwen3", "gemma2"])
def test_a_copy_of_the_embedding_takes_no_memory(loader, truth, copy_of, kind):
    tensors = take(folder := copy_of(kind))
    put(folder, tensors | {HEAD: tensors[EMBEDDING]}, "pytorch_model.bin")
    exports.edit(folder, tie_word_embeddings=True)
    assert len(loader(weights_and_log, folder)[0]) == len(truth(kind)[0]) - 1


def test_gemma_3_as_transformers_saves_it_equals_the_published_names(
    loader, truth, copy_of
):
    published = r"^vision_tower\.(vision_model\.)?", "vision_tower.vision_model."
    exports.rename(*published, folder := copy_of("gemma3"))
    assert loader(weights_and_log, folder)[0] == truth("gemma3")[0]


def test_two_runs_with_no_index_are_refused(loader, copy_of):
    exports.second_set("model (1).safetensors", folder := copy_of())
    message = loader(refusal, folder)
    assert "more than one file" in message and "model (1).safetensors" in message


def test_two_equal_copies_are_one(loader, truth, copy_of):
    folder = copy_of()
    put(folder, load_file(folder / exports.WEIGHTS), "model (1).safetensors")
    assert loader(weights_and_log, folder)[0] == truth("qwen3")[0]


def test_a_shard_that_the_model_needs_is_named(loader, copy_of):
    *_, last = exports.shard(folder := copy_of())
    (folder / last).unlink()
    (folder / "model.safetensors.index.json").unlink()
    assert f"missing (1):\n    {last}" in loader(refusal, folder)


@pytest.mark.parametrize("fault", ["lost", "reshaped"])
def test_a_renaming_has_to_fill_every_parameter(loader, copy_of, fault):
    tensors = take(folder := copy_of())
    weight = tensors.pop(f"{exports.DOWN}.weight")
    if fault == "reshaped":
        tensors[f"{exports.DOWN}.weight"] = weight[1:]
    put(folder, {f"_orig_mod.{name}": each for name, each in tensors.items()})
    assert exports.DOWN in loader(refusal, folder)


def test_a_lost_tower_names_the_flag_that_does_without(loader, copy_of):
    tensors = take(folder := copy_of("qwen2_vl"))
    put(folder, {name: each for name, each in tensors.items() if "visual" not in name})
    assert "--language-model-only" in loader(refusal, folder)
    assert loader(refusal, folder, language_model_only=True) is None


def train_one_step(source, output):
    """With new tokens. Returns each trainer's logits for one hidden state."""
    import datasets
    import trl

    logits = {}
    for settings, trainer in (
        (transformers.TrainingArguments, transformers.Trainer),
        (trl.SFTConfig, trl.SFTTrainer),
    ):
        model, folder = exports.in_transformers(source), output / trainer.__name__
        model.resize_token_embeddings(384)
        rows = [{"input_ids": PROMPT, "labels": PROMPT}]
        trainer(
            model,
            args=settings(str(folder), max_steps=1, use_cpu=True, bf16=False),
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=transformers.AutoTokenizer.from_pretrained(source),
        ).train()
        state = torch.linspace(-1, 1, model.config.hidden_size)
        logits[folder / "checkpoint-1"] = model.lm_head(state).detach()
    return logits


def test_trainers_checkpoints_with_their_optimizers_state(
    warm_cpu, loader, sound, tmp_path
):
    # Importing TRL silences vLLM's log, for this process and its children.
    trained = warm_cpu.call(train_one_step, sound(), tmp_path)
    for folder, wanted in trained.items():
        _, logits, log = loader(weights_and_log, folder)
        torch.testing.assert_close(logits, wanted, atol=0.03, rtol=0.02)
        assert not [line for line in log if "Repaired" in line]
