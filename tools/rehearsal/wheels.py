"""Read a wheel's ops from the sources and tables that it is built from."""

from itertools import chain
from typing import Any

from tools.base.checkout import Checkout
from tools.extensions import exclusions
from tools.extensions.language import Language
from tools.extensions.ops import read_ops
from tools.extensions.sources import extension_sources
from tools.rehearsal.machine import Wheel

# By import name: upstream's requirements that only NVIDIA's newer cards can use.
CUDA_13_PACKAGES = (
    *("cudnn", "cutlass", "cvcuda", "deep_gemm", "humming", "PyNvVideoCodec"),
    *("quack", "tilelang", "tokenspeed_mla", "torchcodec"),
)


def read_wheel(language: Language, target: str, **others: Any) -> Wheel:
    checkout, table = Checkout(), exclusions.load(language=language)
    sources = extension_sources(checkout.staged, table.sources, language=language)
    ops = read_ops(checkout.staged, chain(*sources.values()), language)
    unusable = {
        op: {"*": f"{op} has no implementation in the {target} wheel"}
        for op in ops.signatures.keys() - ops.implemented.keys()
    }
    for refusal in table.refusals:
        dtype = "torch.bfloat16" if refusal.only_bfloat16 else "*"
        unusable |= {op: {dtype: refusal.message(op)} for op in refusal.ops}
    return Wheel(
        version=f"{checkout.pin.version}+longtail{checkout.pin.revision}.{target}",
        extensions=tuple(name for name in sources if name.endswith("_libtorch")),
        signatures=ops.signatures,
        unusable_ops=unusable,
        **others,
    )
