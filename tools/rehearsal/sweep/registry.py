"""The generating architectures of upstream's registry."""


def generating() -> dict[str, bool]:
    """Whether transformers has each. Call it in a process that may import vLLM."""
    import transformers

    from vllm.model_executor.models import registry

    served = (
        registry._TEXT_GENERATION_MODELS
        | registry._MULTIMODAL_MODELS
        | registry._TRANSFORMERS_SUPPORTED_MODELS
    )
    known = set(dir(transformers))
    return {
        name: name in known
        for name in sorted(served, key=str.lower)
        if not served[name][1].endswith("EmbeddingModel")
    }
