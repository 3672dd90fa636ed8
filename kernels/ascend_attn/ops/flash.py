"""The flash attention ops and their derivatives."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ascend_attn.launchers import backward, flash
from ascend_attn.ops.registry import (
    GEOMETRY,
    define,
    fake_attention,
    library,
    refuse_gradients,
)

SEQUENCES = (
    "Tensor cu_seqlens_q, Tensor cu_seqlens_k, Tensor? seqused_q=None, Tensor? seqused_k=None"
)
PACKED_GEOMETRY = "SymInt? max_seqlen_q=None, SymInt? max_seqlen_k=None, " + GEOMETRY.removesuffix(
    ', str layout="BHSD"'
)
_QKV = "Tensor q, Tensor k, Tensor v"
_EXTRAS = "Tensor? alibi_slopes=None, Tensor? sinks=None, Tensor? seed=None"
_SCORES = "float? softcap=None, float dropout_p=0.0"
_DENSE = f"{_QKV}, Tensor? attn_mask=None, {_EXTRAS}, *, {GEOMETRY}, {_SCORES}"
_PACKED = f"{_QKV}, {SEQUENCES}, {_EXTRAS}, *, {PACKED_GEOMETRY}, {_SCORES}"
_RESULTS = "Tensor d_out, Tensor? d_lse, Tensor out, Tensor lse"


def _from_dense(*tensors: Any) -> tuple[Any, ...]:
    """Every tensor of the launchers. The dispatcher leaves out trailing defaults."""
    return (*tensors, *[None] * (7 - len(tensors)))


def _from_packed(*tensors: Any) -> tuple[Any, ...]:
    """The launchers take a mask, which packed sequences never have, and the index tensors last."""
    full = (*tensors, *[None] * (10 - len(tensors)))
    return (*full[:3], None, *full[7:], *full[3:7])


def _define_backward(
    schema: str, order: Callable[..., tuple[Any, ...]], keep: tuple[str, ...]
) -> Any:
    def real(*tensors: Any, **options: Any) -> tuple[Tensor, ...]:
        grads = backward.flash_backward(*tensors[:4], *order(*tensors[4:]), **options)
        return tuple(getattr(grads, name) for name in keep)

    def fake(*tensors: Any, **options: Any) -> tuple[Tensor, ...]:
        inputs = order(*tensors[4:])
        backward.check(*tensors[:4], *inputs, **options)
        grads = backward.empty_gradients(*inputs, mask_gradient=options.get("mask_gradient", False))
        return tuple(getattr(grads, name) for name in keep)

    op = define(f"{schema} -> ({', '.join(['Tensor'] * len(keep))})", real, fake)
    refuse_gradients(op)
    return op


def _refused(grad: Tensor, like: Tensor, what: str) -> Tensor:
    """A gradient that can be traced, and raises an error when it is computed."""
    never: Tensor = torch.ops.ascend_attn._no_backward(grad, what)
    return never.to(like.dtype).expand(like.shape)


def _register_gradients(op: Any, backward_op: Any, results: tuple[str, ...]) -> None:
    """`results` names the inputs whose gradients `backward_op` returns."""
    names = [argument.name for argument in op._schema.arguments if not argument.kwarg_only]

    def remember(ctx: Any, inputs: Any, keyword_only_inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*output, *inputs)
        ctx.set_materialize_grads(False)
        ctx.options = keyword_only_inputs

    def gradients(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
        out, lse, *inputs = ctx.saved_tensors
        wanted = dict(zip(names, ctx.needs_input_grad, strict=False))
        options = dict(ctx.options)
        if d_out is None:
            d_out = torch.zeros_like(out)
        if options.pop("p_format") is not None:
            what = f"{op.name()} with p_format"
            return tuple(
                _refused(d_out, x, what) if needed else None
                for x, needed in zip(inputs, wanted.values(), strict=False)
            )
        if wanted.get("attn_mask"):
            options["mask_gradient"] = True
        found = dict(
            zip(results, backward_op(d_out, d_lse, out, lse, *inputs, **options), strict=True)
        )
        if wanted.get("alibi_slopes"):
            slopes = inputs[names.index("alibi_slopes")]
            found["alibi_slopes"] = _refused(d_out, slopes, f"alibi_slopes of {op.name()}")
        return tuple(found[name] if needed else None for name, needed in wanted.items())

    torch.library.register_autograd(op.name(), gradients, setup_context=remember, lib=library)


flash_attention = define(
    f"flash_attention({_DENSE}, str? p_format=None) -> (Tensor, Tensor)",
    flash.flash_attention,
    fake_attention(flash.check),
    autocast=3,
)
flash_attention_varlen = define(
    f"flash_attention_varlen({_PACKED}, str? p_format=None) -> (Tensor, Tensor)",
    lambda *tensors, **options: flash.flash_attention(*_from_packed(*tensors), **options),
    fake_attention(lambda *tensors, **options: flash.check(*_from_packed(*tensors), **options)),
    autocast=3,
)
_DENSE_GRADIENTS = ("q", "k", "v", "attn_mask", "sinks")
_PACKED_GRADIENTS = ("q", "k", "v", "sinks")
flash_attention_backward = _define_backward(
    f"flash_attention_backward({_RESULTS}, {_DENSE}, bool mask_gradient=False)",
    _from_dense,
    _DENSE_GRADIENTS,
)
flash_attention_varlen_backward = _define_backward(
    f"flash_attention_varlen_backward({_RESULTS}, {_PACKED})", _from_packed, _PACKED_GRADIENTS
)
_register_gradients(flash_attention, flash_attention_backward, _DENSE_GRADIENTS)
_register_gradients(flash_attention_varlen, flash_attention_varlen_backward, _PACKED_GRADIENTS)
