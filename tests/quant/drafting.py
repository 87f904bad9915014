"""What test_draft_head.py runs on mocked cards."""

import torch
from safetensors.torch import load_file, save_file

from tools.rehearsal import engine, families, features, plan
from tools.rehearsal.reference import Reference
from vllm.longtail.quant.draft_head import quantized_heads


class Probe:
    def copy_error(self):
        """How far the copy's logits are from the target's head's, over their spread."""
        [copy] = quantized_heads(self.get_draft_model())
        weight = self.get_model().get_language_model().lm_head.weight
        hidden = torch.randn(2, weight.size(1)).to(weight)
        exact = (hidden @ weight.T).float()
        return ((copy.approximate(hidden, None) - exact).std() / exact.std()).item()


def sleep_and_reload(arguments):
    speculation = {"method": "mtp", "num_speculative_tokens": 2}
    arguments |= plan.SMALL | plan.UNCOMPILED
    arguments |= {
        "speculative_config": speculation | {"draft_sample_method": "probabilistic"},
        "worker_extension_cls": "tests.quant.drafting.Probe",
        "enable_sleep_mode": True,
    }
    started = engine.start(families.QWEN3_5, arguments)
    llm, family, folder = started.llm, started.family, started.checkpoint
    assert max(llm.collective_rpc("copy_error")) < 0.15

    llm.sleep(level=2)
    weights = load_file(path := folder / "model.safetensors")
    weights["lm_head.weight"] = -weights["lm_head.weight"]
    save_file({k: v.clone() for k, v in weights.items()}, path, {"format": "pt"})
    llm.wake_up()
    llm.collective_rpc("reload_weights")
    assert max(llm.collective_rpc("copy_error")) < 0.15
    features.speculation(
        features.Engine(llm, family, folder, Reference(family, folder))
    )
