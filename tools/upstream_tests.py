"""Run upstream's own tests of the files that we patch, and fail if we broke one.

Many of them need a card or a model that is not at hand. So each test that fails is run
again on upstream's unpatched Python, and only one that passes there counts against us.
The table names the one exception, a patch without which upstream would not run here.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from tools.base.cache import link, locked, remove
from tools.base.checkout import Checkout
from tools.base.commands import announce, require, run
from tools.base.errors import BuildError
from tools.base.git import Git
from tools.upstream import history, series

TABLE = Path(__file__).parent / "upstream" / "tests.toml"
_SECONDS_PER_TEST = 600
# Upstream imports one of these, by what the processor has. Our build makes only `_C`.
_CPU_LIBRARIES = ("_C", "_C_AVX2", "_C_AVX512")
_TOKENIZER_FILES = ("merges.txt", "tokenizer.json", "vocab.json")


@dataclass(frozen=True)
class Table:
    # By patched file: upstream's test files, or why there are none to run.
    tests: dict[str, list[str]]
    untested: dict[str, str]
    baseline_patch: str
    tokenizer: str
    # By hub name: the fields of the config that stands in for the model's.
    stand_ins: dict[str, dict[str, Any]]

    @staticmethod
    def read() -> "Table":
        return Table(**tomllib.loads(TABLE.read_text()))

    @property
    def test_files(self) -> list[str]:
        return sorted({file for files in self.tests.values() for file in files})


@dataclass(frozen=True)
class Results:
    """Of one run of pytest."""

    passed: frozenset[str] = frozenset()
    failed: frozenset[str] = frozenset()
    is_complete: bool = False


@dataclass(frozen=True)
class Comparison:
    patched: Results
    unpatched: Results

    @property
    def broken(self) -> list[str]:
        return sorted(self.unpatched.passed - self.patched.passed)

    @property
    def faults(self) -> list[str]:
        if self.broken:
            return [f"passes only without our patches: {test}" for test in self.broken]
        if not self.patched.passed:
            return ["no test passed, so this file checks nothing here"]
        if not (self.patched.is_complete and self.unpatched.is_complete):
            return ["pytest ended early, so some tests were not compared"]
        return []

    def __str__(self) -> str:
        return (
            f"{len(self.patched.passed)} passed, {len(self.broken)} broken, "
            f"{len(self.patched.failed & self.unpatched.failed)} fail unpatched too"
        )


def compare(file: str, patched: Path, unpatched: Path, logs: Path) -> Comparison:
    """Run one test file in the first tree, and its failures in the second."""
    remove(logs)
    logs.mkdir(parents=True)
    ours = _run_pytest(patched, file, logs)
    if ours.is_complete and not ours.failed:
        return Comparison(ours, Results(is_complete=True))
    return Comparison(ours, _run_pytest(unpatched, file, logs, "--last-failed"))


def _run_pytest(tree: Path, file: str, logs: Path, *options: str) -> Results:
    report = logs / f"{tree.name}.xml"
    command = [
        *(sys.executable, "-m", "pytest", file, *options),
        *("--tb=short", f"--timeout={_SECONDS_PER_TEST}", f"--junit-xml={report}"),
        f"--override-ini=cache_dir={logs / 'cache'}",
    ]
    with (logs / f"{tree.name}.log").open("w") as log:
        status = subprocess.call(
            _without_network(command),
            cwd=tree,
            env=_environment(tree),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
    if not report.exists():
        return Results()
    outcomes: dict[str, set[str]] = {}
    for case in ElementTree.parse(report).iter("testcase"):
        name = f"{case.get('classname')}::{case.get('name')}"
        # Upstream's LoRA tests end by shutting down Ray, which is not installed.
        outcomes.setdefault(name, set()).update(
            child.tag
            for child in case
            if not child.get("message", "").startswith("failed on teardown")
        )
    failed = {name for name, tags in outcomes.items() if tags & {"failure", "error"}}
    ran = {name for name, tags in outcomes.items() if "skipped" not in tags}
    return Results(frozenset(ran - failed), frozenset(failed), status in (0, 1))


def _without_network(command: Iterable[str]) -> list[str]:
    """In namespaces of its own, it has only loopback and leaves no process behind."""
    return [
        *(require("unshare", "util-linux"), "--user", "--map-root-user", "--net"),
        *("--pid", "--fork", "--kill-child", "--mount-proc"),
        # The shell stays as process 1, for which the kernel drops unhandled signals.
        *("sh", "-c", '"$0" link set lo up && "$@"; exit', require("ip", "iproute2")),
        *command,
    ]


def _environment(tree: Path) -> dict[str, str]:
    return {
        **os.environ,
        "PYTHONPATH": str(tree),
        "HF_HUB_CACHE": str(tree.parent / "hub"),
        "HF_HUB_OFFLINE": "1",
        "XDG_CACHE_HOME": str(tree / ".cache"),
        "GLOO_SOCKET_IFNAME": "lo",
        # An empty value lets Python keep its bytecode, which halves each start.
        "PYTHONDONTWRITEBYTECODE": "",
    }


def _prepare_trees(checkout: Checkout, table: Table, folder: Path) -> tuple[Path, Path]:
    """Two copies of the release, with our installed `vllm` and with its own."""
    git, installed = Git(checkout.staged), checkout.editable / "vllm"
    if not installed.is_dir():
        raise BuildError(f"{installed} is not there. Run `make dev` first.")

    patched, unpatched = folder / "patched", folder / "unpatched"
    archive = folder / "release.tar"
    folder.mkdir(exist_ok=True)
    git("archive", f"--output={archive}", history.BASE)
    for tree, left_out in ((patched, ["--exclude=vllm"]), (unpatched, [])):
        tree.mkdir(exist_ok=True)
        # vLLM picks its platform by the installed version, which the egg-info hides.
        options = ["--anchored", "--exclude=vllm.egg-info", *left_out]
        command = ["tar", *options, "-xf", str(archive), "-C", str(tree)]
        run(command, failure=f"cannot unpack {archive}. Check that the disk has room.")
    archive.unlink()
    link(patched / "vllm", installed)
    for name in _CPU_LIBRARIES:
        link(unpatched / "vllm" / f"{name}.abi3.so", installed / "_C.abi3.so")
    patch = series.read_text(checkout.patches, table.baseline_patch)
    git("apply", "--unsafe-paths", f"--directory={unpatched}", stdin=patch)
    _write_stand_ins(table, folder / "hub", (patched, unpatched))
    return patched, unpatched


def _check_baseline(unpatched: Path) -> None:
    """A baseline that fails every test would excuse every failure of ours."""
    script = "from vllm.config import VllmConfig; VllmConfig()"
    run(
        _without_network([sys.executable, "-P", "-c", script]),
        env=_environment(unpatched),
        quiet=True,
        failure=f"upstream's Python in {unpatched} cannot configure an engine here, so "
        "it is no baseline. These tests need the cpu target (`make dev TARGET=cpu`), "
        f"and a baseline_patch in {TABLE} that is enough to run it.",
    )


def _write_stand_ins(table: Table, hub: Path, trees: Iterable[Path]) -> None:
    """A folder with a model's name, in the working directory, is taken before it."""
    from huggingface_hub import snapshot_download
    from transformers import AutoConfig

    patterns = [*_TOKENIZER_FILES, "*config.json"]
    source = snapshot_download(
        table.tokenizer, cache_dir=hub, allow_patterns=patterns, ignore_patterns="*/*"
    )
    for tree in trees:
        for name, fields in table.stand_ins.items():
            AutoConfig.for_model(**fields).save_pretrained(tree / name)
            for file in _TOKENIZER_FILES:
                shutil.copyfile(Path(source, file), tree / name / file)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tools.upstream_tests", description=__doc__
    )
    parser.add_argument(
        "files",
        nargs="*",
        metavar="FILE",
        help="one of upstream's test files, such as tests/test_envs.py (default: all "
        "that the table lists)",
    )
    table, checkout = Table.read(), Checkout()
    files = parser.parse_args().files or table.test_files
    run(
        _without_network(["true"]),
        failure="upstream's tests run without a network, which takes user namespaces. "
        "Allow those, or use a machine that does.",
    )
    folder = checkout.build / "upstream-tests" / checkout.pin.version
    failed = []
    with locked(folder):
        patched, unpatched = _prepare_trees(checkout, table, folder)
        _check_baseline(unpatched)
        announce(f"Running {len(files)} test files. Logs are in {folder / 'logs'}")
        for file in files:
            logs = folder / "logs" / file.removesuffix(".py").replace("/", ".")
            comparison = compare(file, patched, unpatched, logs)
            print(f"{file}: {comparison}", *comparison.faults, sep="\n  ", flush=True)
            if comparison.faults:
                failed.append(file)
    if failed:
        raise BuildError(f"upstream's tests found faults in {', '.join(failed)}.")


if __name__ == "__main__":
    main()
