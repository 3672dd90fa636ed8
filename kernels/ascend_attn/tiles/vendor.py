"""What only Triton-Ascend has."""

import importlib.util

import triton.language as tl

FOR_ASCEND = tl.constexpr(importlib.util.find_spec("triton.backends.ascend") is not None)

try:
    import triton.language.extra.cann.extension as ascend
except ImportError:  # Release 3.2.0 has the slices and the saturating cast in the core language.
    ascend = tl

__all__ = ["FOR_ASCEND", "ascend"]
