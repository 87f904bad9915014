"""Upstream's quantization configs, sending their layers to our kernels.

They are subclasses because models ask which kind of config they were given. Upstream
still parses the config. By then settings.py has refused the fields that no wheel reads.
"""

from vllm.longtail.quant.configs import modelopt
from vllm.longtail.quant.configs.auto_round import WeightOnlyAutoRoundConfig
from vllm.longtail.quant.configs.awq import WeightOnlyAWQConfig
from vllm.longtail.quant.configs.base import WeightOnlyConfig
from vllm.longtail.quant.configs.compressed import WeightOnlyCompressedConfig
from vllm.longtail.quant.configs.float8 import WeightOnlyFp8Config
from vllm.longtail.quant.configs.gpt_oss import WeightOnlyGptOssConfig
from vllm.longtail.quant.configs.gptq import WeightOnlyGPTQConfig

__all__ = ["SUBCLASSES", "WeightOnlyConfig"]

# By the class of upstream's that each extends, which is its last base.
SUBCLASSES: dict[type, type] = {
    ours.__bases__[-1]: ours
    for ours in (
        WeightOnlyAutoRoundConfig,
        WeightOnlyAWQConfig,
        WeightOnlyCompressedConfig,
        WeightOnlyFp8Config,
        WeightOnlyGptOssConfig,
        WeightOnlyGPTQConfig,
        modelopt.WeightOnlyModelOptFp8Config,
        modelopt.WeightOnlyModelOptFp4Config,
        modelopt.WeightOnlyModelOptMixedConfig,
    )
}
