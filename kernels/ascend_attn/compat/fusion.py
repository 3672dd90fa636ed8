"""torch_npu's `npu_fusion_attention`."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import ascend_attn
from ascend_attn.api.arguments import Layout, check_tensors, is_integer, number, refuse
from ascend_attn.compat.npu import TRIANGLE, UNBOUNDED, Band, check_absent, not_the_triangle
from ascend_attn.problems.checks import check_broadcasts, check_choice, shown

_STATISTIC_COPIES = 8
_SPARSE_MODES: Any = range(5)
_PRECISIONS: Any = range(3)
_AXES = {"BSH": 3, "SBH": 3, "BSND": 4, "BNSD": 4, "TND": 3}


def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = UNBOUNDED,
    next_tockens: int = UNBOUNDED,
    inner_precise: int = 0,
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    seed: int = 0,
    offset: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]:
    """`torch_npu.npu_fusion_attention` on `flash_attention` and `flash_attention_varlen`.

    Returns (out, softmax_max, softmax_sum, an empty tensor, 0, 0, the number of scores).
    `softmax_max` holds the log-sum-exp and `softmax_sum` ones, so `max + log(sum)` is the
    original's. `inner_precise`, `gen_mask_parallel` and `sync` choose how the original computes,
    and every choice gives the exact result here.
    """
    check_tensors(3, query=query, key=key, value=value, pse=pse, atten_mask=atten_mask, sink=sink)
    check_choice("input_layout", input_layout, *_AXES)
    check_choice("sparse_mode", sparse_mode, *_SPARSE_MODES)
    check_choice("inner_precise", inner_precise, *_PRECISIONS)
    check_absent(
        "in this adapter", padding_mask=padding_mask, prefix=prefix, dropout_mask=dropout_mask
    )
    integers = {"head_num": head_num, "pre_tockens": pre_tockens, "next_tockens": next_tockens}
    for name, given in integers.items():
        if not is_integer(given):
            raise refuse(name, given, "an integer")
    if seed or offset:
        raise ValueError(
            f"seed is {shown(seed)} and offset {shown(offset)}; accepted: 0, as dropout follows "
            "torch.manual_seed"
        )
    if not 0 < number("keep_prob", keep_prob) <= 1:
        raise ValueError(f"keep_prob is {keep_prob}; accepted: above 0, up to 1")

    q, k, v = _split_heads(query, key, value, head_num, input_layout)
    mask, band = _visibility(atten_mask, sparse_mode, pre_tockens, next_tockens)
    options: dict[str, Any] = {"scale": number("scale", scale), "sinks": sink, "return_lse": True}
    if keep_prob != 1:
        options["dropout_p"] = 1 - keep_prob

    if input_layout == "TND":
        check_absent("with input_layout='TND'", pse=pse)
        check_choice("softmax_layout", softmax_layout, "", "TND")
        cu_q, cu_k = _boundaries(actual_seq_qlen, actual_seq_kvlen, q.shape[0], k.shape[0])
        out, lse = _packed(q, k, v, cu_q, cu_k, mask, band, options)
        # The shape is [T, N, 8] either way, but by default the memory is in [N, T, 8] order.
        lse = lse.T if softmax_layout else lse.reshape(lse.shape[::-1])
        scores = head_num * sum(a * b for a, b in zip(_lengths(cu_q), _lengths(cu_k), strict=True))
    else:
        lengths = {"actual_seq_qlen": actual_seq_qlen, "actual_seq_kvlen": actual_seq_kvlen}
        check_absent("unless input_layout is 'TND'", **lengths)
        check_choice("softmax_layout", softmax_layout, "")
        layout: Layout = "BHSD" if input_layout == "BNSD" else "BSHD"
        axis = layout.index("S")
        shape = (q.shape[0], head_num, q.shape[axis], k.shape[axis])
        mask = _with_pse(mask, pse, scale, shape)
        out, lse = ascend_attn.flash_attention(
            q, k, v, mask, layout=layout, **band.options(*shape[2:]), **options
        )
        if input_layout in ("BSH", "SBH"):
            out = (out if input_layout == "BSH" else out.transpose(0, 1)).flatten(2).contiguous()
        scores = math.prod(shape)

    softmax_max = lse.unsqueeze(-1).expand(*lse.shape, _STATISTIC_COPIES).contiguous()
    return out, softmax_max, torch.ones_like(softmax_max), out.new_empty(0), 0, 0, scores


def _split_heads(
    query: Tensor, key: Tensor, value: Tensor, heads: int, layout: str
) -> Sequence[Tensor]:
    """The three inputs as BSND, BNSD or TND views."""
    inputs = [query, key, value]

    def mismatch(rule: str) -> ValueError:
        shapes = ", ".join(str(tuple(x.shape)) for x in inputs)
        return ValueError(
            f"query, key and value have shapes {shapes}, and head_num is {shown(heads)}; {rule}"
        )

    if any(x.dim() != _AXES[layout] for x in inputs):
        raise mismatch(f"input_layout={layout!r} needs {_AXES[layout]} axes")
    if "N" in layout:
        if query.shape[layout.index("N")] != heads:
            raise mismatch(f"it must equal query's N in input_layout={layout!r}")
        return inputs
    dim = query.shape[2] // max(heads, 1)
    kv_heads = key.shape[2] // max(dim, 1)
    is_whole = heads * dim == query.shape[2] and kv_heads * dim == key.shape[2]
    if not is_whole or kv_heads == 0 or value.shape[2] % kv_heads:
        raise mismatch("each H must hold a whole number of heads")
    return [
        (x if layout == "BSH" else x.transpose(0, 1)).unflatten(2, (count, x.shape[2] // count))
        for x, count in zip(inputs, (heads, kv_heads, kv_heads), strict=True)
    ]


def _visibility(
    atten_mask: Tensor | None, mode: int, before: int, after: int
) -> tuple[Tensor | None, Band]:
    """A mask in which True attends, and the band that the sparse mode adds to it."""
    if atten_mask is None:  # The original then computes every score, whatever the mode.
        return None, Band()
    if atten_mask.dtype not in (torch.bool, torch.uint8):
        raise TypeError(f"atten_mask has dtype {atten_mask.dtype}; accepted: bool or uint8")
    band = Band.of_mode(mode, before, after, ("pre_tockens", "next_tockens"))
    if mode < 2:
        return atten_mask.logical_not(), band
    if atten_mask.shape != TRIANGLE:
        raise not_the_triangle(atten_mask, mode)
    return None, band


def _with_pse(
    mask: Tensor | None, pse: Tensor | None, scale: float, shape: tuple[int, ...]
) -> Tensor | None:
    for name, x in (("atten_mask", mask), ("pse", pse)):
        if x is not None:
            check_broadcasts(name, x, shape, "[B, N, Sq, Skv]")
    if pse is None:
        return mask
    if not pse.is_floating_point():
        raise TypeError(f"pse has dtype {pse.dtype}; accepted: float16, bfloat16 or float32")
    bias = pse.float() * scale
    return bias if mask is None else torch.where(mask, bias, -math.inf)


def _lengths(boundaries: list[int]) -> list[int]:
    return [end - start for start, end in itertools.pairwise(boundaries)]


def _from_zero(name: str, ends: Any) -> list[int]:
    try:
        return [0, *map(int, ends)]
    except (OverflowError, ValueError):
        raise ValueError(f"{name} is {shown(ends)}; accepted: integers") from None


def _boundaries(ends_q: Any, ends_k: Any, len_q: int, len_k: int) -> tuple[list[int], list[int]]:
    """Cumulative lengths with a leading zero, and without the trailing zeros of unused entries."""
    if ends_q is None or ends_k is None or len(ends_q) != len(ends_k):
        raise ValueError(
            "input_layout='TND' needs actual_seq_qlen and actual_seq_kvlen, of equal length"
        )
    cu_q, cu_k = _from_zero("actual_seq_qlen", ends_q), _from_zero("actual_seq_kvlen", ends_k)
    while len(cu_q) > 2 and cu_q[-1] == cu_k[-1] == 0:
        del cu_q[-1], cu_k[-1]
    for name, cu, total in (("actual_seq_qlen", cu_q, len_q), ("actual_seq_kvlen", cu_k, len_k)):
        if len(cu) < 2 or any(n < 0 for n in _lengths(cu)) or cu[-1] > total:
            raise ValueError(
                f"{name} is {shown(cu[1:])}; accepted: the cumulative end of each sequence, up "
                f"to {total}"
            )
    return cu_q, cu_k


def _packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_q: list[int],
    cu_k: list[int],
    mask: Tensor | None,
    band: Band,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    lens_q, lens_k = _lengths(cu_q), _lengths(cu_k)
    longest = max(lens_q), max(lens_k)
    if mask is None and not band.shift:
        cu = torch.tensor([cu_q, cu_k], dtype=torch.int32, device=q.device)
        options = {"max_seqlen_q": longest[0], "max_seqlen_k": longest[1], **options}
        options.update(band.options())
        return ascend_attn.flash_attention_varlen(q, k, v, cu[0], cu[1], **options)

    if mask is not None and (
        mask.dim() != 2 or len(mask) < longest[0] or mask.shape[1] < longest[1]
    ):
        raise ValueError(
            f"atten_mask has shape {tuple(mask.shape)}; input_layout='TND' takes two axes that "
            f"cover the longest sequences, {longest}"
        )
    # The packed kernel takes neither a mask nor a shifted band, so each sequence is a call. One
    # more call, with no keys, covers the unused tokens.
    lens_q, lens_k = [*lens_q, len(q) - cu_q[-1]], [*lens_k, 0]
    parts = q.split(lens_q), k[: cu_k[-1]].split(lens_k), v[: cu_k[-1]].split(lens_k)
    outs, lses = [], []
    for q_part, k_part, v_part in zip(*parts, strict=True):
        rows, columns = len(q_part), len(k_part)
        out, lse = ascend_attn.flash_attention(
            q_part[None],
            k_part[None],
            v_part[None],
            mask[:rows, :columns] if mask is not None and columns else None,
            layout="BSHD",
            **band.options(rows, columns),
            **options,
        )
        outs.append(out[0])
        lses.append(lse[0])
    return torch.cat(outs), torch.cat(lses, 1)
