"""Processors of the old interface, through upstream's loader and the cpu sampler.

tests/mineru has the GPU sampler, and whole engines.
"""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.longtail.logits_processors import cpu
from vllm.longtail.logits_processors.adapter import prefetch_tokens
from vllm.v1.sample.logits_processor import AdapterLogitsProcessor
from vllm.v1.sample.logits_processor.interface import LogitsProcessor
from vllm.v1.worker.cpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.cpu.sampler import CPUSampler
from vllm.v1.worker.cpu.states import CPURequestState
from vllm.v1.worker.gpu.sample import logits_processor as current

CPU, VOCABULARY = torch.device("cpu"), 16


class BanSeen(AdapterLogitsProcessor):
    @classmethod
    def validate_params(cls, params):
        if (params.extra_args or {}).get("ban") not in (None, "output", "all"):
            raise ValueError("ban is output or all")

    def is_argmax_invariant(self):
        return False

    def new_req_logits_processor(self, params):
        def ban_output(output, logits):
            logits[output] = -torch.inf
            return logits

        def ban_all(prompt, output, logits):
            return ban_output(prompt + output, logits.clone())

        return {"output": ban_output, "all": ban_all}.get(params.extra_args["ban"])


class KeepWithinThree(LogitsProcessor):
    def is_argmax_invariant(self):
        return True

    def update_state(self, batch_update):
        pass

    def apply(self, logits):
        return logits.masked_fill(logits < logits.amax(1, True) - 3, -torch.inf)


class BanLastOfPrompt(current.LogitsProcessor):
    def __init__(self, vllm_config, req_states):
        self.states = req_states

    def apply_staged_writes(self):
        ends = torch.from_numpy(self.states.prompt_len.np).long() - 1
        self.banned = self.states.all_token_ids.gpu[range(len(ends)), ends].long()

    def apply(self, logits, ctx):
        return logits.scatter(1, self.banned[ctx.idx_mapping, None], -torch.inf)


def new_runner(processors, speculative_config=None, length=8):
    model = SimpleNamespace(logits_processors=processors, is_diffusion=False)
    config = SimpleNamespace(
        model_config=model, speculative_config=speculative_config, reasoning_config=None
    )
    states = CPURequestState(4, length, length, VOCABULARY, CPU)
    sampler = CPUSampler(config, 4, VOCABULARY, CPU, states, "processed_logits")
    sampler.logits_processors += cpu.build(config, states, is_pooling_model=False)
    return SimpleNamespace(req_states=states, sampler=sampler)


def banned(runner, *all_params):
    """For requests that resume with the prompt 1, 2 and the output 3."""
    states, count = runner.req_states, len(all_params)
    for name, params in enumerate(all_params):
        states.add_request(name, 2, [1, 2, 3], 0, 4)
        runner.sampler.add_request(states.req_id_to_index[name], params)
        cpu.apply_staged_writes(runner.sampler)
    slots = torch.tensor(list(states.req_id_to_index.values()))
    batch = InputBatch.make_dummy(count, 3 * count, InputBuffers(4, 12, CPU))
    mappings = {"idx_mapping": slots, "expanded_idx_mapping": slots}
    batch = replace(batch, **mappings, idx_mapping_np=slots.numpy())
    logits = torch.arange(float(VOCABULARY)).repeat(count, 1)
    scores = runner.sampler(logits, batch).logprobs_tensors
    pairs = zip(scores.logprob_token_ids, scores.logprobs, strict=True)
    return [set(tokens[values.isinf()].tolist()) for tokens, values in pairs]


def params(temperature=0, **extra_args):
    return SamplingParams(
        temperature=temperature, logprobs=VOCABULARY, extra_args=extra_args
    )


@pytest.mark.parametrize("route", ["class", "name", "entry point"])
def test_each_way_to_give_a_processor(route, tmp_path, monkeypatch):
    name = f"{__name__}:BanSeen"
    if route == "entry point":
        (info := tmp_path / "plugin-1.dist-info").mkdir()
        (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[vllm.logits_processors]\nx = {name}")
        monkeypatch.syspath_prepend(tmp_path)
    runner = new_runner({"class": [BanSeen], "name": [name]}.get(route))
    requests = (params(ban=ban) for ban in ("output", None, "all"))
    assert banned(runner, *requests) == [{3}, set(), {1, 2, 3}]


def test_argmax_invariant_processor_sees_logits_after_the_temperature():
    found = banned(new_runner([KeepWithinThree]), *map(params, (0, 0.5, 2)))
    assert [VOCABULARY - len(tokens) for tokens in found] == [4, 2, 7]


def test_both_interfaces_run_together_on_the_cpu_wheel():
    runner = new_runner([BanLastOfPrompt, BanSeen])
    assert banned(runner, params(ban="output")) == [{2, 3}]


class BanByHistory(AdapterLogitsProcessor):
    """Its state cannot be rebuilt from one look at the output."""

    def is_argmax_invariant(self):
        return False

    def new_req_logits_processor(self, params):
        calls = []

        def ban(output, logits):
            calls.append(len(output))
            assert calls == list(range(len(output) + 1))
            logits[len(calls) % VOCABULARY] = -torch.inf
            return logits

        return ban


def test_a_state_lasts_through_preemptions_discarded_tokens_and_absences():
    generator, runner = random.Random(0), new_runner([BanByHistory], length=512)
    states, (*_, processor) = runner.req_states, runner.sampler.logits_processors
    outputs = {str(name): [] for name in range(6)}  # two more than there are rows
    for _ in range(300):
        prefetch_tokens(runner)
        name = generator.choice(list(outputs))
        if name in states.req_id_to_index:
            states.remove_request(name)
            if outputs[name] and generator.random() < 0.2:
                outputs[name].pop()
        elif len(states.req_id_to_index) < 4:
            states.add_request(name, 2, [1, 2, *outputs[name]], 0, 500)
            processor.add_request(states.req_id_to_index[name], params())
        batch = [each for each in states.req_id_to_index if generator.random() < 0.7]
        if not batch:
            continue
        slots = torch.tensor([states.req_id_to_index[each] for each in batch])
        lengths = torch.tensor([2 + len(outputs[each]) for each in batch])
        context = SimpleNamespace(
            idx_mapping_np=slots.numpy(), seq_lens_upper_bound_np=lengths.numpy()
        )
        logits = processor.apply(torch.zeros(len(batch), VOCABULARY), context)
        assert logits.argmin(1).tolist() == ((lengths - 1) % VOCABULARY).tolist()
        for each, slot, length in zip(batch, slots, lengths, strict=True):
            outputs[each].append(generator.randrange(VOCABULARY))
            states.all_token_ids[slot, length] = outputs[each][-1]


def test_bad_arguments_fail_the_request():
    validate = current.build_custom_logits_processors_params_validator([BanSeen])
    validate(params(ban="all"))
    with pytest.raises(VLLMValidationError, match="ban is output or all"):
        validate(params(ban="none"))


def test_speculative_decoding_is_refused():
    with pytest.raises(ValueError, match=r"BanSeen .* --speculative-config"):
        new_runner([BanSeen], speculative_config=object())


def test_old_constructor_still_gives_the_processor_itself():
    assert type(BanSeen(None, CPU, False)) is BanSeen
