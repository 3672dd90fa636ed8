"""Calls of each op, for `compile-check`, `tune` and `check`. A new module here joins all three."""

import functools
import importlib
import pkgutil

from ascend_attn.workloads.base import Suite


@functools.cache
def suites() -> dict[str, Suite]:
    """Every op's suite, by the op's name in config files."""
    modules = [
        importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)
    ]
    return {s.tunable.name: s for module in modules for s in getattr(module, "SUITES", ())}
