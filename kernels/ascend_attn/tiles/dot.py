"""The product of two float tiles."""

import triton
import triton.language as tl

from ascend_attn.tiles.vendor import FOR_ASCEND


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """`acc + a @ b` in fp32; `acc` may be `None`.

    NVIDIA sums an fp32 product term by term, which misses the accuracy rule. So there the inner
    axis is cut into as many as 16 runs, each summed apart.
    """
    M: tl.constexpr = a.shape[0]
    K: tl.constexpr = a.shape[1]
    if FOR_ASCEND or a.dtype != tl.float32:
        if acc is None:  # Triton 3.2 takes a `None` that came in as an argument for a tile.
            acc = tl.dot(a, b, input_precision="ieee")
        else:
            acc = tl.dot(a, b, acc, input_precision="ieee")
    else:
        RUNS: tl.constexpr = 16 if K > 256 else K // 16
        a_runs = tl.permute(tl.reshape(a, (M, RUNS, K // RUNS)), (1, 0, 2))
        b_runs = tl.reshape(b, (RUNS, K // RUNS, b.shape[1]))
        product = tl.sum(tl.dot(a_runs, b_runs, input_precision="ieee"), 0)
        acc = product if acc is None else acc + product
    return acc
