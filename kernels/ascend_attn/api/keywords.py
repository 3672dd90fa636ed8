"""The keywords of the functions that take `return_lse`, for their overloads.

A function's result depends on `return_lse`, so it has three overloads. Each names its other
keywords through one of these classes. A test holds them to the real signatures.
"""

from typing import TypedDict

from torch import Tensor

from ascend_attn.api.arguments import PV, Align, Layout, PFormat, Precision, Window
from ascend_attn.sparse.block_mask import BlockMask


class _Geometry(TypedDict, total=False):
    causal: bool
    align: Align
    scale: float | None
    window: Window | None


class _Exact(_Geometry, total=False):
    softcap: float | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    dropout_p: float
    p_format: PFormat | None
    precision: Precision


class _Sequences(TypedDict, total=False):
    max_seqlen_q: int | None
    max_seqlen_k: int | None
    seqused_q: Tensor | None
    seqused_k: Tensor | None


class _Requests(TypedDict, total=False):
    cu_seqlens_q: Tensor | None
    causal: bool
    num_splits: int | None
    window: Window | None
    softcap: float | None
    sinks: Tensor | None


class FlashKeywords(_Exact, total=False):
    layout: Layout
    block_mask: BlockMask | None


class FlashVarlenKeywords(_Exact, _Sequences):
    pass


class PrequantizedKeywords(_Geometry, total=False):
    layout: Layout


class Int8Keywords(PrequantizedKeywords, total=False):
    pv: PV | None
    block_mask: BlockMask | None


class Int8VarlenKeywords(_Geometry, _Sequences, total=False):
    pv: PV | None


class PagedKeywords(_Requests, total=False):
    k_scale: Tensor | None
    v_scale: Tensor | None
    scale: float | None
    alibi_slopes: Tensor | None
    out: Tensor | None
    batch_invariant: bool


class MlaKeywords(_Requests, total=False):
    p_format: PFormat | None
    indices: Tensor | None
