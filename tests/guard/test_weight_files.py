import json

import pytest
import torch
from safetensors.torch import save_file

from vllm.longtail.checkpoint.findings import WeightsError
from vllm.longtail.checkpoint.weight_files import check_files, examine

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"
LAYOUTS = {
    "safetensors": ("model-0000{}-of-00003.safetensors", save_file),
    "bin": ("pytorch_model-0000{}-of-00003.bin", torch.save),
}


@pytest.fixture(params=LAYOUTS)
def shards(request, tmp_path):
    pattern, save = LAYOUTS[request.param]
    paths = [tmp_path / pattern.format(number) for number in (1, 2, 3)]
    for path in paths:
        save({path.stem: torch.ones(64, dtype=torch.bfloat16)}, path)
    return paths


def write_index(shards):
    name = shards[0].name.replace("-00001-of-00003", "") + ".index.json"
    index = shards[0].with_name(name)
    index.write_text(json.dumps({"weight_map": {p.stem: p.name for p in shards}}))
    return index


def only_finding(folder):
    (finding,) = examine(folder, "auto")
    return str(finding)


def test_whole_shards_pass(shards, tmp_path):
    assert examine(tmp_path, "auto") == []
    write_index(shards)
    assert examine(tmp_path, "auto") == []


@pytest.mark.parametrize("kept", [0, 4, 20, -1])
def test_a_truncated_shard_is_named(shards, tmp_path, kept):
    shards[2].write_bytes(shards[2].read_bytes()[:kept])
    assert f"truncated or damaged (1):\n    {shards[2].name}" in only_finding(tmp_path)


@pytest.mark.parametrize("indexed", [True, False])
def test_a_missing_shard_is_named(shards, tmp_path, indexed):
    if indexed:
        write_index(shards)
    shards[1].unlink()
    assert f"missing (1):\n    {shards[1].name}" in only_finding(tmp_path)


def test_a_link_to_nothing_is_missing(shards, tmp_path):
    shards[0].unlink()
    shards[0].symlink_to("../blobs/0123")
    assert f"missing (1):\n    {shards[0].name}" in only_finding(tmp_path)


def test_pointers_are_named_with_the_remedy(shards, tmp_path):
    for shard in shards:
        shard.write_text(POINTER)
    with pytest.raises(WeightsError, match=r"(?s)LFS pointers.*\(3\).*git lfs pull"):
        check_files(tmp_path, "auto")
    check_files(tmp_path, "dummy")


@pytest.mark.parametrize("text", ["", "[]", '{"weight_map": {"a": 1}}', "[" * 10**5])
def test_a_damaged_index_is_named(shards, tmp_path, text):
    index = write_index(shards)
    index.write_text(text)
    assert f"damaged (1):\n    {index.name}" in only_finding(tmp_path)


def test_files_that_the_loader_does_not_read_are_not_judged(tmp_path):
    shard = tmp_path / "model-00001-of-00003.safetensors"
    save_file({"weight": torch.ones(2)}, shard)
    write_index([shard])
    for name in ("pytorch_model.bin", "old.safetensors", "consolidated.safetensors"):
        (tmp_path / name).write_text(POINTER)
    assert examine(tmp_path, "hf") == []
    assert "consolidated.safetensors" in only_finding(tmp_path)


def test_the_name_of_a_repository_is_no_folder(tmp_path):
    assert examine(tmp_path / "owner/model", "auto") == []
