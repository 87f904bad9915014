"""What the headers of a checkpoint's files say of its matrices.

A config's rules are written for the checkpoint's names, which some models change as
they load. And writers leave layers unquantized without listing them.
"""

from typing import Any, NamedTuple

from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.transformers_utils.config import get_safetensors_params_metadata

_SUFFIXES = (".weight", ".qweight")
_PLAIN_DTYPES = ("F16", "BF16", "F32")


class StoredMatrix(NamedTuple):
    name: str
    is_quantized: bool


class ReadsHeaders(QuantizationConfig):
    # By the model's names. Empty if the headers cannot be had, as with pickles.
    stored: dict[str, StoredMatrix] = {}  # noqa: RUF012

    def needs_headers(self) -> bool:
        return True

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        super().maybe_update_config(model_name, hf_config, revision)
        if not self.needs_headers():
            return
        headers = get_safetensors_params_metadata(model_name, revision=revision)
        self.stored = {}
        for tensor, header in headers.items():
            is_stack_of_experts = tensor.endswith("_proj")
            if is_stack_of_experts or tensor.endswith(_SUFFIXES):
                name = tensor if is_stack_of_experts else tensor.rpartition(".")[0]
                is_quantized = header["dtype"] not in _PLAIN_DTYPES
                self.stored[name] = StoredMatrix(name, is_quantized)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        super().apply_vllm_mapper(hf_to_vllm_mapper)
        # Its rules are for the names of tensors, and may end in a dot.
        dotted = {f"{name}.": matrix for name, matrix in self.stored.items()}
        renamed = hf_to_vllm_mapper.apply_dict(dotted)
        self.stored = {name.removesuffix("."): each for name, each in renamed.items()}

    def stored_name(self, name: str) -> str:
        return self.stored[name].name if name in self.stored else name
