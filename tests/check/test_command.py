"""`vllm check`, as a user runs it."""

import csv
import io
import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from benchmarks import sparse_checkpoints
from tests.check.commands import by_name, cold, on_cpu
from tests.checkpoint import exports
from tests.checkpoint.hub import serve_hub
from tests.support import harness
from vllm.longtail.hardware.table import CARDS

pytestmark = pytest.mark.engine


def full_size(name, root):
    sparse_checkpoints.write(root / name, *sparse_checkpoints.describe(name))
    return root / name


def test_a_named_card(farm, tmp_path):
    folders = full_size("Qwen2.5-7B", tmp_path), farm["awq"], farm["groups of 16"]
    flags = "--card", "V100-16GB", "--skip-tokenizer-init", "--json"
    run = cold("check", *folders, *flags)
    large, awq, odd = by_name(run).values()
    report = json.loads(run.stdout)
    assert run.returncode == 1
    assert "3/3" in run.stderr
    assert (report["version"], report["card"]["chip"]) == (1, "sm70")
    assert report["causes"] == [
        {"status": "too large", "cause": "weights", "count": 1},
        {"status": "unsupported", "cause": "format", "count": 1},
    ]
    assert (awq["status"], awq["dtype"], awq["unchecked"]) == ("ok", "float16", [])
    assert odd["reason"].startswith("The volta kernels cannot run")
    # 7.6 billion parameters, and 28 layers of 4 keys and values of 128.
    assert large["estimate"]["weights_bytes"] == pytest.approx(2 * 7.616e9, rel=1e-3)
    assert large["estimate"]["kv_cache_bytes"] == 32768 * 28 * 4 * 2 * 128 * 2
    shorter, wider = large["would_fit"]
    assert shorter[-2] == "--max-model-len"
    assert wider == ["--tensor-parallel-size", "2"]


@pytest.mark.exhaustive
def test_a_model_fits_with_the_flags_that_it_is_given(tmp_path):
    """Eight cards cannot share its 28 heads, and it is too long for four."""
    folder = full_size("Qwen2.5-7B", tmp_path)
    common = "--card=t4", "--skip-tokenizer-init", "--json"
    common += ("--gpu-memory-utilization=0.4", "--max-model-len=32768")
    (entry,) = by_name(cold("check", folder, *common)).values()
    assert "--pipeline-parallel-size" in entry["would_fit"][-1]
    for flags in entry["would_fit"]:
        run = cold("check", folder, *common, *flags)
        assert run.returncode == 0
        assert not by_name(run)[folder.name]["unchecked"]


@pytest.mark.exhaustive
def test_upstreams_card(farm):
    names = (
        "qwen3",
        "llama",
        "experts",
        "qwen2_vl",
        "awq",
        "gptq experts",
        "fp8",
        "w4a16",
    )
    run = cold("check", *(farm[name] for name in names), "--card=a100-80gb", "--json")
    for entry in by_name(run).values():
        assert (entry["status"], entry["unchecked"]) == ("ok", []), entry
    assert by_name(run)["qwen3"]["dtype"] == "bfloat16"
    assert "lacks FlashInfer" in json.loads(run.stdout)["caveats"][0]


def test_text_and_resuming(farm, tmp_path):
    for name in ("a", "b\x1b[2J"):
        shutil.copytree(farm["qwen3"], tmp_path / "models" / name)
    command = "check", tmp_path / "models", "--output", tmp_path / "results", "--jobs=1"
    run = on_cpu(*command)
    assert run.returncode == 0
    assert run.stdout.splitlines()[2].startswith(
        f"ok           {tmp_path}/models/b\\x1b"
    )
    assert "estimate: " in run.stdout

    exports.edit(tmp_path / "models/a", vocab_size=300)
    run = on_cpu(*command, "--resume")
    assert "1 done, 1 to do" in run.stderr
    assert run.stdout.splitlines()[-2:] == [
        "1 ok, 1 repaired, 0 too large, 0 unsupported, 0 broken",
        "     1  repaired: config",
    ]


@pytest.mark.exhaustive
def test_findings_are_shared_only_by_equal_checkpoints(farm, tmp_path):
    """Each follows a sound twin, from which it differs in one file."""
    names = "qwen3", "lost tensor", "other size", "empty tokenizer", "end of turn"
    twin = shutil.copytree(farm["lost tensor"], tmp_path / "twin")
    run = on_cpu("check", *(farm[name] for name in names), twin, "--jobs=1", "--json")
    found = [entry["status"] for entry in by_name(run).values()]
    assert found == ["ok", "broken", "broken", "broken", "repaired", "broken"]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--card", "v200"], "v100-16gb"),
        pytest.param(
            ["--max-modle-len", "8"], "--max-modle-len", marks=pytest.mark.exhaustive
        ),
        pytest.param(["-tp", "0"], "must be positive", marks=pytest.mark.exhaustive),
    ],
)
def test_bad_option(tmp_path, flags, said):
    run = on_cpu("check", tmp_path, *flags)
    assert run.returncode == 2
    assert said in run.stderr.splitlines()[-1]


def as_csv(entries):
    from vllm.longtail.cli.check_report import print_csv

    print_csv(entries, output := io.TextIOWrapper(io.BytesIO()))
    return output.buffer.getvalue()


def test_text_stays_text_in_csv():
    from vllm.longtail.check.verdict import Findings

    names = ["=1+1", "@x", "-x", "007", "1e5", "2024-01-05", 'a,"b"\n', "模型", "7b"]
    data = as_csv([Findings(unchecked=["all"]).as_json(name) for name in names])
    rows = list(csv.DictReader(io.StringIO(data.decode("utf-8-sig"), newline="")))
    assert [row["model"] for row in rows] == [
        *(f"'{name}" for name in names[:6]),
        *('a,"b"\\n', "模型", "7b"),
    ]
    assert data.startswith(b"\xef\xbb\xbf")


@pytest.mark.exhaustive
def test_a_hub_name_fetches_no_weights(farm, tmp_path):
    names = {"compiled": "torch.compile", "twice": "tensor twice", "cut": "cut short"}
    names |= {"pickle": "DataParallel", "copy": "equal copy", "adapter": "adapter"}
    for name, case in names.items():
        shutil.copytree(farm[case], tmp_path / "owner" / name)
    with serve_hub(tmp_path) as address:
        variables = {"HF_ENDPOINT": address, "HF_HUB_CACHE": str(tmp_path / "cache")}
        variables |= {"no_proxy": "127.0.0.1", "HF_HUB_OFFLINE": "0"}
        models = (f"owner/{name}" for name in names)
        run = harness.importing().command(
            harness.vllm, "check", *models, "--json", environment=variables
        )
    found = [(entry["status"], entry["unchecked"]) for entry in by_name(run).values()]
    due = ("repaired", "repaired", "broken", "repaired", "ok", "repaired")
    assert found == [(status, []) for status in due]
    fetched = {file.suffix for file in tmp_path.glob("cache/*/snapshots/*/*")}
    assert ".json" in fetched and not fetched & {".safetensors", ".bin"}


def test_the_page_names_every_card():
    page = (Path(__file__).parents[2] / "docs/check.md").read_text()
    section = page.partition("\n## Cards\n")[2].partition("\nEach is")[0]
    assert sorted(re.findall("`(.+?)`", section)) == sorted(CARDS)


def beside_a_v100(site, *arguments):
    """The command, as the sm70 wheel has it on a machine whose driver lists a V100."""
    from tests.doctor.mocked_machine import mock_driver

    (info := site / "vllm-0.36.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: vllm\nVersion: 0.36.0+longtail1.sm70\n")
    sys.path.insert(0, str(site))
    mock_driver([("Tesla V100-SXM2-32GB", (7, 0))], "580.95.05", 13000)
    harness.vllm(*arguments)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("flags", "card"),
    [([], "Tesla V100-SXM2-32GB"), (["--card=mi50-32gb"], "MI50 32 GB")],
    ids=["own", "other"],
)
def test_in_the_wheel_of_a_card(farm, tmp_path, flags, card):
    folders = farm["awq"], farm["qwen3_5"]
    run = harness.importing().command(
        beside_a_v100, tmp_path, "check", *folders, "--json", *flags
    )
    found = [(e["dtype"], e["unchecked"]) for e in by_name(run).values()]
    assert found == 2 * [("float16", [])]
    assert (run.returncode, json.loads(run.stdout)["card"]["name"]) == (0, card)
