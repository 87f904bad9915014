"""Everything that lists chips takes them from the table of hardware."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support.kfd import K100_AI, write_machine
from tools import chip_table
from tools.base.checkout import Checkout
from tools.base.errors import BuildError
from tools.base.hardware import table

ROOT = Checkout().root
PAGE = chip_table.PAGE.read_text("utf-8")
# What the build and the doctor make of the machine in sys.argv[1].
READERS = """
import json, sys
from pathlib import Path

from tools.hip.toolkit import _needs_dtk
from tools.packaging import detect
from tools.packaging.recipes import RECIPES
from vllm.longtail.doctor import amd
from vllm.longtail.doctor.facts import Facts, Host, Torch, Wheel
from vllm.longtail.doctor.rules import diagnose
from vllm.longtail.hardware.table import target_of

amd.ROOT = Path(sys.argv[1])
driver = amd.read_driver()

def fixes(target):
    version = f"1.0+longtail1.{target}"
    facts = Facts(
        Wheel(version, target_of(version), (), {}),
        Torch("2.11.0", None, (), {}, "2.2.6", hip="7.2.0"),
        driver,
        amd.select(driver.cards, {}),
        Host("python", "3.12", False, False, None, "gcc", "include", None),
        packages={},
    )
    return [finding.command.partition(" && ")[0] for finding in diagnose(facts)]

recipe = RECIPES[detect.choose(detect.find_cards(amd.ROOT))]
name = recipe.target.name
print(json.dumps({
    "build": [name, recipe.arch, _needs_dtk([name])],
    "card": driver.cards[0].name,
    "with its wheel": fixes(name),
    "with another": fixes("gfx928"),
}))
"""


def test_the_page_is_current():
    current = chip_table.with_current_table(PAGE)
    assert current == PAGE, "run `python -m tools.chip_table`"


def test_the_page_explains_each_check_and_names_each_unsupported_chip():
    for check in {check for chip in table.CHIPS.values() for check in chip.checks}:
        assert f"\n| {check} | " in PAGE
    for chip in table.UNSUPPORTED_CHIPS.values():
        assert f"No wheel is for the {chip.cards}" in PAGE


def test_a_page_with_no_place_for_the_table_is_refused():
    with pytest.raises(BuildError, match="Put them back"):
        chip_table.with_current_table("# Hardware\n")


def test_adding_a_chip_is_one_row(tmp_path):
    copy = tmp_path / "checkout"
    for folder in ("tools", "vllm/longtail"):
        ignore = shutil.ignore_patterns("__pycache__", "*.so*")
        shutil.copytree(ROOT / folder, copy / folder, ignore=ignore)
    (copy / "vllm/__init__.py").touch()  # so that it wins over the installed vLLM
    page = copy / "docs/hardware.md"
    page.parent.mkdir()
    page.write_text(PAGE)
    row = PAGE.partition("```toml\n")[2].partition("```")[0]
    rows = copy / "vllm/longtail/hardware/table.toml"
    rows.write_text(rows.read_text().replace("[chips]\n", f"[chips]\n{row}"))
    card = K100_AI | {"gfx_target_version": 90309}
    machine = write_machine(tmp_path / "machine", [card])

    def python(*arguments):
        command = [sys.executable, *arguments]
        return subprocess.check_output(command, cwd=copy, env={"PATH": ""}, text=True)

    assert json.loads(python("-c", READERS, machine)) == {
        "build": ["gfx939", "gcn", True],
        "card": "A new DCU",
        "with its wheel": [],
        "with another": ["make wheel TARGET=gfx939"],
    }
    assert {
        "target": "gfx939",
        "dockerfile": "docker/Dockerfile.hip",
        "base-image": "hygon",
        "torch-index": "",
    } in json.loads(python("-m", "tools.release", "matrix", "--dtk=hygon"))
    python("-m", "tools.chip_table")
    assert "| A new DCU | `gfx939` | `gfx939` |" in " ".join(page.read_text().split())
