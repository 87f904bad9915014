import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow  # it fetches docker-compose

PROFILES = {"in-process": {"api"}, "client-server": {"vlm-server", "api-client"}}


def option(service, name):
    command = service["command"]
    return command[command.index(name) + 1]


@pytest.mark.parametrize("profile", PROFILES)
def test_each_profile_serves_the_api_on_one_card(compose, profile):
    services = compose(profile)
    assert set(services) == PROFILES[profile]
    for service in services.values():
        (card,) = service["deploy"]["resources"]["reservations"]["devices"]
        assert (card["driver"], card["device_ids"]) == ("nvidia", ["0"])
        assert service["ipc"] == "host"
        assert [each["target"] for each in service["volumes"]] == ["/root/.cache/vllm"]
        assert option(service, "--host") == "0.0.0.0"
        assert f":{option(service, '--port')}/" in service["healthcheck"]["test"][-1]
    (api,) = (service for service in services.values() if "ports" in service)
    (port,) = api["ports"]
    assert (port["host_ip"], port["published"]) == ("127.0.0.1", "8000")
    assert str(port["target"]) == option(api, "--port")


def test_client_waits_for_a_server_that_leaves_it_room(compose):
    services = compose("client-server")
    server, client = services["vlm-server"], services["api-client"]
    assert option(server, "--gpu-memory-utilization") == "0.7"
    address = f"http://vlm-server:{option(server, '--port')}"
    assert option(client, "--vlm-server-url") == address
    assert client["depends_on"]["vlm-server"]["condition"] == "service_healthy"


def test_every_build_argument_can_be_given_and_otherwise_keeps_its_default(compose):
    build = compose("in-process")["api"]["build"]
    assert not any(build.get("args", {}).values())
    dockerfile = Path(build["context"], build["dockerfile"]).read_text()
    assert "ARG BASE_IMAGE=vllm-longtail:sm70\n" in dockerfile
    given = {name: name.lower() for name in re.findall(r"^ARG (\w+)", dockerfile, re.M)}
    assert compose("in-process", **given)["api"]["build"]["args"] == given
