"""Timing a call on any device."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

_FLUSH_BYTES = 256 * 2**20  # More than the L2 cache of an H200 or a 910B.


def device_name(device: torch.device) -> str:
    return (
        "cpu" if device.type == "cpu" else torch.get_device_module(device).get_device_name(device)
    )


def median_seconds(call: Callable[[], Any], device: torch.device, budget_s: float = 0.1) -> float:
    """The median time of a call that finds the cache cold, over `budget_s` and at least 5 runs."""
    call()
    if device.type == "cpu":
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    module = torch.get_device_module(device)
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.int8, device=device)

    def sample(runs: int) -> list[float]:
        events = [[module.Event(enable_timing=True) for _ in range(2)] for _ in range(runs)]
        for start, end in events:
            flush.zero_()
            start.record()
            call()
            end.record()
        module.synchronize(device)
        return [start.elapsed_time(end) / 1e3 for start, end in events]

    return statistics.median(sample(min(max(int(budget_s / min(sample(2))), 5), 200)))
