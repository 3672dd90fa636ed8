"""Ring attention: the queries stay, while every rank's keys and values pass by."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ascend_attn.api.flash import flash_attention
from ascend_attn.api.int8 import int8_attention
from ascend_attn.api.merge import merge_attention
from ascend_attn.distributed import layouts
from ascend_attn.distributed.peers import Peers
from ascend_attn.distributed.routes import move

_ALL = slice(None)
_ALIGNMENT = 256  # Elements. V starts at a multiple, so no length needs a kernel of its own.


class Step(NamedTuple):
    """What this rank computes on one visiting shard of keys."""

    length: int
    queries: slice = _ALL
    keys: slice = _ALL
    causal: bool = False


def causal_steps(rank: int, ranks: int, length: int) -> list[Step]:
    """On zigzag shards. Each step has the work of two full chunk pairs, on every rank."""
    chunks = layouts.zigzag_chunks(length, ranks)

    def step(owner: int) -> Step:
        early, late = map(len, chunks[owner])
        if owner == rank:
            return Step(early + late, causal=True)
        if owner < rank:
            return Step(early + late, keys=slice(early))
        return Step(early + late, queries=slice(len(chunks[rank][0]), None))

    return [step((rank - i) % ranks) for i in range(ranks)]


class _Shard:
    """Room for the K and V of `length` tokens, or for their gradients, in one buffer.

    HCCL forbids two sends to one rank, or two receives from one rank, in a batch.
    """

    def __init__(self, k: Tensor, v: Tensor, length: int, dtype: torch.dtype) -> None:
        k_shape, v_shape = ((*x.shape[:2], length, x.shape[3]) for x in (k, v))
        k_size, v_size = math.prod(k_shape), math.prod(v_shape)
        v_start = k_size + -k_size % _ALIGNMENT
        # NCCL needs every rank in a group's first batch, so even an empty shard has one value.
        self.buffer = k.new_empty(max(v_start + v_size, 1), dtype=dtype)
        self.k = self.buffer[:k_size].view(k_shape)
        self.v = self.buffer[v_start : v_start + v_size].view(v_shape)


def _pass_on(ring: Peers, shard: _Shard, length: int) -> Callable[[], _Shard]:
    """Start one hop. The result waits for the shard of `length` tokens that arrives."""
    arriving = _Shard(shard.k, shard.v, length, shard.buffer.dtype)
    after, before = (ring.members[(ring.rank + step) % ring.size] for step in (1, -1))
    operations = [
        dist.P2POp(dist.isend, shard.buffer, after, ring.group),
        dist.P2POp(dist.irecv, arriving.buffer, before, ring.group),
    ]
    requests = dist.batch_isend_irecv(operations)

    def wait() -> _Shard:
        for request in requests:
            request.wait()
        operations.clear()  # Until here it kept the tensors in flight alive.
        return arriving

    return wait


def _visits(
    ring: Peers, steps: Sequence[Step], k: Tensor, v: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each step's K and V. The next are already on their way while the caller computes."""
    shard = _Shard(k, v, k.shape[2], k.dtype)
    shard.k.copy_(k)
    shard.v.copy_(v)
    for following in steps[1:]:
        wait = _pass_on(ring, shard, following.length)
        yield shard.k, shard.v
        shard = wait()
    yield shard.k, shard.v


def _part_gradients(
    qkv: Sequence[Tensor], out: Tensor, lse: Tensor, d_out: Tensor, **options: Any
) -> Sequence[Tensor]:
    """What some of the keys add to the gradients. `out` and `lse` are those of all the keys."""
    d_lse = None
    if out.dtype == torch.float32:
        # In fp32 the op refines its statistics from the keys that it is given, so it needs the
        # part's own result, and the gradients that the merge would hand to that.
        part, part_lse = flash_attention(*qkv, return_lse=True, **options)
        d_out = d_out * (part_lse - lse).exp().masked_fill_(part_lse == -math.inf, 0)[..., None]
        d_lse, out, lse = (d_out * (part - out)).sum(-1), part, part_lse
    return torch.ops.ascend_attn.flash_attention_backward(d_out, d_lse, out, lse, *qkv, **options)[
        :3
    ]


class _Ring(torch.autograd.Function):
    """Keeps only this rank's keys for the backward pass, which sends them round again."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        ring: Peers,
        steps: Sequence[Step],
        scale: float | None,
        int8: bool,
    ) -> Tensor:
        attend = int8_attention if int8 else flash_attention
        out = q.new_zeros((*q.shape[:3], v.shape[3]), dtype=torch.float32)
        lse = out.new_full(q.shape[:3], -math.inf)
        for step, shard in zip(steps, _visits(ring, steps, k, v), strict=True):
            rows = _ALL, _ALL, step.queries
            keys, values = (x[:, :, step.keys] for x in shard)
            part, part_lse = attend(
                q[rows], keys, values, causal=step.causal, scale=scale, return_lse=True
            )
            out[rows], lse[rows] = merge_attention([out[rows], part.float()], [lse[rows], part_lse])
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.ring, ctx.steps, ctx.scale, ctx.int8 = ring, steps, scale, int8
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> Any:
        if ctx.int8:
            raise NotImplementedError(
                "context_parallel_attention with int8=True has no backward pass; call it under "
                "torch.no_grad(), or detach its inputs"
            )
        q, k, v, out, lse = ctx.saved_tensors
        ring, steps = ctx.ring, ctx.steps
        dq = q.new_zeros(q.shape, dtype=torch.float32)
        sums = _Shard(k, v, k.shape[2], torch.float32)
        sums.buffer.zero_()
        wait: Callable[[], _Shard] = lambda: sums  # noqa: E731

        # A shard's gradients follow it one step behind, and a last hop brings them home.
        visits = zip(steps, _visits(ring, steps, k, v), [*steps[1:], steps[0]], strict=True)
        for step, shard, following in visits:
            rows = _ALL, _ALL, step.queries
            inputs = q[rows], *(x[:, :, step.keys] for x in shard)
            d_queries, d_keys, d_values = _part_gradients(
                inputs, out[rows], lse[rows], d_out[rows], causal=step.causal, scale=ctx.scale
            )
            dq[rows] += d_queries
            sums = wait()
            sums.k[:, :, step.keys] += d_keys
            sums.v[:, :, step.keys] += d_values
            wait = _pass_on(ring, sums, following.length)
        sums = wait()
        dk, dv = (x.to(q.dtype, copy=True) for x in (sums.k, sums.v))
        return dq.to(q.dtype), dk, dv, None, None, None, None


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    ring: Peers,
    lengths: Sequence[int],
    *,
    causal: bool,
    scale: float | None,
    int8: bool,
) -> Tensor:
    """Of consecutive [B, H, S, D] shards. `lengths` is the key count of each rank."""
    out: Tensor
    if ring.size == 1:
        out = (int8_attention if int8 else flash_attention)(q, k, v, causal=causal, scale=scale)
    elif causal:
        routes = [layouts.to_zigzag(ring.rank, lengths, x.shape[1]) for x in (q, k, v)]
        steps = causal_steps(ring.rank, ring.size, sum(lengths))
        out = _Ring.apply(*move(ring, routes, (q, k, v)), ring, steps, scale, int8)
        (out,) = move(ring, [routes[0].reversed()], [out])
    else:
        steps = [Step(lengths[(ring.rank - i) % ring.size]) for i in range(ring.size)]
        out = _Ring.apply(q, k, v, ring, steps, scale, int8)
    return out
