"""Upstream takes "gfx9" to mean an MI200 or MI300. Each such place must be judged."""

import ast
import tomllib
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from tests.gcn.gfx9_uses import uses, uses_in
from tools.base.checkout import Checkout
from tools.extensions.exclusions import Exclusion, unlisted

GROUPS = tomllib.loads(Path(__file__).with_name("audit.toml").read_text())["group"]


@pytest.fixture(scope="module")
def found():
    return sorted(uses(Checkout().staged / "vllm"))


def test_every_use_has_a_verdict(found):
    judged = [Exclusion(group["uses"], group["verdict"]) for group in GROUPS]
    assert unlisted(found, judged) == [], "judge these in tests/gcn/audit.toml"


def test_no_verdict_outlives_its_use(found):
    patterns = [pattern for group in GROUPS for pattern in group["uses"]]
    assert [p for p in patterns if not any(fnmatchcase(u, p) for u in found)] == []


def test_the_overrides_that_verdicts_rest_on_exist_on_both_sides():
    def methods(path):
        nodes = ast.walk(ast.parse(path.read_text()))
        return {node.name for node in nodes if isinstance(node, ast.FunctionDef)}

    ours = methods(Checkout().root / "vllm/longtail/platform/gcn.py")
    upstreams = methods(Checkout().staged / "vllm/platforms/rocm.py")
    assert {g["overridden"] for g in GROUPS if "overridden" in g} <= ours & upstreams


@pytest.mark.parametrize(
    ("condition", "names"),
    [
        ("rocm.on_cdna()", ["on_cdna"]),
        ("not on_gfx90a()", ["on_gfx90a"]),
        ("'gfx9' in card.gcnArchName", ["gfx9", "gcnArchName"]),
        ("arch.startswith('gfx93')", ["gfx93"]),
        ("get_cdna_version() >= 2", ["get_cdna_version"]),
        ("TILES[get_cdna_version()]", ["get_cdna_version"]),
        (
            "torch.cuda.get_device_capability() > (8,)",
            ["torch.cuda.get_device_capability"],
        ),
        ("get_cdna_version() > 2 or arch == 'gfx942'", []),
    ],
)
def test_a_new_use_is_found(condition, names):
    source = f"def choose():\n    return {condition}"
    assert uses_in(source) == {f"choose:{name}" for name in names}
