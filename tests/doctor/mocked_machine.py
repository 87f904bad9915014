"""The real `vllm` command on a described machine. `run` needs a process of its own."""

import faulthandler
import os
import sys
import time
import types
from pathlib import Path
from unittest import mock

import torch

# These would refuse to import beside the mocked torch.
import torchaudio  # noqa: F401
import torchvision  # noqa: F401
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction


def mock_driver(cards, driver, cuda):
    torch.cuda._device_count_nvml = lambda: len(cards)
    mock.patch.multiple(
        "vllm.third_party.pynvml",
        nvmlInit=lambda: time.sleep(3600 if driver == "hangs" else 0),
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: len(cards),
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetName=lambda index: cards[index][0],
        nvmlDeviceGetCudaComputeCapability=lambda index: tuple(cards[index][1]),
        nvmlDeviceGetUUID=lambda index: f"GPU-{index}",
        nvmlDeviceGetMemoryInfo=lambda _: types.SimpleNamespace(total=32 * 2**30),
        nvmlDeviceGetP2PStatus=lambda *_: 5,  # not supported
        nvmlSystemGetDriverVersion=lambda: driver,
        nvmlSystemGetCudaDriverVersion_v2=lambda: cuda,
    ).start()


def remove_driver():
    from vllm.third_party import pynvml

    error = pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    mock.patch.object(pynvml, "nvmlInit", side_effect=error).start()


def mock_torch(version, cuda, architectures, triton_target=None):
    torch.__version__ = type(torch.__version__)(version)
    torch.version.cuda = cuda
    torch.cuda.get_arch_list = lambda: architectures
    # The card's memory is the host's, so the host executor's kernels run on it.
    move = torch.Tensor.to
    cards = ("cuda",), ("cuda:0",)
    torch.Tensor.to = lambda t, *a, **k: move(t, *(["cpu"] if a in cards else a), **k)
    mock_triton(triton_target)


def mock_triton(target):
    """A launch runs in Triton's interpreter, after a real compile if given a target."""
    compile_only = JITFunction.run

    def launch(kernel, *arguments, grid, warmup):
        if target:
            triton.runtime.driver.set_active(
                types.SimpleNamespace(
                    get_current_device=lambda: 0,
                    get_current_stream=lambda _: 0,
                    get_current_target=lambda: GPUTarget(*target),
                )
            )
            compile_only(kernel, *arguments, grid=grid, warmup=True)
        # Such as tl.sum, which is itself a kernel's function.
        JITFunction.__call__ = lambda f, *a, **k: InterpretedFunction(f.fn)(*a, **k)
        InterpretedFunction(kernel.fn).run(*arguments, grid=grid, warmup=warmup)

    JITFunction.run = launch


def mock_nccl(replace=setattr):
    """The processes and their all-reduce are real, over gloo."""
    start = torch.distributed.init_process_group
    replace(torch.distributed, "init_process_group", lambda _, **k: start("gloo", **k))
    replace(torch.cuda, "set_device", lambda _: None)
    replace(torch.cuda, "synchronize", lambda: None)


def break_library(name, printed, error):
    """It prints as native code does, and raises `error`, or aborts if there is none."""

    def fail(*_, **__):
        if name == "all_reduce" and os.environ.get("NCCL_P2P_DISABLE") == "1":
            return working(*_, **__)
        os.write(2, printed.encode())
        if error is None:
            os.abort()
        raise RuntimeError(error)

    owners = {"run": JITFunction, "all_reduce": torch.distributed}
    owner = owners.get(name, torch.Tensor)
    working = getattr(owner, name)
    setattr(owner, name, fail)


def mock_extensions():
    for name in ("_C_stable_libtorch", "_moe_C_stable_libtorch"):
        sys.modules[f"vllm.{name}"] = types.ModuleType(name)
    # The engine asks these as it imports.
    for kind in ("fp8", "block_fp8", "fp4"):
        setattr(torch.ops._C, f"cutlass_scaled_mm_supports_{kind}", lambda _: False)
    # The sm70 wheel does not install it, though this environment may have it.
    sys.modules["torchcodec"] = None


def mock_hip(root, chip, threads):
    """A torch for HIP, and upstream's widest norm, of whose threads `threads` run."""
    from vllm.longtail.doctor import amd

    amd.ROOT = Path(root)
    torch.version.hip = "7.2.0"
    torch._C._cuda_getArchFlags = lambda: f"gfx900 {chip}:xnack-"

    def rms_norm(output, x, weight, epsilon):
        done = x.shape[1] * threads // 1024
        normed = torch.rms_norm(x.float(), x.shape[1:], weight.float(), epsilon)
        output[:, :done] = normed[:, :done]

    torch.ops._C.rms_norm = rms_norm


def mock_check():
    """The engine's check, of a few kernels. tests/tuning/ has it check them all."""
    from tools.rehearsal.mock import forked_check
    from vllm.longtail.tuning.check import catalogue

    forked_check.install()
    few, whole = (
        ("head64_fp16", "int4_torch", "torch_matmul", "wide_norm"),
        catalogue.for_card,
    )
    catalogue.for_card = lambda needs: [k for k in whole(needs) if k.name in few]
    torch.cuda.get_device_properties = lambda _: types.SimpleNamespace(
        name="card",
        multi_processor_count=80,
        uuid=os.environ.get("CUDA_VISIBLE_DEVICES"),
        **dict.fromkeys(["pci_domain_id", "pci_bus_id", "pci_device_id"], 0),
    )


def break_attention(fault, card):
    from vllm.longtail import kernels

    kernels.load()
    attend = torch.ops.longtail.paged_attention

    def faulty(output, *arguments, **options):
        attend(output, *arguments, **options)
        if os.environ["CUDA_VISIBLE_DEVICES"] != card:
            return
        if fault == "wrong":
            output[-1, -1, -1] += 0.05
        elif fault == "hang":
            time.sleep(3600)
        elif fault == "crash":
            os.abort()
        else:
            raise RuntimeError(f"{fault}\nGeneral advice.")

    torch.ops.longtail.paged_attention = faulty


def run(scenario):
    faulthandler.disable()  # as for a user, or its lines would be in the report
    os.environ.update(scenario["environment"], HF_HUB_OFFLINE="1")
    sys.path.insert(0, scenario["site"])
    import vllm

    if scenario["cards"] is None:
        remove_driver()
    else:
        mock_driver(scenario["cards"], *scenario["driver"])
    mock_torch(*scenario["torch"], scenario["triton_target"])
    mock_nccl()
    if scenario["hip"]:
        mock_hip(**scenario["hip"])
    # Initialising CUDA here would break the workers that the engine forks.
    torch.cuda._lazy_init = lambda: os._exit(99)
    if scenario["extensions_load"]:
        mock_extensions()
    if scenario["command"][0] == "doctor":
        mock_check()
    if scenario["fault"]:
        break_attention(*scenario["fault"])
    if scenario["broken"]:
        break_library(*scenario["broken"])
    if not scenario["real_paths"]:  # They take seconds to import.
        from vllm.longtail.doctor import examination

        examination.choose_paths = lambda _: examination.Paths(*"-----")

    if scenario["command"] == ["LLM"]:
        vllm.LLM(scenario["no_model"])
    else:
        from vllm.entrypoints.cli.main import main

        sys.argv = ["vllm", *scenario["command"]]
        main()
