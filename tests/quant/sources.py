"""The small models that are quantized, beside the rehearsal's families."""

from dataclasses import replace

from tools.rehearsal.families import QWEN3, QWEN3_MOE, Family

# Wide enough that each half of an expert is a whole group.
EXPERTS = replace(
    QWEN3_MOE,
    config={**QWEN3_MOE.config, "num_experts": 4, "moe_intermediate_size": 256},
)
DENSE_THEN_EXPERTS = replace(EXPERTS, config={**EXPERTS.config, "mlp_only_layers": [0]})
GPT_OSS = Family(
    "gpt-oss",
    "gpt_oss",
    {
        **QWEN3.config,
        "head_dim": 64,
        "intermediate_size": 160,  # five groups, which two ranks share unevenly
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 8,
    },
)
