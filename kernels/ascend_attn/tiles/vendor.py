"""What only some builds of Triton have."""

import importlib.util
import types
from typing import Any

import triton
import triton.language as tl

FOR_ASCEND = tl.constexpr(importlib.util.find_spec("triton.backends.ascend") is not None)
HINTS_BUFFERS = tl.constexpr(triton.__version__.startswith("3.2"))
"""Whether a tile may ask for a second buffer.

With that hint, the compiler inside Triton-Ascend 3.6 uses only one vector core, and overflows.
"""


def _or_none(home: types.ModuleType) -> Any:
    """A view of a module in which a missing function is `None`.

    Triton 3.2 looks up every attribute that a kernel names, even in a branch that is compiled away.
    """

    def find(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(home, name, None)

    view = types.ModuleType(f"{__name__}.view")
    vars(view)["__getattr__"] = find
    return view


try:
    import triton.language.extra.cann.extension as _extension
except ImportError:  # Release 3.2.0 has the slices and the saturating cast in the core language.
    _extension = tl

ascend = _or_none(_extension)
recent = _or_none(tl)
"""The language, with what upstream added after 3.2."""
