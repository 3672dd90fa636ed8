"""The op that merges partial results, which it takes stacked."""

from typing import Any

import torch
from torch import Tensor

from ascend_attn.launchers import merge
from ascend_attn.ops.registry import define, library, refuse_gradients
from ascend_attn.problems.merge import check_merge


def _fake(outs: Tensor, lses: Tensor, *, layout: str = "BHSD") -> tuple[Tensor, Tensor]:
    check_merge(outs, lses, layout)
    return outs.new_empty(outs.shape[1:]), lses.new_empty(lses.shape[1:])


merge_attention = define(
    'merge_attention(Tensor outs, Tensor lses, *, str layout="BHSD") -> (Tensor, Tensor)',
    merge.merge_attention,
    _fake,
)
_gradients = define(
    "_merge_attention_backward(Tensor outs, Tensor lses, Tensor d_out, Tensor d_lse, "
    '*, str layout="BHSD") -> (Tensor, Tensor)',
    merge.merge_attention_backward,
    lambda outs, lses, *_, **__: (outs.new_empty(outs.shape), lses.new_empty(lses.shape)),
)


def _remember(ctx: Any, inputs: Any, keyword_only_inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs)
    ctx.options = keyword_only_inputs


def _backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> Any:
    return _gradients(*ctx.saved_tensors, d_out, d_lse, **ctx.options)


torch.library.register_autograd(merge_attention, _backward, setup_context=_remember, lib=library)
refuse_gradients(_gradients)
