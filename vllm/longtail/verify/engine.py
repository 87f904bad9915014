"""Start the engine as `vllm serve` does, less the socket, and ask it the prompts."""

import argparse
import asyncio
import base64
import io
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from PIL import Image
from starlette.datastructures import State

from vllm import SamplingParams
from vllm.entrypoints.common import cli_args
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.api_server.entry import build_async_engine_client
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.exceptions import (
    ChatTemplateResolutionError,
    GenerationError,
    VLLMClientError,
)
from vllm.longtail.checkpoint.adapter_folder import ADAPTER_FIELD
from vllm.longtail.checkpoint.report import summarize
from vllm.longtail.common import serve_flags
from vllm.longtail.quant.backends import is_selected
from vllm.longtail.tokenizer.verify import PROBES
from vllm.model_executor.model_loader.utils import get_model_cls
from vllm.utils import random_uuid

from .prompts import NEW_TOKENS, PASSAGE, PASSAGE_TOKENS, TOP_TOKENS, Chat
from .transcript import Answer, Checkpoint, Encoded, Transcript
from .verdict import CannotCompare, Stage

_OVERRIDES = {
    Stage.TOKENIZER: ("tokenizer", "tokenizer_mode", "tokenizer_revision"),
    Stage.CHAT_TEMPLATE: ("chat_template", "chat_template_content_format"),
    Stage.MODEL: ("hf_overrides", "hf_config_path", "load_format", "logits_processors"),
}


def parse_flags(model: str, flags: Sequence[str]) -> argparse.Namespace:
    args = serve_flags.parse(model, flags)
    args.logprobs_mode, args.max_logprobs = "raw_logprobs", TOP_TOKENS
    return args


@asynccontextmanager
async def started(args: argparse.Namespace) -> AsyncIterator[State]:
    """Yields the state that the server's routes work with."""
    cli_args.init_parser_plugin(args)
    async with build_async_engine_client(args) as engine:
        tasks = await engine.get_supported_tasks()
        if "generate" not in tasks or engine.model_config.is_encoder_decoder:
            raise CannotCompare("only decoders that generate text can be compared")
        if engine.renderer.tokenizer is None:
            raise CannotCompare("the engine has no tokenizer; remove the flag for that")
        server = State()
        await init_app_state(engine, server, args, tasks)
        yield server


async def question(server: State, chats: Sequence[Chat]) -> Transcript:
    engine, args = server.engine_client, server.args
    config, tokenizer = engine.model_config, engine.renderer.tokenizer
    processor = engine.renderer.mm_processor
    limits = processor.info.allowed_mm_limits if processor else {}
    notes = [
        f"{kind} input was not tried"
        for kind, limit in limits.items()
        if limit and kind != "image"
    ]
    gaps = ["--lora-modules has no reference"] if args.lora_modules else []

    async def chat_or_nothing(chat: Chat) -> Answer | None:
        try:
            return await _ask(engine, chat.name, await _render(server, chat), chat)
        except ChatTemplateResolutionError:
            if chat.image:
                return await _ask_without_template(engine, chat)
            if chat.name != "chat":
                gaps.append(f"'{chat.name}' needs a --chat-template")
            else:
                notes.append("it has no chat template, so no chat was tried")
        except VLLMClientError as error:
            gaps.append(f"the engine refused '{chat.name}' ({summarize(error)})")
        return None

    room = min(PASSAGE_TOKENS, config.max_model_len - NEW_TOKENS)
    if room < NEW_TOKENS:
        raise CannotCompare(f"--max-model-len must be at least {2 * NEW_TOKENS}")
    passage = {"prompt_token_ids": tokenizer.encode(PASSAGE)[:room]}
    first, again = await engine.renderer.render_cmpl_async([passage, dict(passage)])
    # Together, so that they share batches; then once more, from the prefix cache.
    answers = await asyncio.gather(
        _ask(engine, "text", first, prompt_logprobs=TOP_TOKENS),
        *(chat_or_nothing(c) for c in chats if limits.get("image") or not c.image),
    )
    answers.append(await _ask(engine, "text again", again))

    served = config.model, config.revision
    model, revision = getattr(config.hf_config, ADAPTER_FIELD, served)
    encoded = {text: tokenizer.encode(text) for text in (PASSAGE, *PROBES)}
    return Transcript(
        Checkpoint(
            model,
            revision,
            args.download_dir,
            bool(args.trust_remote_code),
            args.default_chat_template_kwargs,
            args.mm_processor_kwargs,
        ),
        str(config.dtype).removeprefix("torch."),
        [
            Encoded(text, ids, tokenizer.decode(ids, skip_special_tokens=True))
            for text, ids in encoded.items()
        ],
        [answer for answer in answers if answer],
        {stage: _given(args, names) for stage, names in _OVERRIDES.items()},
        _roundings(engine.vllm_config),
        gaps,
        notes,
    )


async def _render(server: State, chat: Chat) -> Any:
    url = "data:image/png;base64," + base64.b64encode(chat.image or b"").decode()
    request = ChatCompletionRequest(
        messages=chat.messages({"type": "image_url", "image_url": {"url": url}}),
        max_completion_tokens=NEW_TOKENS,
    )
    rendered = await server.online_renderer.render_chat(request)
    if not isinstance(rendered, tuple):
        raise VLLMClientError(rendered.error.message)
    _, (prompt,) = rendered
    return prompt


async def _ask_without_template(engine: Any, chat: Chat) -> Answer:
    marker = get_model_cls(engine.model_config).get_placeholder_str("image", 1) or ""
    text, image = marker + chat.turns[0], Image.open(io.BytesIO(chat.image or b""))
    request = {"prompt": text, "multi_modal_data": {"image": image}}
    (prompt,) = await engine.renderer.render_cmpl_async([request])
    return await _ask(engine, chat.name, prompt, replace(chat, bare_text=text))


async def _ask(
    engine: Any, name: str, prompt: Any, chat: Chat | None = None, **options: int
) -> Answer:
    greedy = SamplingParams(
        temperature=0,
        max_tokens=NEW_TOKENS,
        ignore_eos=True,
        logprobs=TOP_TOKENS,
        **options,
    )
    tokens = prompt["prompt_token_ids"]
    try:
        outputs = [
            each async for each in engine.generate(prompt, greedy, random_uuid())
        ]
    except GenerationError as error:
        return Answer(name, chat, tokens, [], [], str(error))
    (output,) = outputs[-1].outputs
    if output.finish_reason in ("error", "abort"):
        failure = str(output.stop_reason or "the engine failed the request")
        return Answer(name, chat, tokens, [], [], failure)
    rows = [*(outputs[-1].prompt_logprobs or [])[1:], *output.logprobs]
    return Answer(
        name,
        chat,
        tokens,
        list(output.token_ids),
        [{token: found.logprob for token, found in row.items()} for row in rows],
    )


def _given(args: argparse.Namespace, names: Sequence[str]) -> list[str]:
    return [
        "--" + name.replace("_", "-")
        for name in names
        if getattr(args, name) and getattr(args, name) != "auto"
    ]


def _roundings(config: Any) -> list[str]:
    model, cache_dtype = config.model_config, config.cache_config.cache_dtype
    stored = model.model_arch_config.quantization_config
    roundings = []
    if cache_dtype not in ("auto", "float16", "bfloat16"):
        roundings.append(f"the KV cache to {cache_dtype}")
    if model.quantization and not stored:
        roundings.append(f"the weights to {model.quantization}")
    groups = (stored or {}).get("config_groups") or {}
    asks_for_8_bits = (stored or {}).get("activation_scheme") or any(
        group.get("input_activations") for group in groups.values()
    )
    flags = config.kernel_config
    backends = [flags.linear_backend, *[flags.moe_backend] * model.is_moe]
    # Our kernels leave activations in 16 bits, whatever the checkpoint asks for.
    if asks_for_8_bits and not all(map(is_selected, backends)):
        roundings.append("activations to 8 bits, if the card can")
    return roundings
