"""Requests in a cache that is otherwise junk, and checks against the float64 reference."""

import itertools
import math

import torch

import ascend_attn
from ascend_attn.tools import reference
from ascend_attn.tools.workloads.serving import INT8_CACHE_TOLERANCE
from support.attention import DEVICE, _assert_lse, _score_size, assert_as_good_as_plain, randn


def indices(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


class Batch:
    """Requests of `lengths` keys, in shuffled pages or with `page=None` in rows of their own.

    `len_q` is one count of queries for all, or a list for a ragged batch. `int8` names the kinds of
    K's and V's scales. Every slot that no request uses holds NaN, as does its scale.
    """

    def __init__(
        self,
        lengths,
        len_q=1,
        *,
        page=16,
        heads=4,
        kv_heads=2,
        dim=64,
        dim_v=None,
        dtype=torch.float16,
        int8=None,
        scale_dtype=torch.float32,
    ):
        count, ragged = len(lengths), isinstance(len_q, list)
        self.page = page or max(lengths) + 3
        width = -(-max(*lengths, 1) // self.page)
        pages = count * width + 2 if page else count
        table = torch.randperm(pages) if page else torch.arange(pages)
        self.table = table[: count * width].view(count, width).int().to(DEVICE)
        self.call = {
            "q": randn(*([sum(len_q)] if ragged else [count, len_q]), heads, dim, dtype=dtype),
            "cache_seqlens": indices(lengths),
            "block_table": self.table if page else None,
        }
        if ragged:
            self.call["cu_seqlens_q"] = indices([0, *itertools.accumulate(len_q)])

        unused = torch.ones(pages * self.page, dtype=torch.bool, device=DEVICE)
        for b, length in enumerate(lengths):
            unused[self.slots(b, length)] = False
        unused = unused.view(pages, self.page)
        for name, size, kind in zip("kv", (dim, dim_v or dim), int8 or (None, None), strict=True):
            cache = randn(pages, self.page, kv_heads, size, dtype=dtype)
            if kind:
                cache = (cache * 48).clamp(-128, 127).to(torch.int8)
                shape = {"token": cache.shape[:3], "channel": cache.shape[2:], "tensor": ()}[kind]
                self.call[f"{name}_scale"] = ((randn(*shape).abs() + 0.2) / 48).to(scale_dtype)
            if kind in (None, "token"):
                (self.call[f"{name}_scale"] if kind else cache)[unused] = math.nan
            self.call[f"{name}_cache"] = cache

    def slots(self, b, length):
        keys = torch.arange(length, device=DEVICE)
        return self.table[b].long()[keys // self.page] * self.page + keys % self.page

    def _request(self, b, name):
        """A request's values as [1, length, Hkv, D], and which of them lie in a real page."""
        cache, scale = self.call[f"{name}_cache"], self.call.get(f"{name}_scale")
        length = int(self.call["cache_seqlens"][b].clamp(0, self.table.shape[1] * self.page))
        if scale is not None:
            cache = cache * (scale[..., None] if scale.dim() == 3 else scale).float()
        page = self.table[b].repeat_interleave(self.page)[:length]
        exists = (page >= 0) & (page < len(cache))
        values = cache.flatten(0, 1)[self.slots(b, length) * exists]
        return values.masked_fill(~exists[:, None, None], 0)[None], exists

    def attend(self, **options):
        return ascend_attn.paged_attention(**self.call, **options, return_lse=True)

    def check(self, num_splits=None, causal=True, batch_invariant=None, indices=None, **options):
        ours = {"batch_invariant": True} if batch_invariant else {}
        ours |= {} if indices is None else {"indices": indices}
        out, lse = self.attend(num_splits=num_splits, causal=causal, **ours, **options)
        q, starts = self.call["q"], self.call.get("cu_seqlens_q")
        assert (out.shape[:-1], out.dtype) == (q.shape[:-1], q.dtype)
        assert out.is_contiguous()
        assert lse.is_contiguous()
        slopes = options.get("alibi_slopes")
        for b in range(len(self.table)):
            if starts is None:
                own_q, own_out, own_lse = q[b, None], out[b, None], lse[b, None]
            else:
                rows = slice(*starts[b : b + 2].tolist())
                own_q, own_out, own_lse = q[None, rows], out[None, rows], lse[None, :, rows]
            if slopes is not None and slopes.dim() == 2:
                options["alibi_slopes"] = slopes[b]
            (k, exists), (v, _) = self._request(b, "k"), self._request(b, "v")
            if indices is not None:
                picks = indices[b] if starts is None else indices[rows]
                exists = exists & reference.picked(picks, len(exists))
            same = options | {"causal": causal, "align": "bottom_right", "layout": "BSHD"}
            exact, exact_lse = reference.attention(own_q, k, v, exists, **same)
            if "k_scale" in self.call:
                assert reference.relative_error(own_out, exact) <= INT8_CACHE_TOLERANCE
                precision = 2.0**-13
            else:
                plain, _ = reference.attention(own_q, k, v, exists, **same, dtype=q.dtype)
                assert_as_good_as_plain(own_out, plain, exact)
                precision = 2 * torch.finfo(q.dtype).eps
            allowed = precision * _score_size(own_q, k, **options) + 2e-5
            _assert_lse(own_out, own_lse, exact_lse, allowed, "BSHD")
        return out, lse


class LatentBatch(Batch):
    """MLA is attention with one K head of latent and rotary channels, and the latent as V."""

    def __init__(self, lengths, len_q=1, *, dim=512, rope=64, **sizes):
        super().__init__(lengths, len_q, kv_heads=1, dim=dim + rope, **sizes)
        self.sizes = [dim, rope]
        self.call["v_cache"] = self.call["k_cache"][..., :dim]

    def arguments(self):
        call = dict(self.call)
        del call["v_cache"]
        q, cache = call.pop("q"), call.pop("k_cache")[:, :, 0]
        parts = *q.split(self.sizes, -1), *cache.split(self.sizes, -1)
        names = "q_nope", "q_rope", "latent_cache", "rope_cache"
        return dict(zip(names, parts, strict=True)) | call

    def attend(self, **options):
        return ascend_attn.mla_attention(**self.arguments(), **options, return_lse=True)
