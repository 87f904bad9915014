"""The doctor on AMD cards and Hygon DCUs, from files laid out as their drivers'."""

import json
import shutil
from dataclasses import replace

import pytest

from tests.support.kfd import INTEGRATED, K100_AI, MI50, Z100L, write_machine
from vllm.longtail.doctor import amd
from vllm.longtail.doctor.facts import Facts, Host, Torch, Wheel
from vllm.longtail.doctor.rules import diagnose
from vllm.longtail.hardware import kfd
from vllm.longtail.hardware.table import TARGETS

BUILDS = {"torch": "2.11.0+das.opt1.dtk2610", "triton": "3.6.0+das.dtk2610"}
TORCH = Torch("2.11.0", None, ("gfx906", "gfx928"), {}, "2.2.6", "7.2.0", BUILDS)
HOST = Host("/bin/python", "3.12", False, False, None, "/bin/gcc", "/include", 2**33)


@pytest.fixture
def examine(tmp_path, monkeypatch):
    monkeypatch.setattr(amd, "ROOT", tmp_path)

    def run(
        cards=(K100_AI,),
        target="gfx928",
        environment=None,
        toolkit="26.10",
        without=None,
        denied=(),
        torch=None,
        wheel=None,
        add_ons=None,
        in_container=False,
    ):
        write_machine(tmp_path, cards, toolkit)
        if without:
            shutil.rmtree(tmp_path / without)
        # Permissions do not bind root, who may be running the tests.
        monkeypatch.setattr(
            kfd, "may_open", lambda path: path.exists() and path.name not in denied
        )
        driver = amd.read_driver()
        row = TARGETS[target.partition(".")[0]]
        installed = Wheel(f"0.36.0+longtail1.{target}", row, (), {})
        toolkit = amd.installed_toolkit({})
        facts = Facts(
            replace(installed, **wheel or {}),
            replace(TORCH, **torch or {}),
            driver,
            amd.select(driver.cards, environment or {}),
            replace(HOST, hip_toolkit=toolkit, in_container=in_container),
            {},
            add_ons or {},
        )
        return diagnose(facts)

    return run


def hip(value, **more):
    return {"environment": {"HIP_VISIBLE_DEVICES": value, **more}}


@pytest.mark.parametrize(
    "machine",
    [
        {},
        {"toolkit": "26.10.1", "add_ons": {"lightop": "0.7+das.dtk2610.torch2110"}},
        {"toolkit": "26.04", "torch": {"builds": {"torch": "2.11.0+das.opt1.dtk2604"}}},
        {"cards": [K100_AI | {"device": {"product_name": "K500SM_AI"}}]},
        {"cards": [K100_AI | {"gfx_target_version": 0}]},
        {"cards": [K100_AI] * 2, "denied": ["renderD129"]},
        {"cards": [INTEGRATED, K100_AI], **hip("1")},
        {"cards": [INTEGRATED, K100_AI], **hip("0", ROCR_VISIBLE_DEVICES="1")},
        {"environment": {"ROCR_VISIBLE_DEVICES": "GPU-0000000000000009"}},
        hip(""),
        {"torch": {"architectures": ()}},
        {
            "cards": [MI50],
            "target": "gfx906",
            "toolkit": None,
            "torch": {"architectures": ["gfx9-generic"], "builds": {"triton": "3.8.0"}},
        },
    ],
)
def test_a_machine_that_works_has_no_finding(examine, machine):
    assert examine(**machine) == []


@pytest.mark.parametrize(
    ("machine", "expected", "text"),
    [
        ({"without": "dev"}, "fatal no-card", "dmesg"),
        ({"without": "dev", "in_container": True}, "fatal no-card", "/dev/mkfd"),
        ({"cards": []}, "fatal no-card", "lists none"),
        ({"without": "sys/class"}, "warning faulty-card", "topology"),
        ({"without": "dev/dri"}, "warning faulty-card", "/dev/dri"),
        ({"denied": ["kfd"]}, "fatal no-access", "usermod"),
        (
            {"denied": ["renderD128"], "in_container": True},
            "fatal no-access",
            '--group-add "$(stat -c %g /dev/dri/renderD128)"',
        ),
        ({"cards": [MI50]}, "fatal wrong-wheel", "--no-deps dist/vllm-*.gfx906-"),
        (
            {"cards": [MI50 | {"gfx_target_version": 90402}]},
            "fatal wrong-wheel",
            "upstream vLLM",
        ),
        ({"target": "cpu"}, "warning wrong-wheel", "make wheel TARGET=gfx928"),
        ({"target": "gfx928.compilecheck"}, "fatal compile-check", "make wheel"),
        (hip("4"), "fatal cards-hidden", "export HIP_VISIBLE_DEVICES=0"),
        ({"cards": [INTEGRATED, K100_AI]}, "fatal mixed-cards", "DEVICES=1"),
        ({"torch": {"hip": None, "cuda": "13.0"}}, "fatal wrong-torch", "not built"),
        ({"torch": {"version": "2.9.0"}}, "fatal wrong-torch", "needs 2.11 or newer"),
        ({"torch": {"version": "2.9.0"}}, "fatal wrong-torch", "DTK 26.04 or newer"),
        ({"cards": [Z100L], "target": "gfx906"}, "fatal wrong-wheel", "wrong answers"),
        ({"torch": {"architectures": ["gfx90a"]}}, "fatal wrong-torch", "no gfx928"),
        (
            {"torch": {"companions": {"torchvision": "0.29.2+cu130"}}},
            "fatal wrong-torch",
            "built for CUDA",
        ),
        ({"torch": {"builds": {"triton": "3.8.0"}}}, "warning wrong-triton", "3.8.0"),
        ({"wheel": {"has_xgrammar": False}}, "fatal no-xgrammar", "--no-deps"),
        ({"toolkit": "26.04"}, "warning wrong-toolkit", "/opt/dtk-26.10/env.sh"),
        (
            {"add_ons": {"lmslim": "0.3.1+das.dtk2604"}},
            "warning stale-add-on",
            "uninstall lmslim",
        ),
        (
            {"add_ons": {"flash_attn": "2.6+das.dtk2610.torch290"}},
            "warning stale-add-on",
            "another torch",
        ),
    ],
)
def test_each_mismatch_has_one_finding_and_its_fix(examine, machine, expected, text):
    (finding,) = examine(**machine)
    assert f"{finding.severity} {finding.code}" == expected
    assert text in str(finding)


def test_flash_attn_is_never_to_be_removed(examine):
    (finding,) = examine(add_ons={"flash_attn": "2.8.3+das.opt1.dtk2604.torch290"})
    assert finding.remedy.startswith("Keep it")
    assert "uninstall" not in str(finding)


@pytest.mark.parametrize(
    ("card", "codes"),
    [(Z100L, ["wrong-wheel"]), (MI50 | {"gfx_target_version": 90000}, [])],
)
def test_a_z100l_cannot_be_passed_off_as_gfx906(examine, monkeypatch, card, codes):
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "9.0.6")
    assert [finding.code for finding in examine([card], "gfx906")] == codes


@pytest.fixture
def dcus(machine, tmp_path):
    """Run `vllm ...` beside two K100-AIs, whose kernels run on the host executor."""

    def run(*command, threads=1024, target="gfx928", cards=(K100_AI,) * 2, **changes):
        root = write_machine(tmp_path, cards, "26.10")
        chip = target.partition(".")[0]
        return machine(
            *command,
            target=target,
            extension=root / "dev/kfd",
            cards=None,
            torch=("2.11.0", None, []),
            hip={"root": str(root), "chip": chip, "threads": threads},
            **changes,
        )

    return run


@pytest.mark.engine
def test_healthy_dcus_are_described_and_pass_the_self_test(dcus):
    result = dcus("doctor", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"]) == (0, True), report["findings"]
    driver = report["driver"]
    assert (driver["vendor"], driver["version"]) == ("Hygon", "6.3.16-V1.1.0c")
    assert driver["cards"][1] == {
        "index": 1,
        "name": "Hygon K100-AI",
        "architecture": "gfx928",
        "memory_bytes": 64 << 30,
        "uuid": "GPU-000000000000000a",
        "wave_size": 64,
        "numa_node": None,
    }
    assert report["host"]["hip_toolkit"] == "DTK 26.10"
    for test in report["self_tests"]:
        assert [check["passed"] for check in test["checks"]] == [True] * 6
    assert [test["device"] for test in report["self_tests"]] == ["card 0", "card 1"]
    # This Triton is the index's, but it has run the kernel, and that is what counts.
    assert "wrong-triton" not in [finding["code"] for finding in report["findings"]]


@pytest.mark.engine
def test_an_mi50s_triton_is_judged_by_compiling(dcus):
    mi50 = {"cards": [MI50], "target": "gfx906"}
    result = dcus("doctor", triton_target=("hip", "gfx906", 64), **mi50)
    assert result.returncode == 0, result.stdout
    assert "Triton passed (card 0)" in " ".join(result.stdout.split())
    # Triton 3.8 refuses this chip as 3.6 and 3.7 refuse gfx906.
    result = dcus("doctor", triton_target=("hip", "gfx900", 64), **mi50)
    assert result.returncode == 1
    assert "fatal [triton-fails]" in result.stdout
    assert "unsupported target: 'gfx900'" in result.stdout
    assert "install --no-deps triton==3.8.0" in result.stdout


@pytest.mark.engine
def test_an_abort_in_rocblas_is_not_blamed_on_the_card(dcus):
    printed = (
        "\nrocBLAS error: Cannot read /venv/torch/lib/rocblas/library/"
        "TensileLibrary.dat: Illegal seek for GPU arch : gfx906\n"
        " List of available TensileLibrary Files :"
    )
    broken = "__matmul__", printed, None
    result = dcus("doctor", "--json", cards=[MI50], target="gfx906", broken=broken)
    finding = json.loads(result.stdout)["findings"][0]
    assert (result.returncode, finding["code"]) == (1, "wrong-rocblas")
    assert '(Aborted). It printed "rocBLAS error: Cannot read' in finding["problem"]
    assert finding["command"].startswith("docker pull aiinfos/vllm-gfx906-mobydick:")


@pytest.mark.engine
def test_kernels_that_run_only_256_of_their_threads_fail_the_self_test(dcus):
    result = dcus("doctor", threads=256)
    assert result.returncode == 1
    assert "found that wide_norm gave wrong results." in result.stdout
    assert "Hygon K100-AI, gfx928, 64 GiB, waves of 64" in result.stdout


@pytest.mark.engine
@pytest.mark.parametrize(
    ("target", "complaint"),
    [("sm70", "make wheel TARGET=gfx928"), ("gfx928.compilecheck", "compile check")],
)
def test_serve_stops_at_once_on_the_wrong_wheel(dcus, target, complaint):
    result = dcus("serve", "no-such-model", target=target)
    assert result.returncode == 1
    assert complaint in result.stderr
    assert "Traceback" not in result.stderr
