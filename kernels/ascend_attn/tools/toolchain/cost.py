"""A model of a launch's time, from its instruction list and the part's peak rates.

It knows nothing of latency, synchronisation or instruction overhead. Use it to rank configs and
name the bound, not to predict a measurement.
"""

import math
from dataclasses import dataclass

import torch

from ascend_attn.tools.toolchain import balance
from ascend_attn.tools.toolchain.check import Checked
from ascend_attn.tools.toolchain.listing import Listing, Work
from ascend_attn.tools.toolchain.parts import Part

# Tiles that are read again, and those passed between cube and vector cores, are taken to hit the
# L2 cache. Huawei's kernel libraries rate it at five times HBM (`l2BW` in ops-transformer).
_L2_OVER_HBM = 5


@dataclass(frozen=True)
class Estimate:
    """Modelled seconds on the busiest core."""

    cube: float
    vector: float
    transfer: float
    total: float

    @property
    def bound(self) -> str:
        return max(("cube", "vector", "transfer"), key=lambda unit: getattr(self, unit))


def _seconds(work: Work, listing: Listing, part: Part) -> tuple[float, float, float]:
    """The cube, vector and transfer time of one program's work."""
    rates = {"half": part.cube_flops, "int8": 2 * part.cube_flops, "float": part.cube_flops_fp32}
    cube = sum(flops / rates[kind] for kind, flops in work.cube_flops.items()) * part.cube_cores
    vector = work.vector_ops / (part.vector_flops / 2 / part.vector_cores)
    if listing.has_cube:
        moved = (work.cube_bytes + work.vector_bytes * listing.vector_cores) * part.cube_cores
    else:
        moved = work.vector_bytes * part.vector_cores
    return cube, vector, moved / (_L2_OVER_HBM * part.hbm_bytes_per_s)


def estimate(checked: Checked, part: Part) -> Estimate:
    """For a launch that was recorded on `part` and fits."""
    arguments, listing = checked.launch.arguments, checked.report.listing
    assert listing is not None
    cores = checked.launch.grid[0]
    tasks = math.ceil(arguments["tasks"] / cores)
    trips = checked.workload.trips(arguments) if checked.workload else 1
    if trips is None:
        trips = int(balance.tiles_by_core(arguments, cores).sum(0).max()) / tasks

    once, each = (
        _seconds(listing.per_task, listing, part),
        _seconds(listing.per_trip, listing, part),
    )
    cube, vector, transfer = (tasks * (a + trips * b) for a, b in zip(once, each, strict=True))
    tensors = [x for x in arguments.values() if isinstance(x, torch.Tensor)]
    from_hbm = sum(x.numel() * x.element_size() for x in tensors) / part.hbm_bytes_per_s

    total = tasks * (sum(once) + trips * (max(each) if checked.report.overlapped else sum(each)))
    return Estimate(cube, vector, max(transfer, from_hbm), max(total, from_hbm))
