"""Into how many parts the paged kernel cuts the keys of a request."""

import functools
from collections.abc import Callable

from ascend_attn.config.shapes import Config
from ascend_attn.devices import Device
from ascend_attn.launchers.strides import round_up
from ascend_attn.problems.requests import MOST_SPLITS, Requests

_FEWEST_KEYS = 256  # Per split.
_BUSY_WARPS = 8  # On each multiprocessor of a GPU.
# Flash attention's bits depend on neither the batch nor the core count. So its keys are split as
# for one request on a typical device, in parts that are long enough to cost a large batch little.
LONG_SPLIT = 1024
_TYPICAL_CUBE_CORES, _TYPICAL_GPU_PROGRAMS = 20, 264


@functools.lru_cache(maxsize=4096)
def choose_splits(tasks: int, most: int, slots: int) -> int:
    """The fewest splits that keep `slots` programs nearly as busy as any up to `most` would."""

    def busy(splits: int) -> float:
        return tasks * splits / round_up(tasks * splits, slots)

    choices = range(1, max(min(most, slots, MOST_SPLITS), 1) + 1)
    enough = 0.95 * max(map(busy, choices))
    return next(splits for splits in choices if busy(splits) >= enough)


def splitter(
    device: Device, config: Config, requests: Requests, tasks: int
) -> Callable[[int], int]:
    """Gives the splits for a number of keys. A request has so many `tasks` per split."""
    problem, on_cube = requests.problem, device.lowering.on_cube
    if problem.options.num_splits or problem.options.batch_invariant:
        return lambda keys: problem.options.num_splits or 1
    if requests.full:
        fewest, slots = LONG_SPLIT, _TYPICAL_CUBE_CORES if on_cube else _TYPICAL_GPU_PROGRAMS
    else:
        fewest, slots, tasks = _FEWEST_KEYS, device.target.cube_cores, tasks * requests.batch
        if not on_cube:  # It takes more programs to keep a GPU's memory busy.
            slots *= max(_BUSY_WARPS // dict(config.options).get("num_warps", 4), 1)
    most = MOST_SPLITS
    if problem.left is not None:
        most = min(most, (problem.left + requests.mean_tokens) // fewest)
    return lambda keys: choose_splits(tasks, min(keys // fewest, most), slots)
