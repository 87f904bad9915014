"""The tokenizer and the processor, loaded as the engine's front end loads them."""

from pathlib import Path

from vllm.config import ModelConfig
from vllm.longtail.checkpoint.config_hooks import end_of_turn_repairs
from vllm.longtail.checkpoint.folder import ENGINE_FILES, Json
from vllm.longtail.checkpoint.locate import locate
from vllm.longtail.checkpoint.report import CheckpointError, Kind, summarize
from vllm.longtail.tokenizer import hooks
from vllm.longtail.tokenizer.fingerprint import fingerprint
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.tokenizers import cached_tokenizer_from_config

from .failures import judged
from .verdict import Cause, Findings


def inputs_key(model: ModelConfig, generation: Json, digest: str) -> str | None:
    """Equal for two models that get the same findings. `digest` is the checkpoint's."""
    path = locate(model.tokenizer, {"revision": model.tokenizer_revision})
    if path is None or not (files := fingerprint(path)):
        return None
    # A fingerprint leaves out the checkpoint's code, and what other modes read.
    has_code = model.trust_remote_code and any(path.glob("*.py"))
    if has_code or model.tokenizer_mode != "auto":
        return None
    facts = model.architecture, model.runner_type, model.get_vocab_size()
    processor = digest * model.supports_multimodal_inputs
    return f"{files} {facts} {generation.get('eos_token_id')} {processor}"


def check_inputs(model: ModelConfig, generation: Json) -> tuple[Findings, bool]:
    """The findings, and whether `inputs_key` covers all that they rest on."""
    findings, folder = Findings(), Path(model.tokenizer)
    with judged(Cause.TOKENIZER, folder):
        tokenizer = cached_tokenizer_from_config(model)
        findings.repairs += end_of_turn_repairs(model, tokenizer, dict(generation))
    reports = [report for _, report in hooks.verified.values()]
    for report in reports:
        # How the configs were saved has been noted already.
        own = [
            each
            for each in report.repairs
            if not (each.kind is Kind.ENCODING and each.file in ENGINE_FILES)
        ]
        findings.add(Findings(repairs=own, notes=report.warnings))
    if tokenizer is not None and model.supports_multimodal_inputs:
        with judged(Cause.PROCESSOR, Path(model.model)):
            try:
                processor = MULTIMODAL_REGISTRY.create_processor(
                    model, tokenizer=tokenizer
                )
                processor.info.get_hf_processor()
            except CheckpointError:
                raise
            except Exception as error:  # some models do without transformers' own
                findings.unchecked.append(f"its processor: {summarize(error)}")
    return findings, bool(reports) and all(report.reference for report in reports)
