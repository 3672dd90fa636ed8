"""Dropout's seed and scalars."""

import struct

import torch
from torch import Tensor

from ascend_attn.launchers.checks import check_like

_SEED_WORDS = 4


def draw_seed(device: torch.device) -> Tensor:
    """Drawn on the device, so that a captured graph gets a new one at each replay."""
    return torch.randint(0, 2**31 - 1, (_SEED_WORDS,), dtype=torch.int32, device=device)


def check_dropout(dropout_p: float, seed: Tensor | None, device: torch.device) -> None:
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p is {dropout_p}; accepted: 0 to 1")
    if (seed is None) != (dropout_p == 0):
        raise ValueError(
            f"dropout_p is {dropout_p} and seed is {'None' if seed is None else 'given'}; "
            "a seed goes with a positive dropout_p, and only with that"
        )
    if seed is not None:
        check_like("seed", seed, device, torch.int32)
        if tuple(seed.shape) != (_SEED_WORDS,):
            raise ValueError(f"seed has shape {tuple(seed.shape)}; accepted: ({_SEED_WORDS},)")


def dropout_arguments(dropout_p: float) -> dict[str, float | None]:
    """The threshold among signed 32-bit numbers, and the factor of the weights that are kept."""
    if dropout_p == 0:
        return {"threshold": None, "gain": None}
    (threshold,) = struct.unpack("f", struct.pack("f", round((dropout_p - 0.5) * 2**32)))
    return {"threshold": threshold, "gain": 0.0 if dropout_p == 1 else 1 / (1 - dropout_p)}
