"""A model that runs on upstream's own model code, with no triton package at all."""

from importlib.metadata import version

import pytest
import torch

from tests.support.models import save_tiny_qwen3
from tests.support.servers import serve_cold

pytestmark = pytest.mark.engine

PROMPT = [5, 81, 17, 200, 3, 64, 129, 42]


@pytest.fixture
def without_triton(tmp_path):
    """An environment in which importing triton fails, and find_spec finds nothing."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(
        "import sys\nsys.modules['triton'] = None\n"
    )
    return {"PYTHONPATH": str(tmp_path / "site")}


def test_qwen3_matches_transformers(tmp_path, without_triton):
    if "cpu" not in version("vllm"):
        pytest.skip("only the cpu wheel runs without Triton")
    folder = tmp_path / "qwen3"
    reference = save_tiny_qwen3(folder)
    arguments = ("--enforce-eager", "--skip-tokenizer-init")
    with serve_cold(str(folder), *arguments, env=without_triton) as server:
        choice = server.client.completions.create(
            model=server.model,
            prompt=PROMPT,
            max_tokens=8,
            temperature=0,
            logprobs=0,
            extra_body={"return_token_ids": True, "return_tokens_as_token_ids": True},
        ).choices[0]

    tokens = torch.tensor(PROMPT + choice.token_ids)
    with torch.no_grad():
        logits = reference(tokens[None]).logits[0, len(PROMPT) - 1 : -1]
    expected = logits.log_softmax(-1).max(-1)
    assert len(choice.token_ids) == 8
    assert choice.token_ids == expected.indices.tolist()
    assert choice.logprobs.token_logprobs == pytest.approx(
        expected.values.tolist(), abs=0.02
    )
