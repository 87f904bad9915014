import subprocess

import pytest

import vllm


@pytest.mark.slow
def test_documented_install_keeps_our_vllm_and_its_torch(mineru):
    added = {path.name.split("-")[0] for path in mineru.site_packages.glob("*-info")}
    assert {"mineru", "mineru_vl_utils"} <= added
    assert not added & {"vllm", "torch", "torchvision", "triton", "transformers"}
    assert not [name for name in added if name.startswith("nvidia")]
    code = "from importlib.metadata import version; print(version('vllm'))"
    found = subprocess.check_output([mineru.python, "-c", code], text=True)
    assert found.strip() == vllm.__version__


@pytest.mark.slow
def test_extra_that_wants_another_vllm_fails(mineru):
    result = mineru.pip("install", "--dry-run", "mineru[all]")
    assert result.returncode != 0
    assert "depends on vllm<" in result.stdout
    assert f"(constraint) vllm=={vllm.__version__}" in result.stdout
