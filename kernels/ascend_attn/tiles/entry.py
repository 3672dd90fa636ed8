"""The decorator for kernel entry points."""

import inspect
from collections.abc import Callable

import triton
import triton.language as tl


def kernel(fn: Callable[..., None]) -> triton.JITFunction:
    """`triton.jit` that never specialises on a run-time scalar, so a new length compiles nothing.

    A kernel lists its pointers first, with names that end in `_ptr`, then its scalars, then its
    constexprs. A pointer or scalar that is `None` compiles its feature away. Such a scalar is
    annotated `tl.tensor`: Triton 3.2 would give `None` and an annotated integer one cache entry.
    """
    scalars = [
        name
        for name, parameter in inspect.signature(fn).parameters.items()
        if not name.endswith("_ptr") and parameter.annotation is not tl.constexpr
    ]
    return triton.jit(fn, do_not_specialize=scalars)
