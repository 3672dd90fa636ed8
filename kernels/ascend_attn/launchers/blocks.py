"""A block mask as the kernels take it. `tiles.blocks` reads these tables."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ascend_attn.problems.attention import Problem
from ascend_attn.problems.options import Inputs
from ascend_attn.tiles.blocks import Blocks

_HEAVY = 1.5  # Times the mean number of kept blocks.


def list_blocks(keep: Tensor) -> tuple[Tensor, Tensor]:
    """The lists and the order of a bool [batches, heads, rows, cols] mask.

    Cores finish together when the heaviest rows go first. The other rows stay head by head, which
    keeps K and V in the cache. The arithmetic is float, because Ascend sorts integers on its CPU.
    """
    batches, heads, rows, cols = keep.shape
    before = F.pad(keep.float().cumsum(3), (1, 0))
    numbers = torch.arange(cols, dtype=torch.float32, device=keep.device)
    kept = torch.where(keep, numbers, cols).sort(3).values
    counts = before[..., -1].reshape(batches * heads, rows)
    heavy = counts > _HEAVY * counts.mean()
    head = torch.arange(1, batches * heads + 1, dtype=torch.float32, device=keep.device)[:, None]
    order = (torch.where(heavy, 0, head) * (cols + 1) - counts).flatten().argsort()
    return torch.cat([before, kept], 3).int(), torch.cat([heavy.sum()[None], order]).int()


def _by_keys(problem: Problem, lists: Tensor) -> Tensor:
    """The mask with a row per block of keys, and a column per query block of each head of a group.

    It holds only the blocks that the problem's bounds leave visible.
    """
    (height, width), (first, last), keys = problem.block_size, problem.bounds, problem.keys
    start, count = problem.hidden // width, -(-keys.length // width)
    keep = lists[..., start + 1 : start + count + 1] > lists[..., start : start + count]
    rows = torch.arange(keep.shape[2], device=keep.device)[:, None] * height
    ahead = torch.arange(count, device=keep.device) * width - rows
    if first is not None:
        keep &= ahead + width > first
    if last is not None:
        keep &= ahead - height < last
    group = problem.heads // keys.heads
    keep = keep.expand(-1, max(keep.shape[1], group), -1, -1).unflatten(1, (-1, group))
    return keep.flatten(2, 3).mT


def block_pointers(problem: Problem, x: Inputs, by_keys: bool = False) -> dict[str, Tensor]:
    if problem.mask_blocks is None or x.block_lists is None or x.block_order is None:
        return {}
    tables = x.block_lists, x.block_order
    lists, order = list_blocks(_by_keys(problem, x.block_lists)) if by_keys else tables
    return {"lists": lists.contiguous(), "order": order.contiguous()}


def blocks_record(problem: Problem, by_keys: bool) -> Blocks:
    if problem.mask_blocks is None:
        return Blocks(0, 0, 0, 0, 0, None, None)
    (batches, heads, rows, cols), (height, width) = problem.mask_blocks, problem.block_size
    if not by_keys:
        return Blocks(batches, heads, rows, cols, problem.hidden // width, height, width)
    group, count = problem.heads // problem.keys.heads, -(-problem.keys.length // width)
    return Blocks(batches, max(heads // group, 1), count, group * rows, 0, width, height)
