"""The adapter's calls in a captured step, as vLLM captures and replays them. It needs no vLLM."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from ascend_attn.devices import gate
from ascend_attn.integrations.vllm.attention import Batch, LatentLayer, Layer, append
from support.attention import DEVICE

REQUESTS, PAGE, HEADS, TOP_K = 3, 128, 8, 48


def capture(step):
    """With no device, a trace stands in for the graph. It too keeps whatever the host decided."""
    if DEVICE.type == "cpu":
        return make_fx(lambda: step())()
    module = torch.get_device_module(DEVICE)
    graph = module.CUDAGraph() if DEVICE.type == "cuda" else module.NPUGraph()
    with module.graph(graph):
        out = step()
    return lambda: (graph.replay(), out)[1]


def exact(*shape):
    """Values that int8 holds with no error, with a scale for each token and head."""
    levels = torch.randint(-127, 128, shape).index_fill(-1, torch.tensor(0), 127)
    return (levels * 2.0 ** torch.randint(-8, -5, (*shape[:-1], 1))).half()


class Model:
    """One layer, with the buffers of a model runner, whose table has room for 128,000 keys."""

    def __init__(self, kind, each, longest):
        self.kind, self.each, self.is_mla = kind, each, kind in ("mla", "top-k")
        heads, dims = (1, (128, 32)) if self.is_mla else (2, (64, 64))
        width, tokens = -(-longest // PAGE), REQUESTS * each
        self.history = [exact(REQUESTS, longest, heads, dim).to(DEVICE) for dim in dims]
        self.pages = 1 + torch.randperm(REQUESTS * width, device=DEVICE).view(REQUESTS, width)
        dtype, extra = (torch.int8, 4) if kind == "int8" else (torch.half, 0)
        with DEVICE:
            shapes = [(1 + REQUESTS * width, PAGE, heads, dim + extra) for dim in dims]
            self.caches = [torch.empty(shape, dtype=dtype) for shape in shapes]
            self.new = [torch.zeros(tokens, heads, dim).half() for dim in dims]
            self.q = torch.randn(tokens, HEADS, sum(dims) if self.is_mla else dims[0]).half()
            self.slots, self.picks = torch.full((tokens,), -1), torch.zeros(tokens, TOP_K).int()
            starts, lengths = torch.arange(REQUESTS + 1) * each, torch.full((REQUESTS,), each)
            self.batch = Batch(
                tokens, starts.int(), lengths.int(), torch.zeros(REQUESTS, 1000).int()
            )
        for cache in self.caches:
            cache.view(torch.int8).fill_(-1)  # NaN, in every float.
        self.layer = (
            LatentLayer(0.1, *dims, None, None, None)
            if self.is_mla
            else Layer(0.1, None, None, None)
        )

    def arguments(self):
        if not self.is_mla:
            return self.q, *self.caches
        return *self.q.split([128, 32], -1), *self.caches

    def warm_up(self):
        append(*self.new, *self.caches, self.slots)
        self.layer.warm_up(*self.arguments(), *[self.picks] * (self.kind == "top-k"))

    def step(self):
        append(*self.new, *self.caches, self.slots)
        last = [self.picks] * (self.kind == "top-k") if self.is_mla else [torch.empty_like(self.q)]
        return self.layer.attend(*self.arguments(), self.batch, *last)

    def load(self, lengths):
        """Fill the buffers for requests of these lengths. The result is the output in fp64."""
        self.batch.lengths.zero_(), self.batch.table.zero_(), self.slots.fill_(-1)
        self.q.normal_(), self.picks.fill_(-1)
        wanted = []
        for row, (request, length) in enumerate(lengths.items()):
            at, own = (
                torch.arange(length, device=DEVICE),
                slice(row * self.each, (row + 1) * self.each),
            )
            slots = self.pages[request, at // PAGE] * PAGE + at % PAGE
            k, v = (x[request, :length] for x in self.history)
            append(k, v, *self.caches, slots[: -self.each])
            self.new[0][own], self.new[1][own] = k[-self.each :], v[-self.each :]
            self.slots[own], self.batch.lengths[row] = slots[-self.each :], length
            self.batch.table[row, : self.pages.shape[1]] = self.pages[request]

            seen = at <= at[-self.each :, None]
            if self.kind == "top-k":
                picks = torch.rand(seen.shape, device=DEVICE).argsort()[:, :TOP_K]
                self.picks[own, : picks.shape[1]] = picks
                seen &= torch.zeros_like(seen).scatter(1, picks, True)
            k, v = (torch.cat([k, v], -1), k) if self.is_mla else (k, v)
            k, v = (x.double().repeat_interleave(HEADS // x.shape[1], 1) for x in (k, v))
            scores = torch.einsum("qhd,khd->hqk", self.q[own].double(), k) * 0.1
            weights = scores.masked_fill(~seen, -torch.inf).softmax(-1)
            wanted.append(torch.einsum("hqk,khd->qhd", weights, v))
        return torch.cat(wanted)


def check_replays(kind, each, longest):
    model = Model(kind, each, longest)
    model.warm_up()  # With other shapes than the capture has, as for a drafter.
    replay = capture(model.step)
    for lengths in ({2: longest, 0: each}, {0: longest // 2 + 1, 1: 7, 2: longest - 3}):
        wanted = model.load(lengths)
        torch.testing.assert_close(replay()[: len(wanted)].double(), wanted, atol=3e-3, rtol=3e-3)


@pytest.mark.accelerator
@pytest.mark.parametrize("each", [1, 4], ids=["decode", "drafts"])
@pytest.mark.parametrize("kind", ["float", "int8", "mla", "top-k"])
def test_a_graph_with_dummy_lengths_replays_with_longer_ones(kind, each):
    check_replays(kind, each, 5000)


@pytest.mark.cpu  # The test above has a real graph.
@pytest.mark.parametrize("backend", ["emulated"], indirect=True)
@pytest.mark.ascend
@pytest.mark.emulated
@pytest.mark.parametrize("family", ["portable", "scheduled"])
@pytest.mark.parametrize(("kind", "each"), [("float", 1), ("int8", 2), ("mla", 2)])
def test_a_trace_does_so_on_the_emulator(backend, family, kind, each):
    with gate.using(family):
        model = Model(kind, each, 300)
        model.layer.is_warm = True  # A warm-up would compile every other kernel too.
        replay, wanted = capture(model.step), model.load({2: 300, 0: 7})
        torch.testing.assert_close(replay()[: len(wanted)].double(), wanted, atol=3e-3, rtol=3e-3)
