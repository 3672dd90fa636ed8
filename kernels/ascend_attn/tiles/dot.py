"""The product of two float tiles."""

import triton.language as tl

from ascend_attn.tiles.nvidia import dot_in_runs
from ascend_attn.tiles.records import helper
from ascend_attn.tiles.vendor import FOR_ASCEND

# Huawei's compiler keeps a running sum of dots in L0C, which overflows. It leaves a running
# difference to the vector cores.
SIGN = tl.constexpr(-1.0 if FOR_ASCEND else 1.0)


@helper
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """`acc + a @ b` in fp32. `acc` may be `None`."""
    if not FOR_ASCEND and a.dtype == tl.float32:
        acc = dot_in_runs(a, b) if acc is None else acc + dot_in_runs(a, b)
    elif acc is None:  # Triton 3.2 takes a `None` that came in as an argument for a tile.
        acc = tl.dot(a, b, input_precision="ieee")
    else:
        acc = tl.dot(a, b, acc, input_precision="ieee")
    return acc


@helper
def accumulate(acc: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`acc + SIGN * a @ b`, with `a` narrowed to the dtype of `b`."""
    if FOR_ASCEND:
        acc -= dot(a.to(b.dtype), b, None)
    else:
        acc = dot(a.to(b.dtype), b, acc)
    return acc
