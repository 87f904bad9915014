"""Two of upstream's warnings stay, but only where they mean something."""

import logging
import sys
from importlib.machinery import PathFinder

import pytest
import torch

from vllm.model_executor.models.utils import AutoWeightsLoader
from vllm.utils import import_utils


@pytest.fixture
def warnings():
    lines = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("vllm").addHandler(handler)
    yield lines
    logging.getLogger("vllm").removeHandler(handler)


@pytest.mark.parametrize(("stored", "count"), [(torch.bfloat16, 0), (torch.float32, 1)])
def test_only_the_cast_from_bfloat16_is_quiet(warnings, stored, count):
    layer = torch.nn.Linear(2, 2, bias=False, dtype=torch.half)
    AutoWeightsLoader(layer).load_weights([("weight", torch.ones(2, 2, dtype=stored))])
    assert layer.weight.eq(1).all()
    assert len(warnings) == count


@pytest.mark.parametrize(("broken", "count"), [(False, 0), (True, 1)])
def test_torchcodec_is_mentioned_only_if_broken(
    warnings, tmp_path, monkeypatch, broken, count
):
    if broken:
        (tmp_path / "torchcodec.py").write_text("import its_own_missing_library")
    for name in [name for name in sys.modules if name.startswith("torchcodec")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setattr(sys, "meta_path", [PathFinder])
    for cached in ("_has_module", "_has_module_spec"):
        uncached = getattr(import_utils, cached).__wrapped__
        monkeypatch.setattr(import_utils, cached, uncached)
    assert not import_utils.has_torchcodec_image_decoding()
    assert len(warnings) == count
