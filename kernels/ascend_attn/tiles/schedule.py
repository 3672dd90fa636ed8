"""Which task a core takes next, and which key tiles that task can see."""

import triton.language as tl

from ascend_attn.tiles.records import helper


@helper
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """`tl.clamp` for integers."""
    return tl.maximum(tl.minimum(x, high), low)


@helper
def deal_task(slot: tl.tensor, tasks: tl.tensor) -> tl.tensor:
    """The task behind `slot`. Every two rounds, a core takes two neighbours."""
    cores = tl.num_programs(0)
    core = slot % cores
    base = slot // (2 * cores) * (2 * cores)
    cores_with_two = clamp(tasks - base - cores, 0, cores)
    return base + core + tl.minimum(core, cores_with_two) + (slot - base) // cores


@helper
def deal_sorted(slot: tl.tensor, tasks: tl.tensor) -> tl.tensor:
    """The task behind `slot`, for tasks that are sorted by cost. Odd rounds go backwards."""
    cores = tl.num_programs(0)
    core = slot % cores
    taking = tl.minimum(tasks - (slot - core), cores)
    return slot + slot // cores % 2 * (taking - 1 - 2 * core)


@helper
def fold_task(task: tl.tensor, blocks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A task's (head, block). Blocks go last, first, last but one, second, ..."""
    head = task // blocks
    place = task % blocks
    # With an odd count, odd heads run backwards, so that the two unpaired middle blocks meet.
    place += (head * blocks) % 2 * (blocks - 1 - 2 * place)
    block = place // 2 + (1 - place % 2) * (blocks - 1 - place)
    return head, block


@helper
def visible_tiles(
    row: tl.tensor,
    height: tl.tensor,
    cols: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    BLOCK_N: tl.constexpr,
    GRAIN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where the tiles that `height` rows see start, how many they are, and where their columns end.

    Row i sees the columns from i + first to i + last, and `None` is unbounded. Tiles are laid
    backwards from the end, which is first rounded up to a multiple of GRAIN.

    Rows that see nothing still get one tile, which its edges mask entirely. On Ascend, a loop of
    zero trips can leave its accumulator unwritten.
    """
    end = cols
    if last is not None:
        end = clamp(row + height + last, 1, cols)
    start = 0
    if first is not None:
        start = clamp(row + first, 0, end - 1)
    stop = tl.cdiv(end, GRAIN) * GRAIN
    tiles = tl.cdiv(stop - start, BLOCK_N)
    return stop - tiles * BLOCK_N, tiles, end
