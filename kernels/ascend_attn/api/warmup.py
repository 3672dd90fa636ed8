"""Compiling ahead of the first real call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ascend_attn import devices
from ascend_attn.api.arguments import check_tensors, refuse
from ascend_attn.api.flash import flash_attention
from ascend_attn.api.int8 import int8_attention
from ascend_attn.launchers.flash import FLASH
from ascend_attn.launchers.masks import compact


def _resized(x: Tensor, axis: int, size: int) -> Tensor:
    shape = list(x.shape)
    shape[axis] = size
    return x.new_ones(shape)


def warmup(function: Callable[..., Any], *args: Any, **options: Any) -> None:
    """Compile the kernels of `function(*args, **options)`, ahead of serving or graph capture.

    This also settles which config is used if the tuned one does not compile. For `flash_attention`
    and `int8_attention` it covers every sequence length; another function is compiled for calls of
    this one's length bucket. An op that writes to its arguments does so here too.
    """
    if not callable(function):
        raise refuse("function", function, "a function such as ascend_attn.flash_attention")
    if not args:
        raise TypeError("warmup needs the tensors of an example call after the function")
    check_tensors(1, args=args[0])
    function(*args, **options)
    if function in (flash_attention, int8_attention):
        given = dict(zip(("q", "k", "v", "attn_mask"), args, strict=False)) | options
        axis = 1 if options.get("layout") == "BSHD" else 2
        # A bucket's fewest keys may not fill a tile, which takes a kernel of its own.
        lengths = {max(least, 2) for _, least in FLASH.lengths} | {FLASH.block_n[-1]}
        for length in sorted(lengths):
            call = given | {name: _resized(given[name], axis, length) for name in "kv"}
            call["q"] = _resized(given["q"], axis, 2)
            if (mask := given.get("attn_mask")) is not None:
                batch, heads, queries, keys = compact(mask).shape
                shape = batch, heads, min(queries, 2), length if keys > 1 else 1
                call["attn_mask"] = mask.new_ones(shape)
            with torch.no_grad():
                function(**call)
    devices.of(args[0].device).synchronize()
