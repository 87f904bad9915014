"""Which platform a HIP wheel takes, and whether it believes amdsmi."""

import sys
from unittest import mock

import pytest
import torch

from tools.packaging.targets import TARGETS
from tools.rehearsal.gcn import MI50
from tools.rehearsal.mock.amd import fake_amdsmi
from vllm.longtail.platform import chips, gcn_detection
from vllm.longtail.platform.chips import CHIPS
from vllm.platforms import resolve_current_platform_cls_qualname

OURS = "vllm.longtail.platform.gcn.GcnPlatform"


@pytest.fixture
def torch_sees_a_card(monkeypatch):
    """In the gfx906 wheel. Returns torch's answer, which would start HIP."""
    monkeypatch.setattr(gcn_detection, "wheel_chip", lambda: CHIPS["gfx906"])
    monkeypatch.setattr(torch.version, "hip", "7.2.0")
    monkeypatch.setattr(torch.cuda, "is_available", mock.Mock(return_value=True))
    with mock.patch.dict(sys.modules, amdsmi=None):
        yield torch.cuda.is_available


def test_each_hip_target_has_a_row():
    assert set(CHIPS) == {name for name in TARGETS if name.startswith("gfx")}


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
    monkeypatch.setattr(chips, "version", lambda package: version)
    assert chips.wheel_chip.__wrapped__() == chip


def test_upstream_takes_our_platform_with_no_amdsmi(torch_sees_a_card):
    assert resolve_current_platform_cls_qualname() == OURS


def test_a_sound_amdsmi_leaves_the_process_free_to_fork(torch_sees_a_card):
    sys.modules["amdsmi"] = fake_amdsmi(MI50, "gfx906")
    assert gcn_detection.gcn_platform() == OURS
    assert sys.modules["amdsmi"] and not torch_sees_a_card.called


@pytest.mark.parametrize("target", ["gfx9006", "gfx1036", "broken"])
def test_any_other_amdsmi_is_hidden_from_upstream(torch_sees_a_card, target):
    amdsmi = sys.modules["amdsmi"] = fake_amdsmi(MI50, target)
    if target == "broken":
        amdsmi.amdsmi_init = mock.Mock(side_effect=OSError("undefined symbol"))
    assert gcn_detection.gcn_platform() == OURS
    assert sys.modules["amdsmi"] is None


def test_no_card_or_the_wrong_torch_is_left_to_the_doctor(torch_sees_a_card):
    with mock.patch.object(torch.version, "hip", None):
        assert gcn_detection.gcn_platform() is None
    torch_sees_a_card.return_value = False
    assert gcn_detection.gcn_platform() is None


def test_a_broken_add_on_looks_absent(torch_sees_a_card, tmp_path, monkeypatch):
    (tmp_path / "lightop.py").write_text("raise SystemExit('built for another torch')")
    monkeypatch.syspath_prepend(tmp_path)
    gcn_detection.gcn_platform()
    with pytest.raises(ModuleNotFoundError):
        __import__("lightop")
