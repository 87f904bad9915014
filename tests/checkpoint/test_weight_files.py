import json
import os

import pytest
import torch
from safetensors.torch import save_file

from vllm.longtail.checkpoint.findings import WeightsError
from vllm.longtail.checkpoint.store import Store
from vllm.longtail.checkpoint.weight_files import examine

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


def chosen(folder, load_format="auto"):
    files = examine(Store(str(folder), folder), load_format)
    return [folder / name for name in files.headers] if files else []


def only_finding(folder):
    with pytest.raises(WeightsError) as raised:
        chosen(folder)
    assert str(raised.value).count("Likely cause") == 1
    return str(raised.value)


def test_whole_shards_pass(shards, tmp_path):
    assert chosen(tmp_path) == shards
    write_index(shards)
    assert chosen(tmp_path) == shards


@pytest.mark.parametrize("kept", [0, 4, 20, -1])
def test_a_truncated_shard_is_named(shards, tmp_path, kept):
    shards[2].write_bytes(shards[2].read_bytes()[:kept])
    assert f"truncated or damaged (1):\n    {shards[2].name}" in only_finding(tmp_path)


def test_a_missing_shard_is_named(shards, tmp_path):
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
        chosen(tmp_path)
    assert not chosen(tmp_path, "dummy")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"weight_map": {"a": 1}}',
        '{"weight_map": {"a": "../b"}}',
        "[" * 10**5,
    ],
    ids=lambda text: text[:30],
)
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
    (tmp_path / "params.json").touch()
    assert chosen(tmp_path, "hf") == [shard]
    assert "consolidated.safetensors" in only_finding(tmp_path)


def test_an_index_is_read_however_it_was_saved(shards, tmp_path):
    index = write_index(shards)
    index.write_text(index.read_text(), "utf-16")
    assert chosen(tmp_path) == shards


def test_a_pickle_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"weight": Payload()}, tmp_path / "pytorch_model.bin")
    assert examine(Store("model", tmp_path)).tensors == {}
    assert not (tmp_path / "ran").exists()
