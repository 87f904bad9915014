"""The V100's torch comes from PyTorch's index, unless pip has it from elsewhere."""

from urllib.parse import quote

import pytest

from tests.docker.test_protect import write_wheel
from tests.support.environments import with_only
from tests.tools.mirror import serve_mirror
from tools.base.errors import BuildError
from tools.packaging.torch_index import install_builds

REQUIRED = ["torch==2.14.0+cu126", "numpy"]


@pytest.fixture
def install(tmp_path, monkeypatch):
    """pip's own index has only the default build. The other stands for PyTorch's."""
    venv = with_only(tmp_path)
    (links := tmp_path / "links").mkdir()
    write_wheel(links, "torch-2.14.0")
    wheel = write_wheel(tmp_path, "torch-2.14.0+cu126")
    with serve_mirror() as index:
        page = f'<a href="/{wheel.name}">{wheel.name}</a>'.encode()
        index.files = {
            "/cu126/torch/": page,
            f"/{quote(wheel.name)}": wheel.read_bytes(),
        }
        monkeypatch.delenv("PIP_EXTRA_INDEX_URL", raising=False)
        monkeypatch.setenv("PIP_CONFIG_FILE", "/dev/null")
        monkeypatch.setenv("PIP_INDEX_URL", f"{index.url()}/empty")
        monkeypatch.setenv("PIP_FIND_LINKS", str(links))
        monkeypatch.setenv("no_proxy", "127.0.0.1")

        def run():
            install_builds(
                venv.site_packages.parents[2], REQUIRED, f"{index.url()}/cu126"
            )
            return [path.stem for path in venv.site_packages.glob("torch-*")]

        yield run, index, links


def test_pytorchs_index_is_asked_with_no_setting(install):
    run, _, _ = install
    assert run() == ["torch-2.14.0+cu126"]


def test_a_folder_of_wheels_replaces_it(install):
    run, index, links = install
    write_wheel(links, "torch-2.14.0+cu126")
    assert run() == ["torch-2.14.0+cu126"]
    assert index.count("/cu126/torch/") == 0


def test_out_of_reach_it_names_both_ways_round(install):
    run, index, _ = install
    index.files = {}
    with pytest.raises(BuildError, match=r"PIP_EXTRA_INDEX_URL.*PIP_FIND_LINKS"):
        run()
