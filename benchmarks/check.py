"""Time and memory of `vllm check` on a farm of fine-tunes.

Usage: python -m benchmarks.check [--models N] [--jobs N] [--unique-every N]

The checkpoints have the full-size tensors of ten published models, in bf16 and AWQ,
with SmolLM2's tokenizer and a mix of faults. Exits with 1 if a verdict is wrong or the
run is over budget.
"""

import argparse
import functools
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from . import sparse_checkpoints
from .sparse_checkpoints import AWQ, MODELS, in_awq
from .tokenizer_check import peak_memory_until_exit
from .tokenizer_load import SMOLLM2, fetch, set_settings

BUDGET_SECONDS_PER_MODEL = 180 / 500
CARD = "v100-32gb"
# In bf16, and in AWQ.
TOO_LARGE = {"Qwen2.5-72B", "Qwen3-32B", "Qwen3-30B-A3B", "Llama-3-70B"}
TOO_LARGE_IN_AWQ = {"Qwen2.5-72B", "Llama-3-70B"}
# In turn. Their number has no factor in common with that of the models.
VARIANTS = (*["plain"] * 5, "awq", "awq", "marked", "compiled", "cut short", "lost")

describe = functools.cache(sparse_checkpoints.describe)


def write_fine_tune(folder: Path, number: int, is_unique: bool, tokenizer: Path) -> str:
    """Returns the verdict that is due."""
    name = list(MODELS)[number % len(MODELS)]
    variant = VARIANTS[number % len(VARIANTS)]
    config, shapes = describe(name)
    config = config | {"_name_or_path": f"runs/{number}"}
    too_large = TOO_LARGE
    if variant == "awq" and "num_experts_per_tok" not in config:
        config, shapes = config | {"quantization_config": AWQ}, in_awq(shapes)
        too_large = TOO_LARGE_IN_AWQ
    elif variant == "compiled":
        shapes = {f"_orig_mod.{tensor}": each for tensor, each in shapes.items()}
    elif variant == "lost":
        shapes = {k: each for k, each in shapes.items() if k != "model.norm.weight"}
    if is_unique:
        config |= {"rms_norm_eps": 1e-6 + number * 1e-12}
    *_, last = sparse_checkpoints.write(folder, config, shapes)

    # Links save disk only. The command tells tokenizers apart by content.
    (folder / "tokenizer.json").hardlink_to(tokenizer / "tokenizer.json")
    settings = Path(shutil.copy(tokenizer / "tokenizer_config.json", folder))
    set_settings(
        folder, tokenizer_class="TokenizersBackend", variant=number * is_unique
    )
    if variant == "marked":
        settings.write_text(settings.read_text("utf-8"), "utf-8-sig")
    elif variant == "cut short":
        os.truncate(last, last.stat().st_size - 1)

    if variant in ("cut short", "lost"):
        return "broken"
    return "too large" if name in too_large else "will run"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=500)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument(
        "--unique-every",
        type=int,
        default=13,
        metavar="N",
        help="every Nth has a config and a tokenizer that no other has (default: 13)",
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as output:
        tokenizer = fetch(SMOLLM2, Path(scratch, "tokenizer"))
        due = [
            write_fine_tune(
                Path(scratch, "models", f"{number:05}"),
                number,
                number % args.unique_every == 0,
                tokenizer,
            )
            for number in range(args.models)
        ]
        command = [str(Path(sys.executable).with_name("vllm")), "check"]
        command += [f"{scratch}/models", "--json", "--jobs", str(args.jobs)]
        command += ["--card", CARD, "--max-model-len", "4096"]
        start = time.perf_counter()
        peak = peak_memory_until_exit(subprocess.Popen(command, stdout=output))
        wall = time.perf_counter() - start
        output.seek(0)
        report = json.load(output)

    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    wrong = [
        model
        for model, verdict in zip(report["models"], due, strict=True)
        if model["unchecked"]
        or verdict
        != ("will run" if model["status"] in ("ok", "repaired") else model["status"])
    ]
    print(f"{args.models} checkpoints, {args.jobs} jobs: {report['summary']}")
    print(
        f"verdicts: {f'{len(wrong)} WRONG, as {wrong[0]}' if wrong else 'all as due'}"
    )
    print(f"wall {wall:.0f} s, CPU {usage.ru_utime + usage.ru_stime:.0f} s")
    print(f"peak memory of all processes {peak / 2**20:.0f} MiB")
    is_in_time = wall <= BUDGET_SECONDS_PER_MODEL * max(args.models, 500)
    return 0 if is_in_time and not wrong else 1


if __name__ == "__main__":
    sys.exit(main())
