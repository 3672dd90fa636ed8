"""Registering a launcher with `torch.library`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import _C, Tensor
from torch.autograd import forward_ad, profiler
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ascend_attn import devices
from ascend_attn.problems.checks import own_layout

_Key = _C.DispatchKey
_launchers: dict[str, Callable[..., Any]] = {}
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_PLAIN_VALUES = (float, bool, str, int, type(None))


def _needs_gradient(args: Iterable[Any]) -> bool:
    for arg in args:
        if _needs_gradient(arg) if type(arg) is list else getattr(arg, "requires_grad", False):
            return True
    return False


def _refuse_tangents(op: str, args: Iterable[Any]) -> None:
    """PyTorch would drop them without a word."""
    tensors = [x for x in tree_leaves(args) if isinstance(x, Tensor)]
    if any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise NotImplementedError(f"ascend_attn::{op} has no forward-mode derivative")


class _Library(torch.library.Library):
    """Goes from the autograd kernel straight to the launcher when nothing lies between them.

    A second trip through the dispatcher would be a sixth of a small call's host time.
    """

    def impl(self, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
        if dispatch_key != "Autograd":
            return super().impl(op_name, fn, dispatch_key, **options)
        launcher, backends = _launchers[op_name], (_Key.CUDA, _Key.PrivateUse1, _Key.CPU)

        def shortcut(keys: Any, *args: Any, **keywords: Any) -> Any:
            if forward_ad._current_level >= 0:
                _refuse_tangents(op_name, args)
            below = (keys & _C._after_autograd_keyset).highestPriorityTypeId()
            if below in backends and not (torch.is_grad_enabled() and _needs_gradient(args)):
                return launcher(*args, **keywords)
            return fn(keys, *args, **keywords)

        return super().impl(op_name, shortcut, dispatch_key, **options)


library = _Library("ascend_attn", "DEF")
_AUTOCAST_KEYS = ("AutocastCPU", "AutocastCUDA", "AutocastPrivateUse1")


def autocast_to(dtype: torch.dtype, tensors: Any) -> Any:
    """Cast those of some nested tensors that autocast would."""

    def cast(x: Tensor) -> Tensor:
        return x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x

    return tree_map_only(Tensor, cast, tensors)


def _with_own_layout(function: Callable[..., Any]) -> Callable[..., Any]:
    """The launchers know only one spelling of each layout."""

    def call(*args: Any, **options: Any) -> Any:
        if "layout" in options:
            options["layout"] = own_layout(options["layout"])
        return function(*args, **options)

    return call


def define(
    schema: str, real: Callable[..., Any], fake: Callable[..., Any], autocast: int = 0
) -> Any:
    """Define an op for every device. Under autocast its first `autocast` arguments are cast."""
    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    has_layout = "str layout" in schema
    if has_layout:
        fake = _with_own_layout(fake)
    op = getattr(torch.ops.ascend_attn, name).default
    names = [argument.name for argument in op._schema.arguments]

    def launcher(*args: Any, **options: Any) -> Any:
        devices.of(args[0].device).check_formats(names, args)
        if has_layout and "layout" in options:
            options["layout"] = own_layout(options["layout"])
        return real(*args, **options)

    _launchers[name] = launcher
    library.impl(name, launcher, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ascend_attn::{name}", fake, lib=library)

    def cast_and_call(*args: Any, **options: Any) -> Any:
        # A mask keeps its dtype, or `finfo.min` would become -inf.
        kind = args[0].device.type
        dtype = torch.get_autocast_dtype(kind)
        if autocast == 1 and len(args) > 1 and isinstance(args[1], list):
            dtype = args[1][0].dtype  # Quantised keys have chosen the dtype already.
        cast = autocast_to(dtype, args[:autocast])
        with torch.autocast(kind, enabled=False):
            return op(*cast, *args[autocast:], **options)

    for key in _AUTOCAST_KEYS if autocast else ():
        library.impl(name, cast_and_call, key)
    return op


def needs_dispatcher(tensors: Sequence[Tensor | None]) -> bool:
    """Whether it would do more with an op on these tensors than call the launcher."""
    if (
        torch.compiler.is_compiling()
        or _C._is_torch_function_mode_enabled()
        or _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or _C._is_any_autocast_enabled()
        or _C._is_tracing()
        or profiler._is_profiler_enabled
        or forward_ad._current_level >= 0
    ):
        return True
    for x in tensors:
        if x is not None and (
            type(x) not in _PLAIN_TENSORS
            or (x.requires_grad and torch.is_grad_enabled())
            or x.is_meta
            or x.is_neg()
            or x._is_zerotensor()
        ):
            return True
    return False


def with_bypass(op: Any) -> Callable[[tuple[Tensor | None, ...], dict[str, Any]], Any]:
    """`op(*tensors, **options)`, without the dispatcher when it would only call the launcher."""
    launcher = _launchers[op.name().partition("::")[2]]

    def call(tensors: tuple[Tensor | None, ...], options: dict[str, Any]) -> Any:
        if needs_dispatcher(tensors):
            return op(*tensors, **options)
        for value in options.values():
            if type(value) not in _PLAIN_VALUES:  # The dispatcher converts it.
                return op(*tensors, **options)
        return launcher(*tensors, **options)

    return call


def _raise_no_backward(grad: Tensor, op: str) -> Tensor:
    if op.endswith("_backward"):
        raise NotImplementedError(f"{op} has no backward pass, so there is no second derivative")
    raise NotImplementedError(
        f"{op} has no backward pass; call it under torch.no_grad(), or detach its inputs"
    )


# An op, so that compiling a forward pass succeeds and only running its backward pass fails.
_no_backward = define(
    "_no_backward(Tensor grad, str op) -> Tensor",
    _raise_no_backward,
    lambda grad, op: grad.new_empty(()),
)


class _WithoutBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, name: str) -> Tensor:
        ctx.function = name
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _no_backward(grad, ctx.function).expand_as(grad), None


def without_backward(x: Tensor, name: str) -> Any:
    """`x`, but a backward pass through it is an error that names the function `name`."""
    return _WithoutBackward.apply(x, name) if x.requires_grad else x


def refuse_gradients(op: Any) -> None:
    """Make a backward pass through `op` an error that names it."""

    def remember(ctx: Any, inputs: Any, output: Any, keyword_only_inputs: Any = None) -> None:
        ctx.inputs = tree_map(
            lambda x: [x.shape, x.dtype] if isinstance(x, Tensor) and x.requires_grad else None,
            inputs,
        )

    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        never = _no_backward(next(g for g in tree_leaves(grads) if g is not None), op.name())

        def gradient(x: Any) -> Any:
            if x and isinstance(x[0], torch.Size):
                return never.to(x[1]).expand(x[0])
            return x and [gradient(item) for item in x]

        # `inputs` has the defaults filled in, which the caller may have left out.
        return tuple(gradient(x) for x in ctx.inputs[: len(ctx.needs_input_grad)])

    torch.library.register_autograd(op.name(), backward, setup_context=remember, lib=library)
