"""Voxtral as transformers saves it hears rightly. The sweep gives it only text, since
its sound needs Mistral's tokenizer."""

import base64
import json
from dataclasses import replace

import pytest

from tools.rehearsal import plan

ARCHITECTURE = "VoxtralForConditionalGeneration"
BOS, AUDIO, BEGIN_AUDIO, FRAMES = 1, 24, 25, 375


def save_tokenizer(folder):
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    names = [each["token_str"] for each in Tekkenizer.DEPRECATED_SPECIAL_TOKENS]
    names += [f"<SPECIAL_{rank}>" for rank in range(len(names), 64)]
    names[AUDIO], names[BEGIN_AUDIO] = "[AUDIO]", "[BEGIN_AUDIO]"
    names[34] = "[TRANSCRIBE]"
    encoded = (base64.b64encode(bytes([rank])).decode() for rank in range(256))
    spectrogram = {"num_mel_bins": 128, "hop_length": 160, "window_size": 400}
    tokenizer = {
        "config": {
            "pattern": r"\S+|\s+",
            "num_vocab_tokens": 256,
            "default_vocab_size": 320,
            "default_num_special_tokens": 64,
            "version": "v7",
        },
        "vocab": [
            {"rank": rank, "token_bytes": each, "token_str": None}
            for rank, each in enumerate(encoded)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": name, "is_control": True}
            for rank, name in enumerate(names)
        ],
        "audio": {
            "sampling_rate": 16000,
            "frame_rate": 12.5,
            "chunk_length_s": 30.0,
            "audio_encoding_config": spectrogram,
        },
    }
    (folder / "tekken.json").write_text(json.dumps(tokenizer))


def errors_with_its_sound_and_another(folder):
    import torch
    import transformers

    from tools.rehearsal.features import parameters
    from tools.rehearsal.mock import interpreter
    from tools.rehearsal.mock.compiler import unmocked
    from tools.rehearsal.sweep.checkpoints import save_model
    from tools.rehearsal.sweep.comparison import Answer, Reference
    from tools.rehearsal.sweep.media import SAMPLING_RATE, Media
    from tools.rehearsal.sweep.shrink import small_config
    from vllm import LLM

    class Listener(Reference):
        def _inputs(self, answer):
            options = {"sampling_rate": SAMPLING_RATE, "return_tensors": "pt"}
            features = self._processor(answer.media[1], **options)
            return {**features, "input_ids": torch.tensor([answer.tokens])}

    config = small_config(ARCHITECTURE, audio_token_id=AUDIO)
    unmocked(save_model)(ARCHITECTURE, folder, config)
    save_tokenizer(folder)
    with interpreter.starting_up():
        llm = LLM(
            str(folder),
            **plan.UNCOMPILED,
            tokenizer_mode="mistral",
            max_model_len=400,
            max_num_batched_tokens=400,
            max_num_seqs=1,
            kv_cache_memory_bytes=32 << 20,
            skip_mm_profiling=True,
        )
    sounds = [Media("", {}, "audio").sample(seed).repeat(30) for seed in range(2)]
    prompt = {
        "prompt_token_ids": [BOS, BEGIN_AUDIO, *[AUDIO] * FRAMES, 100],
        "multi_modal_data": {"audio": sounds[0]},
    }
    answer = Answer.of(llm.generate(prompt, parameters(), use_tqdm=False)[0])
    extractor = transformers.WhisperFeatureExtractor(feature_size=128)
    reference = Listener(ARCHITECTURE, folder, extractor)
    return [reference.error(replace(answer, media=("audio", each))) for each in sounds]


@pytest.mark.exhaustive
def test_it_hears_as_transformers_does(v100, tmp_path):
    call = errors_with_its_sound_and_another, tmp_path
    record = v100.run(*call, environment=plan.ONE_PROCESS)
    assert record.problems == []
    right, wrong = record.result
    assert right < 0.04 and wrong > 0.08
