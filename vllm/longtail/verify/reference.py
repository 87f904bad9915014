"""What the checkpoint's files say: its tokens, and transformers' numbers for them.

The model runs on the host in fp32, so it can share no fault with the card, its driver
or fp16. It ignores the flags that make the engine depart from the checkpoint.
"""

import copy
import inspect
import io
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
import transformers
from PIL import Image
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from vllm.longtail.checkpoint.adapter_folder import base_of, updates_from
from vllm.longtail.checkpoint.config_hooks import reading_repaired
from vllm.longtail.checkpoint.configs import repair_configs
from vllm.longtail.checkpoint.folder import CONFIG, MODEL_CONFIG, Folder
from vllm.longtail.checkpoint.heads import has_own_head
from vllm.longtail.checkpoint.model_config import embedding_rows
from vllm.longtail.checkpoint.report import quote_some
from vllm.longtail.checkpoint.store import Store, find_store
from vllm.longtail.checkpoint.weight_files import examine
from vllm.longtail.tokenizer.discovery import WEIGHT_SUFFIXES
from vllm.longtail.tokenizer.hooks import repairing, with_repaired_tokenizer
from vllm.model_executor.model_loader.weight_utils import maybe_download_from_modelscope

from . import internvl
from .dequantize import dequantized
from .prompts import Chat
from .transcript import Answer, Checkpoint
from .verdict import CannotCompare
from .weights import in_float32, named_for, read_weights

_AUTO_CLASSES = {
    "AutoModelForImageTextToText": transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    "AutoModelForCausalLM": transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
}
_PLACEHOLDERS = ("image_token_id", "video_token_id")


class Reference:
    """Each part loads when it is first needed."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        store = self._find(checkpoint.model, checkpoint.revision)
        self._adapter, self._tokenizer_path = None, store.path
        if base := base_of(store):
            self._adapter, store = store, self._find(*base)
            if CONFIG not in self._adapter.files:
                self._tokenizer_path = store.path
        if MODEL_CONFIG not in store.files:
            raise CannotCompare(f"{store.name} has no {MODEL_CONFIG}")
        # The engine may have read Mistral's layout, and downloaded only that.
        self._path, self._files = store.path, examine(store, "hf")
        self._tensors = self._files.tensors if self._files else {}
        folder = Folder(store.path)
        repair_configs(folder, self._tensors)
        self._stated = folder.table(MODEL_CONFIG)
        self._rows = embedding_rows(folder)
        self._is_internvl = internvl.is_original(self._stated)
        self._trust = {"trust_remote_code": checkpoint.trust_remote_code}
        self.notes: list[str] = []

    def _find(self, model: str, revision: str | None) -> Store:
        # Only ModelScope's client knows where it put the weights that the engine used.
        downloaded = maybe_download_from_modelscope(
            model, revision, ignore_patterns=[f"*{s}" for s in WEIGHT_SUFFIXES]
        )
        store = find_store(downloaded or model, revision, self._checkpoint.download_dir)
        if store is None:
            raise CannotCompare(f"{model} has no {MODEL_CONFIG}")
        return store

    @cached_property
    def tokenizer(self) -> Any:
        """Held to the files, which transformers alone does not always follow."""
        load = repairing(transformers.AutoTokenizer.from_pretrained)
        return load(str(self._tokenizer_path), embedding_rows=self._rows, **self._trust)

    def render(self, chat: Chat) -> str | None:
        """The prompt's text; None if the checkpoint has no template."""
        if chat.bare_text:
            return chat.bare_text
        owner, messages = self.tokenizer, chat.messages({"type": "image"})
        if self._is_internvl:
            if chat.image:
                messages[0]["content"] = f"{internvl.IMAGE_MARKER}\n{chat.turns[0]}"
        elif getattr(self._processor, "chat_template", None):
            owner = self._processor
            for message in messages:
                if isinstance(text := message["content"], str):
                    message["content"] = [{"type": "text", "text": text}]
        if not owner.chat_template:
            return None
        return owner.apply_chat_template(
            messages,
            add_generation_prompt=True,
            tokenize=False,
            **self._checkpoint.template_options or {},
        )

    def inputs(self, chat: Chat) -> dict[str, torch.Tensor]:
        """The model's arguments for a chat with an image."""
        text, options = self.render(chat), self._checkpoint.image_options or {}
        if text is None or self._processor is None:
            raise CannotCompare(
                "the checkpoint has no processor or template for images"
            )
        if self._is_internvl:
            text, options = (
                text.replace(internvl.IMAGE_MARKER, internvl.IMAGE_TOKEN),
                {},
            )
        inputs = self._processor(
            text=[text],
            images=[Image.open(io.BytesIO(chat.image or b""))],
            add_special_tokens=bool(chat.bare_text),
            return_tensors="pt",
            **options,
        )
        return dict(inputs)

    @torch.no_grad()
    def logprobs(self, answer: Answer) -> torch.Tensor:
        """One row for each of `answer.rows`, or for the first few of them."""
        generated, inputs = list(answer.generated[:-1]), {}
        if answer.chat and answer.chat.image:
            # A placeholder in the answer would be taken for part of the image.
            placeholders = {getattr(self._config, name, None) for name in _PLACEHOLDERS}
            while placeholders.intersection(generated):
                generated.pop()
            inputs = self.inputs(answer.chat)
            inputs.pop("attention_mask", None)
            for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
                inputs[name] = torch.nn.functional.pad(
                    inputs[name], (0, len(generated))
                )
        inputs["input_ids"] = torch.tensor([[*answer.prompt, *generated]])
        count = len(answer.rows) - len(answer.generated) + len(generated) + 1
        options: dict[str, Any] = {"use_cache": False}
        if "logits_to_keep" in inspect.signature(self._model.forward).parameters:
            options["logits_to_keep"] = count
        logits = self._model(**inputs, **options).logits[0, -count:]
        if logits.isnan().any() or logits.isposinf().any():
            raise CannotCompare("transformers' own logits are not finite, even in fp32")
        return logits.log_softmax(-1)

    @cached_property
    def _config(self) -> Any:
        if self._is_internvl:
            return internvl.convert_config(self._stated, self.tokenizer)
        # Built-in code is kept working with this transformers; a checkpoint's is not.
        is_built_in = self._stated.get("model_type") in transformers.CONFIG_MAPPING
        trust = self._checkpoint.trust_remote_code and not is_built_in
        read = reading_repaired(MODEL_CONFIG, self._tensors)
        return read(transformers.AutoConfig.from_pretrained)(
            self._path, trust_remote_code=trust
        )

    @cached_property
    def _processor(self) -> Any:
        if self._is_internvl:
            options = self._checkpoint.image_options or {}
            return internvl.make_processor({**self._stated, **options}, self.tokenizer)
        if not any(self._path.glob("*processor_config.json")):
            return None
        load = with_repaired_tokenizer(transformers.AutoProcessor.from_pretrained)
        return load(str(self._path), **self._trust)

    @cached_property
    def _model(self) -> Any:
        config, model_class = self._config, self._model_class()
        if self._files is None:
            raise CannotCompare(f"{self._path} has no weights that transformers reads")
        updates = updates_from(self._adapter, self._tensors) if self._adapter else {}
        tensors = read_weights(self._files, updates)
        if has_own_head(self._tensors):
            config.tie_word_embeddings = False
            config.get_text_config().tie_word_embeddings = False
        # Without these, transformers takes the weights as plain ones.
        outer, inner = (
            vars(part).pop("quantization_config", None)
            for part in (config, config.get_text_config())
        )
        if quantization := outer or inner or self._other_quantization_config():
            tensors = dequantized(tensors, quantization)
        weights = {name: in_float32(tensor) for name, tensor in tensors.items()}
        if self._is_internvl:
            weights = internvl.convert_weights(weights)
        with torch.device("meta"):
            weights = named_for(model_class(copy.deepcopy(config)), weights)
        # ModelScope's client wraps this method, and its wrapper demands a name.
        load = getattr(
            model_class, "_from_pretrained_origin", model_class.from_pretrained
        )
        model, report = load.__func__(
            model_class,
            None,
            config=config,
            state_dict=weights,
            dtype=torch.float32,
            output_loading_info=True,
            **_plain_code(config),
        )
        if missing := sorted(report["missing_keys"]):
            raise CannotCompare(
                f"transformers finds no {quote_some(missing)} in the checkpoint"
            )
        if unused := sorted(report["unexpected_keys"]):
            self.notes.append(f"transformers does not use {quote_some(unused)}")
        return model

    def _other_quantization_config(self) -> Mapping[str, Any] | None:
        """Where early releases of compressed-tensors and of ModelOpt put it."""
        for key in ("quantization_config", "compression_config"):
            if self._stated.get(key):
                return self._stated[key]
        return Folder(self._path).table("hf_quant_config.json")

    def _model_class(self) -> Any:
        for classes in _AUTO_CLASSES.values():
            if type(self._config) in classes:
                return classes[type(self._config)]
        own_code: Mapping[str, str] = self._stated.get("auto_map") or {}
        for name in (*_AUTO_CLASSES, "AutoModel"):
            if name in own_code and self._checkpoint.trust_remote_code:
                return get_class_from_dynamic_module(own_code[name], str(self._path))
        remedy = "; its own code needs --trust-remote-code" if own_code else ""
        raise CannotCompare(
            f"transformers lacks {self._config.model_type} models{remedy}"
        )


def _plain_code(config: Any) -> dict[str, Any]:
    # PyTorch's fused attention silently leaves out Gemma 2's cap on the scores.
    is_capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    return {
        "attn_implementation": "eager" if is_capped else None,
        "experts_implementation": "eager",
        "use_kernels": False,
    }
