"""An interpreter that refuses the memory accesses that an NPU would get wrong."""

import dataclasses
from unittest import mock

import numpy as np
import torch
from triton.runtime import interpreter

from ascend_attn.devices.ascend import ascend_target
from ascend_attn.devices.interpreter import InterpreterDevice


def _span(tensor):
    last = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + last * tensor.element_size()


def _gather(source, index, axis):
    """Triton-Ascend's interpreter lacks it, and only NVIDIA's primitives use it."""
    return interpreter.TensorHandle(np.take_along_axis(source.data, index.data, axis), source.dtype)


def _fma(x, y, z):
    """Triton's interpreter rounds the product, which a GPU does not."""
    exact = x.data.astype(np.float64) * y.data + z.data
    return interpreter.TensorHandle(exact.astype(z.data.dtype), z.dtype)


class StrictInterpreter(InterpreterDevice):
    """Every access stays inside one argument, and not even a masked address is below it."""

    def load(self, kernel, unit, args, options):
        """A device keeps the kernel of the first call, so later calls must be of the same kind."""

        def kinds(given):
            return [getattr(arg, "dtype", arg is None) for arg in given]

        run, first = super().load(kernel, unit, args, options), kinds(args)

        def checked(*given):
            assert kinds(given) == first, f"{kernel.__name__} was compiled for other arguments"
            run(*given)

        return checked

    def interpret(self, kernel, programs, *args):
        spans = [_span(arg) for arg in args if isinstance(arg, torch.Tensor) and arg.numel()]
        builder = interpreter.interpreter_builder
        load, store = builder.create_masked_load, builder.create_masked_store

        def check(pointers, mask):
            active = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
            if active.size:
                low, high = int(pointers.data.min()), int(active.max())
                assert any(start <= low and high <= end for start, end in spans), "out of bounds"

        def checked_load(pointers, mask, *rest):
            check(pointers, mask)
            return load(pointers, mask, *rest)

        def checked_store(pointers, value, mask, *rest):
            check(pointers, mask)
            return store(pointers, value, mask, *rest)

        with mock.patch.multiple(
            builder,
            create=True,
            create_masked_load=checked_load,
            create_masked_store=checked_store,
            create_gather=_gather,
            create_fma=_fma,
        ):
            super().interpret(kernel, programs, *args)


def changed(target, **changes):
    """`target` with other values for some of its own fields or its lowering's."""
    own = {name: changes.pop(name) for name in vars(target).keys() & changes.keys()}
    lowering = dataclasses.replace(target.lowering, **changes)
    return dataclasses.replace(target, lowering=lowering, **own)


def strict(target=None, **changes):
    """A strict interpreter for `target`, or else for a 20-core Ascend, with some facts changed."""
    target = target or ascend_target("cpu", 20, 40)
    return StrictInterpreter(changed(target, assembly=False, **changes))
