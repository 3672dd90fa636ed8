"""Block masks, and the dense masks that mean the same."""

import torch

from support.attention import DEVICE


def random_blocks(len_q, len_k, block_size=(128, 128), outer=(1, 1)):
    """About half of the blocks. The first row keeps its last block and drops its first."""
    rows, columns = -(-len_q // block_size[0]), -(-len_k // block_size[1])
    keep = torch.rand(*outer, rows, columns) < 0.5
    keep[..., 0, 0], keep[..., 0, -1], keep[..., -1, 0] = False, True, True
    return keep.to(DEVICE)


def expanded(mask, len_q, len_k):
    rows, columns = (torch.arange(n, device=DEVICE) for n in (len_q, len_k))
    dense = mask.keep[:, :, rows // mask.block_size[0]][..., columns // mask.block_size[1]]
    left, right = mask.window or (None, None)
    ahead = columns - rows[:, None]
    dense = dense if left is None else dense & (ahead >= -left)
    return dense if right is None else dense & (ahead <= right)


def grid(*rows):
    """[1, 1, rows, columns] from strings such as "x.x"."""
    return torch.tensor([[[[c == "x" for c in row] for row in rows]]], device=DEVICE)
