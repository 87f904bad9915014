"""`vllm fix`: stock transformers loads the copy as the sound model."""

import functools
import shutil
from unittest import mock

import peft
import pytest
import torch
import transformers

from tests.check.cases import CASES, without
from tests.check.commands import by_name, cold, on_cpu
from tests.checkpoint import exports
from tests.checkpoint.hub import serve_hub
from tests.checkpoint.test_loading import contents
from tests.support import harness
from tools.rehearsal.tokenizer import TOKEN_IDS, make_tokenizer

pytestmark = pytest.mark.engine

FEW = ("DataParallel", "trained head of qwen3")
REPAIRED = [
    name
    for name, case in CASES.items()
    if case.status == "repaired" and name not in (*FEW, "adapter")
]


def fix(folder, output, shard_bytes=None, link=False):
    """The report's lines. Parsing the engine's flags takes longer than the rest."""
    from vllm.longtail.check.engine import Engine
    from vllm.longtail.check.machine import Machine
    from vllm.longtail.fix import model, weights

    engine = Engine(serve_args(), Machine(None)).for_model(str(folder))
    with mock.patch.object(
        weights, "_SHARD_BYTES", shard_bytes or weights._SHARD_BYTES
    ):
        report = model.write_fixed_model(engine, output, link=link)
    return "; ".join(map(str, [*report.repairs, *report.warnings]))


@functools.cache
def serve_args():
    from vllm.longtail.common import serve_flags

    return serve_flags.parse("MODEL", [])


@pytest.fixture(scope="module")
def fixer(warm_cpu):
    with warm_cpu.fork() as fork:
        yield functools.partial(fork.call, fix)


def assert_loads_as(folder, model):
    """With nothing missing or left over, which transformers would only log."""
    found, info = type(model).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(info.values()), info
    torch.testing.assert_close(found.state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    "name", [*FEW, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in REPAIRED)]
)
def test_the_copy_is_the_sound_model(farm, fixer, tmp_path, name):
    case, before = CASES[name], contents(farm[name])
    assert case.said in fixer(farm[name], tmp_path, shard_bytes=10**6)
    assert contents(farm[name]) == before
    sound = exports.in_transformers(farm.sound(case.kind))
    assert_loads_as(tmp_path, sound)
    assert (
        exports.read(tmp_path)["tie_word_embeddings"]
        == (exports.read(farm.sound(case.kind))["tie_word_embeddings"])
    )


@pytest.mark.exhaustive
def test_no_copy_needs_a_repair(farm, fixer, tmp_path):
    for name in (*FEW, *REPAIRED, "adapter", "equal copy", "head is a copy"):
        fixer(farm[name], tmp_path / name)
    for entry in by_name(on_cpu("check", tmp_path, "--json")).values():
        assert entry["status"] == "ok" and not entry["notes"], entry
    assert exports.read(tmp_path / "head is a copy")["tie_word_embeddings"]


def test_the_end_of_a_turn_is_written(farm, fixer, tmp_path):
    fixer(farm["end of turn"], tmp_path, link=True)
    generation = transformers.GenerationConfig.from_pretrained(tmp_path)
    assert generation.eos_token_id == [TOKEN_IDS["<eos>"], TOKEN_IDS["<img>"]]
    assert (tmp_path / exports.WEIGHTS).samefile(farm["end of turn"] / exports.WEIGHTS)


def test_an_adapter_is_merged_and_brings_its_tokenizer(farm, fixer, tmp_path):
    adapter = shutil.copytree(farm["adapter"], tmp_path / "adapter")
    tokenizer = make_tokenizer()
    tokenizer.chat_template = exports.TEMPLATE
    tokenizer.save_pretrained(adapter)
    assert "merged the adapter" in fixer(adapter, tmp_path / "fixed")
    base = exports.in_transformers(farm.sound("qwen3"))
    merged = peft.PeftModel.from_pretrained(base, adapter).merge_and_unload()
    found = exports.in_transformers(tmp_path / "fixed")
    torch.testing.assert_close(
        found.state_dict(), merged.state_dict(), atol=1e-6, rtol=2**-8
    )
    stock = transformers.AutoTokenizer.from_pretrained(tmp_path / "fixed")
    assert stock.chat_template == exports.TEMPLATE


@pytest.mark.exhaustive
def test_a_model_that_cannot_be_built_gets_the_other_repairs(farm, fixer, tmp_path):
    exports.stale_index(folder := shutil.copytree(farm["qwen3"], tmp_path / "model"))
    exports.edit(folder, quantization_config={"quant_method": "aqlm"})
    said = fixer(folder, tmp_path / "fixed")
    assert "index.json: left it out" in said and "--card" in said


def test_a_broken_model_leaves_no_output(farm, tmp_path):
    without(exports.DOWN, folder := shutil.copytree(farm["qwen3"], tmp_path / "model"))
    run = on_cpu("fix", folder, "--output", tmp_path / "fixed")
    assert run.returncode == 1
    assert exports.DOWN in run.stderr.splitlines()[-1]
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.exhaustive
def test_quantized_weights_are_renamed_for_a_named_card(farm, tmp_path):
    folder = shutil.copytree(farm["fp8"], tmp_path / "model")
    exports.rename("^", "module.", folder)
    run = cold("fix", folder, "--output", tmp_path / "fixed", "--card", "v100-16gb")
    assert run.stdout.splitlines()[-1].endswith(f"vllm serve {tmp_path}/fixed")
    weights = (each / exports.WEIGHTS for each in (tmp_path / "fixed", farm["fp8"]))
    assert len({path.read_bytes() for path in weights}) == 1


@pytest.mark.exhaustive
def test_a_hub_name(farm, tmp_path):
    shutil.copytree(farm["tensor twice"], tmp_path / "owner/twice")
    with serve_hub(tmp_path) as address:
        variables = {"HF_ENDPOINT": address, "HF_HUB_CACHE": str(tmp_path / "cache")}
        variables |= {"no_proxy": "127.0.0.1", "HF_HUB_OFFLINE": "0"}
        command = "fix", "owner/twice", "--output", tmp_path / "fixed"
        run = harness.importing().command(harness.vllm, *command, environment=variables)
    assert "stored twice" in run.stdout, run.stderr
    assert_loads_as(tmp_path / "fixed", exports.in_transformers(farm.sound("qwen3")))
