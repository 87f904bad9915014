"""Where the engine's model can take a checkpoint's tensors."""

import torch

from .names import Places


def places_of(model: torch.nn.Module, *, for_adapter: bool = False) -> Places:
    # These import the loader, which imports this.
    from vllm.model_executor.models.interfaces import supports_multimodal
    from vllm.model_executor.models.utils import PPMissingLayer, StageMissingLayer

    modules = dict(model.named_modules(remove_duplicate=False))
    tensors = (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    )
    absent = [
        name
        for name, module in modules.items()
        if isinstance(module, PPMissingLayer | StageMissingLayer)
    ]
    mapper = getattr(model, "hf_to_vllm_mapper", None)
    if mapper and for_adapter:
        mapper = mapper.get_rename_mapper()
    return Places(
        {*modules, *(name for name, _ in tensors)},
        absent,
        mapper.map_name if mapper else lambda name: name,
        is_text_only=not supports_multimodal(model),
    )
