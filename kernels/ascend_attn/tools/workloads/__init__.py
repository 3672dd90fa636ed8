"""Calls of each op, for `compile-check`, `tune` and `check`. A new module here joins all three."""

import functools
import importlib
import pkgutil

from ascend_attn.config.shapes import ShapeClass
from ascend_attn.devices.releases import OLDEST
from ascend_attn.tools.workloads.base import Floor, Suite


@functools.cache
def suites() -> dict[str, Suite]:
    """Every op's suite, by the op's name in config files."""
    modules = [
        importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)
    ]
    return {s.tunable.name: s for module in modules for s in getattr(module, "SUITES", ())}


def floor(shape: ShapeClass, release: str) -> Floor:
    """What a release of the compiler must make of a shape class. The oldest only has to fit it."""
    return Floor() if release == OLDEST else suites()[shape.op].floor(shape)
