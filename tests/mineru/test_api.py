"""The compose file's commands, on the cpu wheel."""

import io
from contextlib import contextmanager

import httpx
import pytest

from tests.mineru import models
from tests.support.servers import ENGINE_ENVIRONMENT, free_port, running

pytestmark = pytest.mark.engine

# MinerU forbids a run of 100 tokens to occur twice.
EXPECTED = " ".join(100 * models.WORD.split())
ON_THIS_MACHINE = ENGINE_ENVIRONMENT | {
    "HF_HUB_OFFLINE": "1",
    "NO_PROXY": "127.0.0.1",
    # Only for a quicker start, since MinerU passes the engine no flags.
    "TORCH_COMPILE_DISABLE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # Without a card MinerU takes the memory for 1 GB, and asks for six times that.
    "MINERU_VIRTUAL_VRAM_SIZE": "16",
}


@pytest.fixture
def start(mineru, tmp_path, monkeypatch):
    home = models.write_home(tmp_path / "home")
    monkeypatch.chdir(tmp_path)  # where MinerU's API keeps uploads

    @contextmanager
    def start(service, changes=None, env=None):
        command, port = service["command"], free_port()
        own_port = command[command.index("--port") + 1]
        changes = {"0.0.0.0": "127.0.0.1", own_port: str(port), **(changes or {})}
        arguments = [changes.get(argument, argument) for argument in command]
        env = ON_THIS_MACHINE | home | (env or {})
        with running([mineru.program("mineru-kit"), *arguments], port, env) as server:
            health = service["healthcheck"]["test"][-1].replace(own_port, str(port))
            httpx.get(health, trust_env=False).raise_for_status()
            yield server

    return start


def parse_page(api, **options):
    models.page().save(file := io.BytesIO(), "PNG")
    response = httpx.post(
        f"{api.url}/v1/file_parse",
        params=options,
        files={"files": ("page.png", file.getvalue())},
        timeout=None,
        trust_env=False,
    )
    assert response.status_code == 200, response.text
    return response.json()["files"][0]["content"]["markdown"].strip()


@pytest.mark.exhaustive
def test_page_is_parsed_in_process(compose, start, tmp_path):
    # MinerU passes its processor only on a card. Here it is a plugin.
    (info := tmp_path / "plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    entry = "mineru = mineru_vl_utils:MinerULogitsProcessor"
    (info / "entry_points.txt").write_text(f"[vllm.logits_processors]\n{entry}")
    with start(compose("in-process")["api"], env={"PYTHONPATH": str(tmp_path)}) as api:
        assert parse_page(api) == EXPECTED
        # At this tier the vision model finds the layout too.
        assert parse_page(api, tier="advanced") == EXPECTED


def test_page_is_parsed_through_the_server(compose, start):
    services = compose("client-server")
    with (
        start(services["vlm-server"]) as server,
        start(services["api-client"], {"http://vlm-server:30000": server.url}) as api,
    ):
        assert parse_page(api) == EXPECTED
        assert parse_page(api, tier="advanced") == EXPECTED
