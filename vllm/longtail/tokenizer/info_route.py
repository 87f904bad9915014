"""Tell clients to tokenize through the server, where their own library would go wrong.

lm-eval sends token ids. It takes them from `/tokenize` if `/tokenizer_info` answers,
and otherwise from transformers, which reads the model's files without repair.
"""

from typing import TYPE_CHECKING, Any

from vllm.logger import init_logger
from vllm.longtail.checkpoint.adapter_folder import ADAPTER_FIELD
from vllm.longtail.checkpoint.folder import ENGINE_FILES, MODEL_CONFIG
from vllm.longtail.checkpoint.report import Kind, Report
from vllm.tokenizers.registry import tokenizer_args_from_config

from .hooks import verified

if TYPE_CHECKING:
    from fastapi import FastAPI

    from vllm.config import ModelConfig

logger = init_logger(__name__)

_PATH = "/tokenizer_info"


def add_info_route(app: "FastAPI") -> None:
    """Unlike upstream's optional route, it shows nothing that `/detokenize` hides.

    Other models go without, since lm-eval can do less through the server's tokenizer.
    """
    engine = app.state.engine_client
    if engine is None or app.state.args.enable_tokenizer_info_endpoint:
        return
    tokenizer = engine.renderer.tokenizer
    if tokenizer is None or not _clients_would_misread(engine.model_config):
        return
    info = {
        role: getattr(tokenizer, role, None)
        for role in ("bos_token", "eos_token", "pad_token")
    }
    frames_prompts = bool(tokenizer.encode(""))

    @app.get(_PATH)
    async def tokenizer_info() -> dict[str, Any]:
        if frames_prompts:
            logger.warning_once(
                "A client will tokenize through this server. If it is lm-eval, it "
                "leaves out the special tokens that this model puts round a prompt, "
                "even with add_bos_token=True. `--model vllm` keeps them: see "
                "docs/farm.md."
            )
        return {"tokenizer_class": type(tokenizer).__name__, **info}


def _clients_would_misread(model: "ModelConfig") -> bool:
    if model.tokenizer != model.model or hasattr(model.hf_config, ADAPTER_FIELD):
        return True
    name = str(tokenizer_args_from_config(model)[1])
    _, report = verified.get(name, (None, Report()))
    return any(
        repair.kind is not Kind.CHAT_TEMPLATE
        and (repair.file == MODEL_CONFIG or repair.file not in ENGINE_FILES)
        for repair in report.repairs
    )
