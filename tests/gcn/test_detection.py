"""Which platform a HIP wheel takes, and whether it believes amdsmi."""

import sys
from unittest import mock

import pytest
import torch

from tools.rehearsal.gcn import MI50
from tools.rehearsal.mock.amd import fake_amdsmi
from vllm.longtail.common import add_ons, device
from vllm.longtail.hardware.table import CHIPS, target_of
from vllm.longtail.platform import gcn_detection, selection
from vllm.plugins import plugins_to_load

OURS = "vllm.longtail.platform.gcn.GcnPlatform"
UPSTREAMS = "upstream.Choice"


def chosen_platform():
    return selection.choose_platform(lambda: UPSTREAMS)


@pytest.fixture
def torch_sees_a_card(monkeypatch):
    """In the gfx906 wheel. Returns torch's answer, which would start HIP."""
    monkeypatch.setattr(selection, "hip_wheel_chip", lambda: CHIPS["gfx906"])
    monkeypatch.setattr(add_ons, "_hidden", set())
    monkeypatch.setattr(torch.version, "hip", "7.2.0")
    monkeypatch.setattr(torch.cuda, "is_available", mock.Mock(return_value=True))
    gcn_detection.amdsmi_lists_only.cache_clear()
    with mock.patch.dict(sys.modules, amdsmi=None):
        yield torch.cuda.is_available


@pytest.mark.parametrize(
    ("version", "chip"),
    [
        ("0.35.0+longtail1.gfx90a", CHIPS["gfx90a"]),
        ("0.35.0+longtail1.gfx928", CHIPS["gfx928"]),
        ("0.35.0+longtail1.sm70", None),
        ("0.35.0", None),
    ],
)
def test_the_wheel_names_the_chip(monkeypatch, version, chip):
    monkeypatch.setattr(device, "installed_target", lambda: target_of(version))
    assert device.hip_wheel_chip() == chip


def test_our_platform_needs_no_amdsmi(torch_sees_a_card):
    assert chosen_platform() == OURS


def test_a_sound_amdsmi_leaves_the_process_free_to_fork(torch_sees_a_card):
    sys.modules["amdsmi"] = fake_amdsmi(MI50, "gfx906")
    assert chosen_platform() == OURS
    assert not torch_sees_a_card.called


@pytest.mark.parametrize("target", ["gfx9006", "gfx1036", "broken"])
def test_any_other_amdsmi_gives_way_to_torch(torch_sees_a_card, target):
    amdsmi = sys.modules["amdsmi"] = fake_amdsmi(MI50, target)
    if target == "broken":
        amdsmi.amdsmi_init = mock.Mock(side_effect=OSError("undefined symbol"))
    assert chosen_platform() == OURS
    assert torch_sees_a_card.called
    assert sys.modules["amdsmi"] is amdsmi


def test_no_card_or_the_wrong_torch_is_left_to_the_doctor(torch_sees_a_card):
    with mock.patch.object(torch.version, "hip", None):
        assert chosen_platform() == UPSTREAMS
    torch_sees_a_card.return_value = False
    assert chosen_platform() == UPSTREAMS


def test_a_broken_add_on_looks_absent(torch_sees_a_card, tmp_path, monkeypatch):
    (tmp_path / "lightop.py").write_text("raise SystemExit('built for another torch')")
    monkeypatch.syspath_prepend(tmp_path)
    chosen_platform()
    with pytest.raises(ModuleNotFoundError):
        __import__("lightop")


def test_only_the_vendors_plugin_is_skipped(torch_sees_a_card, tmp_path, monkeypatch):
    (info := tmp_path / "plugins-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugins\nVersion: 1\n")
    entries = "[group]\nhcu = vllm_hcu.patches:register\nown = own:register"
    (info / "entry_points.txt").write_text(entries)
    monkeypatch.syspath_prepend(tmp_path)
    assert {plugin.name for plugin in plugins_to_load("group")} == {"hcu", "own"}
    chosen_platform()
    assert [plugin.name for plugin in plugins_to_load("group")] == ["own"]
