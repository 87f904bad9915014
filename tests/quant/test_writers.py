"""What the real quantizers write, held to their own dequantized weights."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import silu

from tests.quant import engines
from tests.quant.checkpoints import edit_config
from tests.quant.layers import (
    as_given,
    as_rank,
    assert_close,
    build_experts,
    finish,
    load,
    read_config,
    sum_over_ranks,
)
from tests.quant.writers.checkpoints import CASES, values_of, written
from tests.verify.test_reference import ANSWER
from vllm.longtail.quant import settings
from vllm.longtail.verify.dequantize import dequantized
from vllm.longtail.verify.reference import Reference
from vllm.longtail.verify.transcript import Checkpoint
from vllm.model_executor.layers.linear import QKVParallelLinear, RowParallelLinear

pytestmark = pytest.mark.exhaustive
each_case = pytest.mark.parametrize(
    ("writer", "case"), [(writer, case) for writer in CASES for case in CASES[writer]]
)
PROMPT = list(range(40, 49))
HIDDEN, HEAD, EXPERTS = 256, 128, 4
# llm-compressor dequantizes into bf16, which the kernels do not.
TOLERANCE = 1e-2


class Files:
    def __init__(self, writer, case):
        pair = written(writer, case)
        self.folder = pair.quantized
        self.stored = load_file(pair.quantized / "model.safetensors")
        self.values = load_file(pair.dequantized / "model.safetensors")
        config = json.loads((pair.quantized / "config.json").read_text())
        self.fields = config["quantization_config"]

    def config(self):
        config = read_config(self.fields)
        config.maybe_update_config(str(self.folder))
        return config

    def of(self, layer):
        own = {n.removeprefix(f"{layer}."): t for n, t in self.stored.items()}
        of_cache = ("k_scale", "v_scale")
        return {n: t for n, t in own.items() if n not in (*self.stored, *of_cache)}

    def multiply(self, rows, layer):
        return rows.float() @ self.values[f"{layer}.weight"].float().T


@each_case
def test_verify_reads_the_same_weights(writer, case, monkeypatch):
    files = Files(writer, case)
    monkeypatch.setattr(settings.logger, "warning_once", lambda *a: pytest.fail(str(a)))
    settings.check_settings(files.fields)
    found = dequantized(files.stored, files.fields)
    for name, expected in values_of(writer, case).items():
        torch.testing.assert_close(found[name] * 1, expected, rtol=2**-7, atol=1e-6)
    reference = Reference(Checkpoint(str(files.folder)))
    plain = Reference(Checkpoint(str(written(writer, case).dequantized)))
    assert (reference.logprobs(ANSWER) - plain.logprobs(ANSWER)).abs().median() < 0.01


@each_case
@pytest.mark.parametrize("layer", [0, 1])
def test_attention_on_four_ranks(writer, case, layer):
    files, prefix = Files(writer, case), f"model.layers.{layer}.self_attn"
    x = torch.randn(2, 4 * HEAD).half()

    def build(rank):
        output = RowParallelLinear(
            *(4 * HEAD, HIDDEN, False),
            quant_config=files.config(),
            prefix=f"{prefix}.o_proj",
            reduce_results=False,
        )
        load(output, files.of(f"{prefix}.o_proj"))
        finish(output)
        return lambda: output(x.chunk(4, dim=1)[rank])[0]

    expected = files.multiply(x, f"{prefix}.o_proj")
    assert_close(sum_over_ranks(4, build), expected, TOLERANCE)
    with as_rank(3, 4):
        qkv = QKVParallelLinear(
            *(HIDDEN, HEAD, 4, 2, False),
            quant_config=files.config(),
            prefix=f"{prefix}.qkv_proj",
        )
        for shard in "qkv":
            load(qkv, files.of(f"{prefix}.{shard}_proj"), shard)
        for each in getattr(qkv, "parts", [qkv]):
            finish(each)
        found, _ = qkv(rows := x[:, :HIDDEN])
    last_heads = [files.multiply(rows, f"{prefix}.{s}_proj")[:, -HEAD:] for s in "qkv"]
    assert_close(found, torch.cat(last_heads, dim=1), TOLERANCE)


@each_case
def test_experts_on_four_ranks(writer, case):
    files, prefix = Files(writer, case), "model.layers.1.mlp.experts"
    x, routes = torch.randn(EXPERTS, HIDDEN).half(), torch.arange(EXPERTS)[:, None]

    def build(rank):
        layer = build_experts(files.config(), EXPERTS, 1, HIDDEN, 256, prefix=prefix)
        assert list(layer.load_weights(as_given(layer, files.of(prefix))))
        arguments = finish(layer), x, torch.ones(EXPERTS, 1), routes, None, None
        return lambda: layer.quant_method.apply(*arguments)

    expected = []
    for expert, row in enumerate(x):
        gate, up = (
            files.multiply(row, f"{prefix}.{expert}.{n}_proj") for n in ("gate", "up")
        )
        expected.append(files.multiply(silu(gate) * up, f"{prefix}.{expert}.down_proj"))
    assert_close(sum_over_ranks(4, build), torch.stack(expected), TOLERANCE)


def assert_served(folder, dequantized_folder):
    cache = {"attention_backend": "VOLTA", "kv_cache_dtype": "float16"}
    answer = engines.generate(folder, PROMPT, **cache)
    assert answer.kernels.keys() == {"WeightOnlyKernel", "GroupedExperts"}
    engines.assert_agrees(
        dequantized_folder, PROMPT, answer.tokens, answer.logprobs, 0.03
    )


@each_case
def test_the_engine_on_the_host_executor(writer, case):
    pair = written(writer, case)
    assert_served(pair.quantized, pair.dequantized)


@pytest.mark.parametrize("case", ["nvfp4", "nvfp4-and-fp8", "fp8-and-its-cache"])
def test_modelopt_with_only_its_own_file_as_early_releases_wrote(case, tmp_path):
    pair = written("modelopt", case)
    folder = shutil.copytree(pair.quantized, tmp_path / "model")
    edit_config(folder, quantization_config=None)
    assert_served(folder, pair.dequantized)
