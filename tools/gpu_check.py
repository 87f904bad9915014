"""On a real card: the kernel tests, then the benchmarks, into one report."""

import argparse
import platform
import subprocess
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import torch

from tools.base.checkout import Checkout
from tools.base.commands import announce
from tools.base.errors import BuildError
from tools.kernels import build, installed

REPORT_VERSION = 1
_DEFAULT_MODEL = "Qwen/Qwen3-4B-AWQ"
# The end of a step's output holds its results, or its failure.
_KEPT_LINES = 1000


@dataclass(frozen=True)
class Step:
    title: str
    command: Sequence[str]
    skipped_because: str | None = None


def plan(
    library: Path, model: str, has_engine: bool, on_hip: bool = False
) -> list[Step]:
    python = [sys.executable, "-m"]
    tests = ["pytest", "tests/kernels", "-q", "--tb=line", "--device=cuda"]
    tune = ["vllm.entrypoints.cli.main", "tune", model, "--max-model-len=2048"]
    throughput = [
        *("vllm.entrypoints.cli.main", "bench", "throughput", f"--model={model}"),
        *(
            "--dataset-name=random",
            "--random-input-len=1024",
            "--random-output-len=256",
        ),
        *("--num-prompts=64", "--max-model-len=2048"),
    ]
    no_engine = None if has_engine else "no GPU build is installed; `make dev` adds one"
    # Where a chip has matrix cores, the default is Triton's attention.
    ours = ["--attention-backend=GCN"] if on_hip else []
    return [
        Step("Kernel tests", [*python, *tests, f"--kernel-library={library}"]),
        Step("Kernel timings", [*python, "benchmarks.timings", f"--library={library}"]),
        Step("The engine's check and timings", [*python, *tune], no_engine),
        Step("Tokens per second", [*python, *throughput, *ours], no_engine),
        Step(
            "Tokens per second, with stock Triton attention",
            [*python, *throughput, "--attention-backend=TRITON_ATTN"],
            no_engine,
        ),
    ]


def write_report(path: Path, facts: dict[str, str], steps: Sequence[Step]) -> bool:
    """Run the steps, saving after each. Returns whether all that ran passed."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        report = path.open("x")
    except OSError as error:
        raise BuildError(
            f"cannot create {path}: {error.strerror}. Choose another --report."
        ) from error
    with report:
        listed = "\n".join(f"{name}: {value}" for name, value in facts.items())
        print(
            f"# GPU check (format {REPORT_VERSION})\n\n{_quoted(listed)}",
            file=report,
            flush=True,
        )
        passed = True
        for step in steps:
            announce(step.title)
            if step.skipped_because:
                section = f"skipped\n\n{_quoted(step.skipped_because)}"
            else:
                status, output = _run(step.command)
                passed &= status == 0
                section = f"{'FAILED' if status else 'passed'}\n\n{_quoted(output)}"
            print(f"\n## {step.title}: {section}", file=report, flush=True)
    return passed


def describe_machine(model: str) -> dict[str, str]:
    card = torch.cuda.get_device_properties(0)
    revision = subprocess.run(
        ["git", "-C", Checkout().root, "describe", "--always", "--dirty"],
        capture_output=True,
        text=True,
    )
    if torch.version.hip:
        chip, runtime = card.gcnArchName, f"HIP {torch.version.hip}"
    else:
        chip = f"capability {card.major}.{card.minor}"
        runtime = f"CUDA {torch.version.cuda}"
    return {
        "card": f"{card.name}, {chip}, "
        f"{card.multi_processor_count} multiprocessors, {card.total_memory >> 20} MiB",
        "torch": f"{torch.__version__} ({runtime})",
        "python": platform.python_version(),
        "vllm": installed.engine_version() or "not installed",
        "commit": revision.stdout.strip() or "unknown",
        "model": model,
    }


def _run(command: Sequence[str]) -> tuple[int, str]:
    lines = []
    with subprocess.Popen(
        command,
        cwd=Checkout().root,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            lines.append(line)
    return process.returncode, "".join(lines[-_KEPT_LINES:])


def _quoted(text: str) -> str:
    """As an indented block, which nothing in the text can break out of."""
    return textwrap.indent(text.rstrip(), "    ")


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tools.gpu_check", description=__doc__
    )
    name = f"gpu-check-{datetime.now(UTC):%Y%m%d-%H%M%S}.md"
    parser.add_argument("--report", type=Path, default=Path("reports", name))
    parser.add_argument("--model", default=_DEFAULT_MODEL, help="for tokens per second")
    parser.add_argument("--library", type=Path, help="check this _C.so; build none")
    arguments = parser.parse_args()
    on_hip = bool(torch.version.hip)
    if not torch.cuda.is_available():
        advice = (
            "AMD or Hygon card. Check access to /dev/kfd, and HIP_VISIBLE_DEVICES"
            if on_hip
            else "NVIDIA card. Check nvidia-smi and CUDA_VISIBLE_DEVICES"
        )
        raise BuildError(
            f"torch {torch.__version__} sees no {advice}. With no card, run "
            "`make test` and `make bench`."
        )
    library = (arguments.library or build.build_for_card()).absolute()
    steps = plan(library, arguments.model, installed.has_gpu_engine(), on_hip)
    passed = write_report(arguments.report, describe_machine(arguments.model), steps)
    print(f"\n{'Passed' if passed else 'FAILED'}. The report is {arguments.report}.")
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
