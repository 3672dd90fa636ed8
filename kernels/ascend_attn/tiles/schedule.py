"""Which task a core takes next, and which key tiles that task can see."""

import triton
import triton.language as tl


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """`tl.clamp` for integers."""
    return tl.maximum(tl.minimum(x, high), low)


@triton.jit
def deal_task(slot: tl.tensor, tasks: tl.tensor) -> tl.tensor:
    """The task behind `slot`. Every two rounds, a core takes two neighbours."""
    cores = tl.num_programs(0)
    core = slot % cores
    base = slot // (2 * cores) * (2 * cores)
    cores_with_two = clamp(tasks - base - cores, 0, cores)
    return base + core + tl.minimum(core, cores_with_two) + (slot - base) // cores


@triton.jit
def fold_task(task: tl.tensor, blocks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A task's (head, block). Blocks go last, first, last but one, second, ..."""
    head = task // blocks
    place = task % blocks
    # With an odd count, odd heads run backwards, so that the two unpaired middle blocks meet.
    place += (head * blocks) % 2 * (blocks - 1 - 2 * place)
    block = place // 2 + (1 - place % 2) * (blocks - 1 - place)
    return head, block


@triton.jit
def pick_task(slot: tl.tensor, tasks: tl.tensor, blocks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The (head, block) behind `slot`, where core c strides over slots c, c + cores, ...

    Folding makes any two neighbours cost the same under a causal mask, and a core takes them in
    pairs. Heads stay in order, which keeps the K and V in flight within the cache.
    """
    return fold_task(deal_task(slot, tasks), blocks)


@triton.jit
def visible_tiles(
    row: tl.tensor,
    len_q: tl.tensor,
    len_k: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    FROM_END: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The key tiles that the query block at `row` sees: (origin, count, end of the last key seen).

    Query i sees keys i + first to i + last; `None` is unbounded. Tiles start on multiples of
    BLOCK_N, or with FROM_END are laid backwards from `end`, so that none reaches past the last key.

    A block that sees nothing still gets one tile, which its edges mask entirely: on Ascend, a loop
    of zero trips can leave its accumulator unwritten.
    """
    end = len_k
    if last is not None:
        end = clamp(tl.minimum(row + BLOCK_M, len_q) + last, 1, len_k)
    start = 0
    if first is not None:
        start = clamp(row + first, 0, end - 1)
    if FROM_END:
        origin = end - tl.cdiv(end - start, BLOCK_N) * BLOCK_N
    else:
        origin = start // BLOCK_N * BLOCK_N
    return origin, tl.cdiv(end - origin, BLOCK_N), end


@triton.jit
def place_tile(
    origin: tl.tensor, index: tl.tensor, end: tl.tensor, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's first key, and how many of its keys count. A tile before key 0 moves up to it."""
    start = origin + index * BLOCK_N
    col = tl.maximum(start, 0)
    return col, tl.minimum(start + BLOCK_N, end) - col
