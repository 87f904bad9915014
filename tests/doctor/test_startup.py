"""A fatal mismatch stops `vllm serve` and `LLM(...)` with the doctor's own words."""

import json
from types import SimpleNamespace

import pytest

from vllm.longtail.doctor import rules, startup
from vllm.longtail.doctor.findings import Finding, Severity

CUDA_13_TORCH = {
    "torch": ("2.14.1+cu130", "13.0", ["sm_75", "sm_80"]),
    # The loader's real error follows: there is no libcudart.so.12.
    "extensions_load": False,
}
CUDA_12_8_TORCH = {"torch": ("2.14.0+cu128", "12.8", ["sm_75", "sm_80"])}
HIDDEN = {"environment": {"CUDA_VISIBLE_DEVICES": ""}}
P400, V100 = ("Quadro P400", (6, 1)), ("Tesla V100-PCIE-16GB", (7, 0))


def doctors_message(machine, code, changes):
    result = machine("doctor", "--json", **changes)
    assert result.returncode == 1, result
    (finding,) = json.loads(result.stdout)["findings"]
    assert finding["code"] == code
    return str(Finding(**finding))


@pytest.mark.engine
@pytest.mark.parametrize(
    ("code", "changes"),
    [
        ("wrong-torch", CUDA_13_TORCH),
        ("wrong-wheel", {"cards": [("NVIDIA A100", (8, 0))]}),
        ("old-driver", {"driver": ("470.256.02", 11040)}),
        ("no-card", {"cards": None}),
        ("cards-hidden", HIDDEN),
        ("mixed-cards", {"cards": [P400, V100]}),
        ("no-c-compiler", {"environment": {"CC": "/no/such/cc"}}),
    ],
)
def test_serve_stops_with_the_doctors_message(machine, code, changes):
    result = machine("serve", "no/such-model", **changes)
    assert result.returncode == 1
    assert doctors_message(machine, code, changes) in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.engine
def test_a_home_built_image_is_told_which_package_lacks_sm70_code(
    machine, cuda_library
):
    extension = cuda_library(80, "sm_80,compute_80")
    result = machine("serve", "no/such-model", extension=extension)
    assert result.returncode == 1
    assert "vllm, in vllm/_C_stable_libtorch.abi3.so, has no sm70 code" in result.stderr


@pytest.mark.engine
@pytest.mark.parametrize("changes", [CUDA_13_TORCH, CUDA_12_8_TORCH])
def test_llm_raises_the_doctors_message(machine, changes):
    result = machine("LLM", **changes)
    assert result.returncode == 70
    assert "MismatchError: vLLM cannot run here" in result.stderr
    assert doctors_message(machine, "wrong-torch", changes) in result.stderr
    assert "--extra-index-url https://download.pytorch.org/whl/cu126" in result.stderr
    assert "torch==2.14.0+cu126" in result.stderr
    assert "ImportError" not in result.stderr


@pytest.mark.engine
def test_a_healthy_machine_gets_as_far_as_the_model(machine):
    result = machine("LLM")
    assert result.returncode == 70
    assert "in create_engine_config" in result.stderr
    assert "config.json" in result.stderr
    assert "MismatchError" not in result.stderr


@pytest.fixture
def cards_hidden(monkeypatch):
    finding = Finding("cards-hidden", Severity.FATAL, "Hidden.", "Show them", "unset")
    monkeypatch.setattr(rules, "diagnose", lambda _: [finding])


@pytest.mark.parametrize(
    "command",
    [
        "serve --help=all",
        "serve model --distributed-executor-backend=ray",
        "bench serve",
        "chat",
    ],
)
def test_commands_that_need_no_visible_card_go_on(cards_hidden, command):
    startup.check_command(command.split())
    with pytest.raises(SystemExit, match="Hidden"):
        startup.check_command(["serve", "model"])


def test_an_engine_on_ray_needs_no_visible_card(cards_hidden):
    arguments = SimpleNamespace(
        device_ids=None, data_parallel_backend="mp", distributed_executor_backend="ray"
    )
    startup.check_engine(arguments)
    arguments.distributed_executor_backend = None
    with pytest.raises(startup.MismatchError, match="Hidden"):
        startup.check_engine(arguments)
