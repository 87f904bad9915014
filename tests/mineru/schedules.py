"""Drive the GPU sampler as the model runner does, by a random schedule.

Runs on a mocked card. The model is random logits that favour three tokens.
"""

import random
from collections import Counter
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy
import torch

from vllm import SamplingParams
from vllm.longtail.logits_processors.adapter import prefetch_tokens
from vllm.v1.sample.logits_processor import BatchUpdate
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers, post_update
from vllm.v1.worker.gpu.sample.logits_processor import build_custom_logits_processors
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.states import RequestState

SLOTS, VOCABULARY, LENGTH, CHUNK = 4, 32, 64, 6
CARD = torch.device("cuda")


@dataclass(eq=False)
class Request:
    name: str
    params: SamplingParams
    prompt: list[int]
    output: list[int]
    computed: int = 0
    # A processor that has this request to itself, and reads its output directly.
    alone: object = None

    @property
    def tokens(self):
        return self.prompt + self.output


class Runner:
    def __init__(self, processor):
        model = SimpleNamespace(is_diffusion=False)
        config = SimpleNamespace(
            model_config=model, speculative_config=None, reasoning_config=None
        )
        states = self.req_states = RequestState(
            SLOTS, LENGTH, LENGTH, 0, VOCABULARY, CARD
        )
        custom = build_custom_logits_processors(config, states, False, [processor])
        self.sampler = Sampler(
            config, SLOTS, VOCABULARY, CARD, states, custom_logits_processors=custom
        )
        self.buffers = InputBuffers(SLOTS, LENGTH, CARD)
        # The sampler does not return the logits that it chose from.
        self.sampler.logits_processors.append(self)

    def add_request(self, *_):
        return False

    def apply_staged_writes(self):
        pass

    def apply(self, logits, ctx):
        self.banned = logits.isinf().cpu()
        return logits

    def admit(self, requests):
        for each in requests:
            self.req_states.add_request(
                each.name, len(each.prompt), each.tokens, 0, LENGTH
            )
            slot = self.req_states.req_id_to_index[each.name]
            self.sampler.add_request(slot, each.params)
        if requests:
            self.req_states.apply_staged_writes()
            self.sampler.apply_staged_writes()

    def sample(self, requests, logits):
        states = self.req_states
        slots = numpy.array([states.req_id_to_index[each.name] for each in requests])
        lengths = torch.tensor([each.computed for each in requests], dtype=torch.int32)
        mapping = torch.from_numpy(slots).to(CARD)
        batch = replace(
            InputBatch.make_dummy(len(slots), len(slots), self.buffers),
            idx_mapping=mapping,
            expanded_idx_mapping=mapping,
            idx_mapping_np=slots,
            seq_lens=lengths.to(CARD),
            seq_lens_cpu_upper_bound=lengths,
        )
        output = self.sampler(logits.to(CARD), batch)
        post_update(
            *(mapping, states.num_computed_tokens.gpu, states.last_sampled_tokens),
            self.sampler.penalties_state.output_bin_counts,
            *(output.sampled_token_ids, output.num_sampled, output.num_rejected, None),
            *(states.all_token_ids.gpu, states.total_len.gpu),
        )
        return output.sampled_token_ids.flatten().tolist()


def _new_request(generator, number):
    params = SamplingParams(
        temperature=0,
        presence_penalty=generator.choice([0, 0, 0.1]),
        max_tokens=generator.randint(6, 20),
        extra_args={"no_repeat_ngram_size": generator.choice([2, 2, 3, None])},
    )
    prompt = generator.choices(range(3), k=generator.randint(1, 2 * CHUNK))
    return Request(str(number), params, prompt, [])


def _banned_alone(processor, request):
    update = None
    if request.alone is None:
        request.alone = processor(None, torch.device("cpu"), False)
        added = (0, request.params, request.prompt, request.output)
        update = BatchUpdate(1, removed=[], added=[added], moved=[])
    request.alone.update_state(update)
    return request.alone.apply(torch.zeros(1, VOCABULARY))[0].isinf()


def compare_bans(processor, steps):
    """Raise if a row's bans differ from the processor's own. Count what happened."""
    generator, runner, seen = random.Random(0), Runner(processor), Counter()
    torch.manual_seed(0)
    waiting, running, batch = [], [], []
    for step in range(steps):
        finished = []
        for request in list(running):
            is_finished = len(request.output) == request.params.max_tokens
            if is_finished or generator.random() < 0.04:
                running.remove(request)
                runner.req_states.remove_request(request.name)
                if is_finished:
                    finished.append(request.name)
                else:
                    waiting.append(replace(request, computed=0))
                seen["finished" if is_finished else "preempted"] += 1
        prefetch_tokens(runner, finished)
        arrivals = []
        if not running or (len(running) < SLOTS and generator.random() < 0.6):
            # With priorities, a new request may overtake a preempted one.
            resumes = waiting and generator.random() < 0.6
            arrivals = [waiting.pop() if resumes else _new_request(generator, step)]
        runner.admit(arrivals)
        running += arrivals

        previous, batch = batch, generator.sample(running, len(running))
        seen["reordered"] += batch != previous and set(batch) == set(previous)
        if len(batch) > 1 and generator.random() < 0.1:
            batch.pop()
            seen["sat out"] += 1
        for request in batch:
            request.computed = min(request.computed + CHUNK, len(request.tokens))
        logits = torch.randn(len(batch), VOCABULARY)
        logits[:, :3] += 8
        tokens = runner.sample(batch, logits)

        for request, token, banned in zip(batch, tokens, runner.banned, strict=True):
            expected = _banned_alone(processor, request)
            assert banned.equal(expected), (step, request, banned.nonzero())
            assert not expected[token]
            seen["bans"] += int(expected.sum())
            if request.computed == len(request.tokens):
                request.output.append(token)
            else:
                seen["chunk of a resumed" if request.output else "chunk"] += 1
    return seen
