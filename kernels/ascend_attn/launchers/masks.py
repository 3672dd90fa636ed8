"""Masks as the kernels take them."""

import math

import torch

from ascend_attn.devices import Device
from ascend_attn.launchers.problem import Problem
from ascend_attn.launchers.strides import live_strides, round_up, with_dense_rows
from ascend_attn.tuning.config import Config

_tables: dict[tuple[torch.device, int, int], torch.Tensor] = {}


def edge_table(device: Device, where: torch.device, config: Config) -> torch.Tensor | None:
    """The two planes that `tiles.edges` cuts Ascend's masks from."""
    if not device.target.is_ascend:
        return None
    m, n = config.block_m, config.block_n
    table = _tables.get((where, m, n))
    if table is None:
        r = torch.arange(-m, m + 2 * n, device=where)[:, None]
        c = torch.arange(2 * n, device=where)
        keep = torch.stack([c <= r, c >= r]) & (c < n)
        table = torch.zeros(keep.shape, dtype=torch.float32, device=where)
        table.masked_fill_(~keep, -math.inf)
        if not device.is_capturing():  # A captured table is only filled when the graph replays.
            device.synchronize()  # Other streams will read it.
            _tables[where, m, n] = table
    return table


def compact(mask: torch.Tensor) -> torch.Tensor:
    """A mask with four axes, of size 1 where it is expanded."""
    mask = mask[(None,) * (4 - mask.dim())]
    if 0 in mask.stride():
        mask = mask[tuple(slice(1 if stride == 0 else None) for stride in mask.stride())]
    return mask


def mask_form(mask: torch.Tensor | None) -> str | None:
    """ "key" or "query" for a mask that varies along that axis alone, or else "dense"."""
    if mask is None:
        return None
    *_, queries, keys = compact(mask).shape
    return "key" if queries == 1 else "query" if keys == 1 else "dense"


def mask_kind(problem: Problem, form: str | None, biased: bool = False) -> str:
    """The heaviest of `tuning.config.MASKS` that applies."""
    heaviest_first = {
        "dense": form in ("dense", "query"),
        "bias": biased,
        "window": problem.left is not None,
        "key": form == "key",
        "causal": problem.right is not None,
    }
    return next((kind for kind, applies in heaviest_first.items() if applies), "none")


def padded_bias(mask: torch.Tensor, length: int, tile: int) -> torch.Tensor:
    """A [b, h, length or 1] mask as a dense fp32 bias, padded to whole tiles with -inf."""
    shape = (*mask.shape[:2], round_up(length, tile))
    if mask.dtype != torch.bool and mask.shape == shape:
        return mask.float().contiguous()
    bias = mask.new_full(shape, -math.inf, dtype=torch.float32)
    if mask.dtype == torch.bool:
        bias[..., :length].masked_fill_(mask, 0)
    else:
        bias[..., :length] = mask
    return bias


def kernel_mask(mask: torch.Tensor, problem: Problem, config: Config) -> torch.Tensor:
    """What `tiles.bias.add_mask` reads. A dense mask is copied only if its rows are not dense."""
    form, mask = mask_form(mask), compact(mask)
    if form == "key":
        return padded_bias(mask[:, :, 0], problem.keys.length, config.block_n)
    if form == "query":
        return padded_bias(mask[..., 0], problem.len_q, config.block_m)
    mask = with_dense_rows(mask)
    return mask.view(torch.int8) if mask.dtype == torch.bool else mask


def mask_arguments(
    mask: torch.Tensor | None, problem: Problem, config: Config, direct: bool = False
) -> dict[str, object]:
    """The scalars that go with `kernel_mask`."""
    b, h, s, *_ = (0, 0, 0) if mask is None else live_strides(kernel_mask(mask, problem, config))
    return {
        "mask_b": b,
        "mask_h": h,
        "mask_s": s,
        "MASK": "key_direct" if direct else mask_form(mask),
    }


def swapped(config: Config) -> Config:
    """The tile in queries and keys, of a kernel whose rows are keys."""
    return Config(config.block_n, config.block_m)


def transposed_mask_arguments(
    mask: torch.Tensor | None, problem: Problem, config: Config
) -> dict[str, object]:
    """`mask_arguments` for a kernel whose rows are keys."""
    forms = {None: None, "key": "query", "query": "key", "dense": "transposed"}
    return mask_arguments(mask, problem, swapped(config)) | {"MASK": forms[mask_form(mask)]}
