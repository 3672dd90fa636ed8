"""Moving blocks of [B, H, S, D] tensors between ranks in one all-to-all, differentiably."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ascend_attn.distributed.peers import Peers


class Block(NamedTuple):
    """Some heads and tokens of a local tensor, and the rank that they go to or come from."""

    peer: int
    heads: range
    tokens: range

    def of(self, x: Tensor) -> Tensor:
        return x[:, self.heads.start : self.heads.stop, self.tokens.start : self.tokens.stop]


class Side(NamedTuple):
    """A local tensor's head and token counts, and the blocks that cover it."""

    heads: int
    tokens: int
    blocks: list[Block]

    @property
    def overlaps(self) -> bool:
        return sum(len(b.heads) * len(b.tokens) for b in self.blocks) > self.heads * self.tokens


class Route(NamedTuple):
    """Between two ranks, blocks pair up in the order listed. Those that land together are added.

    So the reversed route is the transpose: it undoes a rearrangement, and carries gradients.
    """

    source: Side
    target: Side

    def reversed(self) -> "Route":
        return Route(self.target, self.source)


def spans(lengths: Sequence[int]) -> list[range]:
    """Ranges of these lengths, end to end."""
    return list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(lengths)])))


def even_spans(length: int, count: int) -> list[range]:
    return [range(length * i // count, length * (i + 1) // count) for i in range(count)]


class _Buffer:
    """A flat buffer in peer order, with a slot for each block of some tensors."""

    def __init__(self, peers: Peers, sides: Sequence[Side], tensors: Sequence[Tensor]) -> None:
        blocks = [(block, i) for i, side in enumerate(sides) for block in side.blocks]
        blocks.sort(key=lambda pair: pair[0].peer)
        shapes = [block.of(tensors[i]).shape for block, i in blocks]
        self.flat = tensors[0].new_empty(sum(shape.numel() for shape in shapes))
        self.shares = [0] * peers.size
        self.slots = []
        pieces = self.flat.split([shape.numel() for shape in shapes])
        for (block, i), shape, piece in zip(blocks, shapes, pieces, strict=True):
            self.shares[block.peer] += shape.numel()
            self.slots.append((block, i, piece.view(shape)))


def _move(peers: Peers, routes: Sequence[Route], tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    sources, targets = zip(*routes, strict=True)
    results = [
        x.new_empty((x.shape[0], side.heads, side.tokens, x.shape[3]))
        for x, side in zip(tensors, targets, strict=True)
    ]
    outgoing, incoming = _Buffer(peers, sources, tensors), _Buffer(peers, targets, results)
    for block, i, slot in outgoing.slots:
        slot.copy_(block.of(tensors[i]))
    dist.all_to_all_single(
        incoming.flat, outgoing.flat, incoming.shares, outgoing.shares, group=peers.group
    )
    sums = {
        i: torch.zeros_like(results[i], dtype=torch.float32)
        for i, side in enumerate(targets)
        if side.overlaps
    }
    for block, i, slot in incoming.slots:
        if i in sums:
            block.of(sums[i]).add_(slot)
        else:
            block.of(results[i]).copy_(slot)
    return tuple(sums.get(i, x).to(x.dtype) for i, x in enumerate(results))


class _Move(torch.autograd.Function):
    """One node for all the tensors, so every rank runs it once whichever results it uses."""

    @staticmethod
    def forward(ctx: Any, peers: Peers, routes: Sequence[Route], *tensors: Tensor) -> Any:
        ctx.peers, ctx.routes = peers, routes
        return _move(peers, routes, tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, None, *move(ctx.peers, [route.reversed() for route in ctx.routes], grads)


def move(peers: Peers, routes: Sequence[Route], tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Send each tensor along its route. The tensors share a dtype."""
    return tensors if peers.size == 1 else _Move.apply(peers, routes, *tensors)
