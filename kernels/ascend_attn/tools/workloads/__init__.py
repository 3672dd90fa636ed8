"""Calls of each op, for `compile-check`, `tune` and `check`. A new module here joins all three."""

import functools
import importlib
import pkgutil

from ascend_attn.config.shapes import ShapeClass
from ascend_attn.devices.chips import A2, Generation
from ascend_attn.devices.releases import NEWEST, OLDEST
from ascend_attn.tools.workloads.base import Floor, Suite, family


@functools.cache
def suites() -> dict[str, Suite]:
    """Every op's suite, by the op's name in config files."""
    modules = [
        importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)
    ]
    return {s.tunable.name: s for module in modules for s in getattr(module, "SUITES", ())}


def suites_of(chip: Generation, release: str = NEWEST) -> list[Suite]:
    """Those whose kernels these parts can run, with this release of the compiler."""
    portable = [x for op, x in suites().items() if family(op) != "scheduled"]
    if release == OLDEST:
        return [x for x in portable if not x.reads_cache]
    return list(suites().values()) if chip.schedules else portable


def floor(shape: ShapeClass, release: str, chip: Generation = A2) -> Floor:
    """What a release of the compiler must make of a shape class. The oldest only has to fit it.

    With no timeline, we ask only that a kernel fits at once and leaves no core idle.
    """
    if not chip.is_calibrated:
        return Floor(both_vector_cores=True, multibuffered=True)
    return Floor() if release == OLDEST else suites()[shape.op].floor(shape)
