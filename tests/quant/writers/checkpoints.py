"""Checkpoints from the real quantizers, written once and kept in the cache.

The scripts here run in an environment of their own, one process for each writer.
"""

import hashlib
from functools import cache
from pathlib import Path

from safetensors.torch import load_file

from tests.quant import sources
from tests.quant.checkpoints import CheckpointPair, copy_with
from tests.support.environments import output_of, with_packages
from tools.base.cache import cache_dir, create_once
from tools.rehearsal.checkpoints import write_checkpoint

_HERE = Path(__file__).parent
_REQUIREMENTS = (
    *("llmcompressor==0.15.0", "auto-round==0.16.1"),
    *("gptqmodel==7.7.0", "nvidia-modelopt==0.49.0"),
    *("transformers==5.21.0", "numpy==2.4.6"),  # which all four accept
)
_VARIABLES = {
    "PYTHONPATH": str(_HERE.parents[2]),
    "GPTQMODEL_CPU_WORKERS": "2",  # on two cores it takes one, and then needs two
}
CASES = {
    "llm_compressor": (
        *("nvfp4", "nvfp4-and-fp8", "mxfp4", "w8a8", "w8a8-and-w4a8", "w4a16"),
        *("w8a16-and-w4afp8", "fp8"),
    ),
    "modelopt": (
        *("nvfp4", "nvfp4-and-fp8", "mxfp4"),
        *("fp8-and-its-cache", "fp8-channels", "fp8-blocks"),
    ),
    "auto_round": (
        *("as-gptq", "as-awq", "with-zero-points"),
        *("exported-to-gptq", "exported-to-awq"),
    ),
    "gptqmodel": ("activation-order", "dynamic", "v2-8-bits"),
}


def family_of(writer):
    # GPTQModel expects experts in every layer.
    return sources.EXPERTS if writer == "gptqmodel" else sources.DENSE_THEN_EXPERTS


def written(writer, case):
    """The checkpoint as its writer saved it, and one with that writer's own values."""
    folder = _all_cases(writer)
    return CheckpointPair(folder / case, folder / f"{case}-dequantized")


def values_of(writer, case):
    """The quantized matrices alone."""
    return load_file(_all_cases(writer) / f"{case}.safetensors")


@cache
def _all_cases(writer):
    scripts = [
        (_HERE / f"{name}.py").read_text() for name in ("common", f"with_{writer}")
    ]
    inputs = repr((_REQUIREMENTS, scripts, CASES[writer], family_of(writer).config))
    digest = hashlib.sha256(inputs.encode()).hexdigest()[:12]
    path = cache_dir() / "quantized" / f"{writer}-{digest}"
    return create_once(path, lambda folder: _write(writer, folder))


def _write(writer, folder):
    write_checkpoint(family_of(writer), source := folder / "source")
    environment = with_packages("quantizers", *_REQUIREMENTS)
    command = environment.python, "-m", f"tests.quant.writers.with_{writer}"
    output_of(environment.run(*command, source, folder, env=_VARIABLES))
    plain = load_file(source / "model.safetensors")
    for case in CASES[writer]:
        values = load_file(folder / f"{case}.safetensors")
        assert values and values.keys() <= plain.keys()
        copy_with(source, folder / f"{case}-dequantized", plain | values)
