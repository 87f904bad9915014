"""What the rehearsals of wide heads and latent attention run on a mocked card."""

import os
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.quant.checkpoints import edit_config, write_quantized
from tools.rehearsal import engine, features
from tools.rehearsal.mock import interpreter, tuning
from tools.rehearsal.mock.runtime import replace
from tools.rehearsal.reference import Reference, require
from vllm import LLM
from vllm.longtail.attention.latent.metadata import MOST_ABSORBED_TOKENS
from vllm.longtail.tuning import checking
from vllm.longtail.tuning.check import catalogue
from vllm.longtail.tuning.check.case import Result


def fail_in_the_check(failed):
    """The kernels whose names begin with one of these."""

    def verdicts(device, wanted):
        return [
            Result(each.name, "hung" if each.name.startswith(failed) else None)
            for each in wanted
        ]

    replace(checking, check_card=verdicts)


def answer(family, arguments, names, recipe, failed):
    fail_in_the_check(failed)
    source = engine.new_checkpoint(family)
    pair = write_quantized(source, recipe, Path(tempfile.mkdtemp()))
    reference = Reference(family, pair.dequantized)
    if arguments.get("speculative_config", {}).get("method") == "mtp":
        _add_draft_layer(pair.quantized, reference.model.config)
    with interpreter.starting_up():
        llm = LLM(str(pair.quantized), disable_log_stats=False, **arguments)
    started = features.Engine(llm, family, pair.dequantized, reference)
    for name in names:
        (globals().get(name) or getattr(features, name))(started)


def _add_draft_layer(folder, config):
    """transformers has none. DeepSeek's is numbered as one more layer."""
    weights = load_file(path := folder / "model.safetensors")
    size, count = config.hidden_size, config.num_hidden_layers
    last = f"model.layers.{count - 1}."
    draft = {n.removeprefix(last): w for n, w in weights.items() if n.startswith(last)}
    for norm in ("enorm", "hnorm", "shared_head.norm"):
        draft[f"{norm}.weight"] = weights["model.norm.weight"]
    draft["eh_proj.weight"] = (torch.randn(size, 2 * size) / size**0.5).bfloat16()
    draft["embed_tokens.weight"] = weights["model.embed_tokens.weight"]
    draft["shared_head.head.weight"] = weights["lm_head.weight"]
    weights |= {f"model.layers.{count}.{n}": w.clone() for n, w in draft.items()}
    save_file(weights, path, {"format": "pt"})
    edit_config(folder, num_nextn_predict_layers=1)


def long_turns(started):
    """A prompt, then a turn on its cached blocks beside a new prompt. Each is too long
    to attend to the latent cache as it is, and the last is cut in two by the batch."""
    torch.manual_seed(0)
    block = started.llm.llm_engine.vllm_config.cache_config.block_size
    first, turn, other = torch.randint(65, 122, (3, MOST_ABSORBED_TOKENS + 2)).tolist()
    for prompts in ([first], [first[:block] + turn, other * 2]):
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        outputs = started.generate(requests, features.parameters(max_tokens=2))
        for output in outputs:
            started.reference.check(output)
    require(outputs[0].num_cached_tokens == block, "the prefix was computed again")


def check_twins(needs):
    """The failure of each of Triton's attention kernels that such a model needs."""
    os.environ["VLLM_CACHE_ROOT"] = tempfile.mkdtemp()
    tuning.check_for_real()
    wanted = [each for each in catalogue.for_card(needs) if "triton_" in each.name]
    results = checking.check_card(torch.device("cuda", 0), wanted)
    return {result.name: result.failure for result in results}
