"""The packages in AMD's and Hygon's images that only vLLM imports."""

ADD_ONS = (
    *("aiter", "conch", "deep_ep", "deep_gemm", "flash_mla", "flydsl", "lightop"),
    *("lmslim", "mori", "tilelang", "triton_kernels", "vllm_hcu"),
)
