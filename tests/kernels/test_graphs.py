"""A recorded launch is right after its buffers change in place, as in vLLM."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.checks import assert_accurate
from tests.support.parameters import tiered
from tools.kernels.executor import Executor
from vllm.longtail.kernels.routes import Routes
from vllm.longtail.kernels.testing.attention import Batch, Shape
from vllm.longtail.kernels.testing.gated_delta import DeltaBatch, DeltaShape
from vllm.longtail.kernels.testing.matmul import UNTOUCHED, Weights

pytestmark = pytest.mark.slow

SEQUENCES, TOKENS, MAX_BLOCKS = 4, 48, 80


@pytest.fixture
def capture(library, on_card):
    """Records a step without running it, and returns what replays it."""

    def on_executor(step):
        executor = Executor()
        with executor.recording():
            step()
        return executor.replay

    def in_cuda_graph(step):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        return graph.replay

    return in_cuda_graph if on_card else on_executor


class Buffers:
    """An engine's fixed buffers for one step: a cache write, then attention."""

    def __init__(self, shape, device):
        def zeros(*size, dtype=torch.half):
            return torch.zeros(size, dtype=dtype, device=device)

        self.query, self.output = zeros(2, TOKENS, shape.heads, shape.head_size)
        self.key, self.value = zeros(2, TOKENS, shape.kv_heads, shape.head_size)
        self.cache = zeros(2 * MAX_BLOCKS, shape.kv_heads, 16, 2 * shape.head_size)
        self.slots = zeros(TOKENS, dtype=torch.long)
        self.table = zeros(SEQUENCES, MAX_BLOCKS, dtype=torch.int32)
        self.starts = zeros(SEQUENCES + 1, dtype=torch.int32)
        self.seq_lens = zeros(SEQUENCES, dtype=torch.int32)

    def step(self, max_query_len, scoring):
        ops = torch.ops.longtail
        ops.write_kv_cache(self.cache, self.key, self.value, self.slots)
        lengths = (self.starts, self.seq_lens, max_query_len)
        ops.paged_attention(
            self.output, self.query, self.cache, self.table, *lengths, *scoring
        )

    def load(self, batch):
        """Take `batch`'s place, padded, with its new tokens not yet cached."""
        count, tokens = len(batch.seq_lens), len(batch.query)
        for tensor in (self.query, self.key, self.value, self.cache):
            tensor.fill_(torch.nan)
        self.output.fill_(UNTOUCHED)
        self.query[:tokens] = batch.query
        self.cache[: len(batch.kv_cache)] = batch.kv_cache
        self.table.zero_()[:count, : batch.block_table.shape[1]] = batch.block_table
        self.starts.fill_(tokens)[: count + 1] = batch.query_start_loc
        self.seq_lens.zero_()[:count] = batch.seq_lens
        self.slots.fill_(-1)
        for index, (new, keys) in enumerate(batch.shape.lengths):
            span = batch.token_spans[index]
            at = torch.arange(keys - new, keys, device=batch.device)
            blocks = batch.block_table[index, at // 16].long()
            self.slots[span] = blocks * 16 + at % 16
            self.key[span], self.value[span] = (
                batch.keys[index][at],
                batch.values[index][at],
            )
            self.cache[blocks, :, at % 16] = torch.nan


@pytest.mark.parametrize("captured_query_len", tiered([1, 3, 12, 40], [1, 12, 40]))
@pytest.mark.parametrize("window", tiered([0, 350], [350]))
def test_replay_with_new_lengths(device, capture, captured_query_len, window):
    shape = Shape(((1, 1),) * SEQUENCES, 128, kv_heads=2, group=7, window=window)
    buffers, first = Buffers(shape, device), Batch(shape, device)
    buffers.load(first)
    replay = capture(lambda: buffers.step(captured_query_len, first.scoring()))
    assert (buffers.output == UNTOUCHED).all()

    for seed, lengths in enumerate(
        [
            shape.lengths,
            ((1, 1200), (1, 65), (1, 2), (1, 500)),
            ((1, 777),),
            ((3, 300), (3, 90)),
            ((20, 1100), (12, 12)),
            ((1, 400), (44, 130), (2, 2)),
        ]
    ):
        batch = Batch(replace(shape, lengths=lengths), device, seed)
        buffers.load(batch)
        replay()
        assert_accurate(batch, buffers.output)
        assert (buffers.output[len(batch.query) :] == UNTOUCHED).all()


@pytest.mark.parametrize("tokens", [1, 24])
def test_replay_with_new_routes(device, capture, tokens):
    weights = Weights("int4 with zeros", (8, 64, 64), 32, device)
    dense = Weights("int8", (64, 64), device=device)
    x = weights.normal(tokens, 64)
    ids = torch.zeros(tokens, 2, dtype=torch.int32, device=device)
    sorts = []  # a recording on the executor has no memory pool to keep them

    def step(routed, output):
        sorts.append(Routes(ids, 8).sorted)
        routing = ids, None, None, sorts[-1]
        torch.ops.longtail.expert_matmul(routed, x, *weights.arguments, *routing)
        torch.ops.longtail.weight_only_matmul(output, routed, *dense.arguments)

    replayed, direct = x.new_zeros(2, 2, 2 * tokens, 64)
    replay = capture(lambda: step(*replayed))
    for _ in range(3):
        x.copy_(weights.normal(tokens, 64))
        ids.copy_(weights.routes(tokens, 2, 8))
        replay()
        step(*direct)
        assert direct.any()
        assert torch.equal(replayed, direct)


@pytest.mark.only_on("volta")
def test_replay_of_gated_delta_with_new_lengths(device, capture):
    batch = DeltaBatch(DeltaShape((24, 24, 24), value_heads=1), device)
    replayed = batch.new_result()
    replay = capture(lambda: batch.run(replayed))
    for starts in ((0, 1, 2, 72), (0, 33, 33, 66)):
        batch.query_start_loc.copy_(torch.tensor(starts))
        replayed.output.fill_(torch.nan)
        replay()
        direct = batch.run(batch.new_result())
        torch.testing.assert_close(replayed, direct, rtol=0, atol=0, equal_nan=True)
        assert replayed.output[: starts[-1]].isfinite().all()
        assert replayed.output[starts[-1] :].isnan().all()
