"""The generating architectures of upstream's registry."""

# These are run on every mocked card, and the rest on the V100 alone.
POPULAR = (
    *("DeepseekV3ForCausalLM", "Gemma4ForConditionalGeneration", "Glm4MoeForCausalLM"),
    *("Glm4MoeLiteForCausalLM", "GptOssForCausalLM", "Llama4ForConditionalGeneration"),
    *("MiniMaxM2ForCausalLM", "NemotronHForCausalLM", "Qwen3NextForCausalLM"),
    "Qwen3_5MoeForConditionalGeneration",
)


def generating() -> tuple[list[str], list[str]]:
    """Those that transformers has too, and the others. This imports vLLM."""
    import transformers

    from vllm.model_executor.models import registry

    served = (
        registry._TEXT_GENERATION_MODELS
        | registry._MULTIMODAL_MODELS
        | registry._TRANSFORMERS_SUPPORTED_MODELS
    )
    names = {name for name, (_, kind) in served.items() if "Embedding" not in kind}
    shared = names & set(dir(transformers))
    return sorted(shared, key=str.lower), sorted(names - shared, key=str.lower)
