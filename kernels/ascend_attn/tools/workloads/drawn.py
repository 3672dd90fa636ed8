"""Seeded random calls of every op, for finding what the fixed cases miss."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

import ascend_attn
from ascend_attn.launchers.backward import BACKWARD_Q
from ascend_attn.launchers.flash import DROPOUT, FLASH, SPARSE
from ascend_attn.launchers.int8 import INT8
from ascend_attn.launchers.paged import MLA, PAGED, PAGED_INT8
from ascend_attn.tools import reference
from ascend_attn.tools.workloads.attention import FAST_TOLERANCE, INT8_TOLERANCE, Attention
from ascend_attn.tools.workloads.base import Size, Workload
from ascend_attn.tools.workloads.merge import Merge
from ascend_attn.tools.workloads.rows import Rows
from ascend_attn.tools.workloads.serving import Append, Cached
from ascend_attn.tools.workloads.training import Training

FAMILY = 3
"""So many seeds in a row differ only in their sizes, and can share their compiled kernels."""
_VIEWS = ("wide_rows", "unaligned", "by_column")
_MASKS = ("key_mask", "query_mask", "bool_mask", "float_mask")
_BLOCKS = ("blocks", "narrow_blocks", "wide_blocks")


def _viewed(x: Tensor, features: tuple[str, ...]) -> Tensor:
    """The same values as the view that `features` names, with NaN in its gaps."""
    if "by_column" in features:
        return x.mT.contiguous().mT
    if "wide_rows" not in features and "unaligned" not in features:
        return x
    before, after = (3, 2) if "unaligned" in features else (16, 16)
    whole = x.new_full((*x.shape[:-1], before + x.shape[-1] + after), math.nan)
    return whole[..., before:-after].copy_(x)


@dataclass(frozen=True)
class _Forward(Attention):
    """Adds the views, and the feature "prequantized"."""

    def inputs(self, device: torch.device, values: bool = True) -> Any:
        tensors, options = super().inputs(device, values)
        return [_viewed(x, self.features) for x in tensors], options

    @property
    def function(self) -> Callable[..., Any]:
        def prequantized(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
            mask = options.pop("attn_mask") if "key_mask" in self.features else None
            pv: Any = "float" if self.op == INT8["float"].name else "int8"
            kv = ascend_attn.quantize_kv(k, v, mask, pv=pv, layout=options.get("layout", "BHSD"))
            return ascend_attn.int8_attention_prequantized(q, kv, **options)

        return prequantized if "prequantized" in self.features else super().function


@dataclass(frozen=True)
class _Training(Training):
    """Adds the views."""

    def inputs(self, device: torch.device, values: bool = True) -> Any:
        tensors, options = super().inputs(device, values)
        return [_viewed(x, self.features) for x in tensors], options


@dataclass(frozen=True)
class _Packed(_Training):
    """The forward pass alone, in float or int8. With "used", some tokens take no part."""

    def error(self, device: torch.device) -> float:
        tensors, options = self.inputs(device)
        for side in "qk" if "used" in self.features else "":
            options[f"seqused_{side}"] = options[f"cu_seqlens_{side}"].diff() * 4 // 5
        exact, _ = reference.packed_attention(*tensors, **options)
        if self.op != FLASH.name:
            pv: Any = "float" if self.op == INT8["float"].name else "int8"
            out = ascend_attn.int8_attention_varlen(*tensors, **options, pv=pv)  # type: ignore[misc]
            return reference.relative_error(out, exact) / INT8_TOLERANCE
        if "fast" in self.features:
            out = ascend_attn.flash_attention_varlen(*tensors, **options, precision="fast")
            return reference.relative_error(out, exact) / FAST_TOLERANCE
        out = ascend_attn.flash_attention_varlen(*tensors, **options)
        plain, _ = reference.packed_attention(*tensors, **options, dtype=out.dtype)
        return reference.error_share(out, plain, exact)


@dataclass(frozen=True)
class _Cached(Cached):
    """Adds the views, of the queries."""

    def inputs(self, device: torch.device, values: bool = True) -> dict[str, Any]:
        call = super().inputs(device, values)
        return call | {"q": _viewed(call["q"], self.features)}


class _Dice:
    """`kernel` draws what decides the compiled kernels, and `sizes` draws the rest."""

    def __init__(self, seed: int) -> None:
        self.kernel = random.Random(f"kernel {seed // FAMILY}")
        self.sizes = random.Random(f"sizes {seed}")

    def dtype(self) -> str:
        return self.kernel.choices(("bf16", "fp16", "fp32"), (5, 3, 1))[0]

    def dim(self, least: int, most: int) -> int:
        odd = self.kernel.randint(least, 130)
        large = self.kernel.choice([dim for dim in (160, 192, 256, 320, 512) if dim <= most])
        return self.kernel.choices((64, 128, 80, odd, large), (3, 3, 1, 3, 1))[0]

    def some(self, **chances: float) -> tuple[str, ...]:
        return tuple(name for name, chance in chances.items() if self.kernel.random() < chance)

    def one(self, chance: float, *names: str) -> tuple[str, ...]:
        return (self.kernel.choice(names),) if self.kernel.random() < chance else ()

    def length(self, least: int, most: int) -> int:
        """Half of all lengths are at the edge of a tile, or next to it."""
        length = self.sizes.randint(least, most)
        if self.sizes.random() < 0.5:
            length = round(length / 64) * 64 + self.sizes.choice((-1, 0, 0, 1))
        return min(max(length, least), most)

    def attention(self, dim: int, least: int = 1, backward: bool = False) -> Size:
        """Several tasks per core, more tiles than the pipeline is deep, both, or neither."""
        group = self.kernel.choice((1, 1, 2, 3))
        kinds = ("small", "medium", "tasks", "tiles", "both")
        kind = self.kernel.choices(kinds, (2, 2, 3, 4, 0 if backward or dim > 128 else 1))[0]
        heads, queries, keys = {
            "small": ((1, 3), (least, 200), (least, 127)),
            "medium": ((1, 3), (least, 400), (256, 520)),
            "tasks": ((26, 50), (least, 40), self.kernel.choice(((least, 127), (256, 300)))),
            "tiles": ((1, 1), (520, 700) if backward else (least, 260), (640, 1300)),
            "both": ((25, 30), (least, 20), (640, 800)),
        }[kind]
        batch = self.sizes.randint(1, 2) if heads[1] > 1 else 1
        kv_heads = math.ceil(self.sizes.randint(*heads) / batch / group)
        return Size(
            batch, kv_heads * group, kv_heads, self.length(*queries), self.length(*keys), dim
        )

    def common(self) -> tuple[str, ...]:
        chosen = self.some(causal=0.5, bottom_right=0.5, window=0.2, narrow_v=0.12, junk=0.5)
        return chosen + self.one(0.3, *_VIEWS)

    def long(self, dim: int, least: int) -> Size:
        """Few queries and `least` keys or more. Too few queries would run on the paged kernel."""
        group, queries = self.kernel.choice((1, 1, 2)), self.kernel.choice(((20, 64), (129, 200)))
        return Size(1, group, 1, self.length(*queries), self.length(least, least + 400), dim)

    def unshifted(self) -> tuple[str, ...]:
        """What goes with a softmax that has no maximum. Nothing here hides many keys."""
        chosen = self.some(narrow_v=0.12, junk=0.5, hot_queries=0.5) + self.one(0.3, *_VIEWS)
        return chosen + (("causal", "bottom_right") if self.kernel.random() < 0.5 else ())

    def biases(self) -> tuple[str, ...]:
        return self.some(softcap=0.12, alibi=0.12, sinks=0.15)


def _flash(dice: _Dice) -> Workload:
    features = dice.common() + dice.biases() + dice.some(bshd=0.3, large_scale=0.1)
    size = dice.attention(dice.dim(1, 512))
    return _Forward(FLASH.name, dice.dtype(), size, features + dice.one(0.4, *_MASKS))


def _decode(dice: _Dice) -> Workload:
    """Flash attention with so few queries that it runs on the paged kernel."""
    features = dice.some(causal=0.5, bottom_right=0.8, window=0.2, narrow_v=0.12, junk=0.5)
    features += dice.biases() + dice.some(bshd=0.3) + dice.one(0.3, *_VIEWS[:2])
    len_q, group = dice.kernel.choice((1, 1, 1, 2, 5, 16)), dice.kernel.choice((1, 3, 4, 8, 20))
    features += dice.one(0.6, "key_mask", "head_mask" if len_q == 1 else "key_mask")
    is_wide = dice.kernel.random() < 0.3 and len_q * group <= 32
    batch = dice.sizes.randint(13, 15) if is_wide else dice.sizes.randint(1, 2)
    len_k = dice.length(1 if len_q == 1 else 256, 400 if is_wide else 3300)
    size = Size(batch, 2 * group, 2, len_q, len_k, dice.dim(1, 512))
    return _Forward(FLASH.name, dice.dtype(), size, features)


def _int8(pv: str, *more: str) -> Callable[[_Dice], Workload]:
    def draw(dice: _Dice) -> Workload:
        # The tolerance is for a mean over many outputs, so these calls are never tiny.
        size, op = dice.attention(dice.dim(16, 256), least=8), INT8[pv].name
        if "packed" in more:
            return _Packed(op, dice.dtype(), size, dice.common() + dice.some(used=0.3) + more)
        features = dice.common() + dice.some(bshd=0.3) + dice.one(0.4, *_MASKS)
        return _Forward(op, dice.dtype(), size, features + more)

    return draw


def _either_int8(feature: str) -> Callable[[_Dice], Workload]:
    return lambda dice: _int8(dice.kernel.choice([*INT8]), feature)(dice)


def _fast(dice: _Dice) -> Workload:
    dtype, size = dice.kernel.choice(("bf16", "fp16")), dice.long(dice.dim(48, 256), 1024)
    features = ("fast", *dice.unshifted(), *dice.some(sinks=0.2))
    if dice.kernel.random() < 0.25:
        return _Packed(FLASH.name, dtype, size, (*features, *dice.some(used=0.3), "packed"))
    blocks = dice.one(0.3, *_BLOCKS)
    features += dice.some(bshd=0.3, key_mask=0.3) + blocks
    return _Forward(SPARSE.name if blocks else FLASH.name, dtype, size, features)


def _long_int8(dice: _Dice) -> Workload:
    """From 2,048 keys, there is no running maximum."""
    op, size = INT8[dice.kernel.choice([*INT8])].name, dice.long(dice.dim(48, 256), 2048)
    features = dice.unshifted() + dice.one(0.6, "packed", "prequantized", *_BLOCKS)
    if "packed" in features:
        return _Packed(op, dice.dtype(), size, features)
    features += dice.some(bshd=0.3, key_mask=0.3)
    if {"key_mask", *_BLOCKS} & set(features):  # Without its own key, a hot query has near ties.
        features = tuple(name for name in features if name != "hot_queries")
    return _Forward(op, dice.dtype(), size, features)


def _sparse(dice: _Dice) -> Workload:
    features = dice.common() + dice.biases() + dice.some(bshd=0.3) + dice.one(0.4, *_MASKS)
    size = dice.attention(dice.dim(1, 512))
    return _Forward(SPARSE.name, dice.dtype(), size, features + dice.one(1, *_BLOCKS))


def _sparse_int8(dice: _Dice) -> Workload:
    return _either_int8(dice.kernel.choice(_BLOCKS))(dice)


def _sparse_backward(dice: _Dice) -> Workload:
    features = dice.common() + dice.biases() + dice.some(dropout=0.1) + dice.one(0.4, *_MASKS)
    if "float_mask" in features:
        features += dice.some(mask_gradient=0.7)
    size = dice.attention(dice.dim(1, 512), least=2, backward=True)
    return _Training(BACKWARD_Q.name, dice.dtype(), size, features + dice.one(1, *_BLOCKS))


def _varlen(dice: _Dice) -> Workload:
    features = (*dice.common(), *dice.biases(), *dice.some(used=0.3), "packed")
    return _Packed(FLASH.name, dice.dtype(), dice.attention(dice.dim(1, 512)), features)


def _training(op: str, *more: str) -> Callable[[_Dice], Workload]:
    def draw(dice: _Dice) -> Workload:
        features = dice.common() + dice.biases() + more
        if "float_mask" not in more:
            features += dice.one(0.5, *_MASKS, "packed", "packed")
        if op != DROPOUT.name:
            features += dice.some(dropout=0.15)
        size = dice.attention(dice.dim(1, 512), least=2, backward=op != DROPOUT.name)
        return _Training(op, dice.dtype(), size, features)

    return draw


def _cached(op: str) -> Callable[[_Dice], Workload]:
    def draw(dice: _Dice) -> Workload:
        features = dice.some(uneven=0.8, junk=0.7, ragged=0.3, window=0.2, softcap=0.12, sinks=0.15)
        features += dice.one(0.6, "whole", "split") + dice.one(0.2, *_VIEWS)
        if op == MLA.name:
            dim, kv_heads = dice.kernel.choice((512, 512, 256, 96)), 1
        else:
            dim, kv_heads = dice.dim(8, 256 if op == PAGED_INT8.name else 512), 2
            features += dice.some(alibi=0.12, invariant=0.15)
            if op == PAGED_INT8.name:
                features += dice.one(0.6, "static", "per_tensor") + dice.some(narrow_scales=0.4)
        heads = kv_heads * dice.kernel.choice((1, 3, 4, 8, 16))
        len_q = dice.kernel.choice((1, 1, 2, 3, 9, 21))
        is_wide = dice.kernel.random() < 0.3 and len_q * heads <= 64
        batch = dice.sizes.randint(26, 30) // kv_heads if is_wide else dice.sizes.randint(1, 3)
        size = Size(batch, heads, kv_heads, len_q, dice.length(30, 300 if is_wide else 1200), dim)
        page = dice.kernel.choice((0, 16, 48, 64, 128, 128, 256))
        return _Cached(op, dice.dtype(), size, page, features)

    return draw


def _append(dice: _Dice) -> Workload:
    heads, tokens = dice.kernel.choice((1, 2, 3, 8)), dice.length(1, 300)
    size = Size(dice.sizes.randint(1, 3), heads, heads, tokens, tokens, dice.dim(1, 256))
    scales = dice.kernel.choice(("float", "token", "channel", "tensor"))
    return Append(dice.dtype(), size, scales, dice.kernel.choice(("fp32", "fp16", "bf16")))


def _merge(dice: _Dice) -> Workload:
    rows = dice.length(*dice.kernel.choice(((2, 400), (2048, 4000))))
    parts, backward = dice.sizes.randint(2, 7), dice.kernel.random() < 0.4
    return Merge(dice.dtype(), parts, rows, dice.dim(1, 512), backward)


def _rows(dice: _Dice) -> Workload:
    width = dice.kernel.randint(*dice.kernel.choice(((2, 40), (41, 1100), (1101, 70000))))
    kind = dice.kernel.choice(("softmax", "l2", "sum", "absmax"))
    return Rows(kind, dice.dtype(), dice.length(1, min(2**20 // width, 20000)), width)


def _product(dice: _Dice) -> Workload:
    width, depth = (dice.kernel.randint(2, dice.kernel.choice((130, 900))) for _ in range(2))
    rows = dice.length(1, min(2**20 // max(width, depth), 4000))
    return Rows(dice.kernel.choice(("l2", "sum")), dice.dtype(), rows, width, depth)


OPS: dict[str, tuple[int, Callable[[_Dice], Workload]]] = {
    "flash": (16, _flash),
    "decode": (6, _decode),
    "int8": (6, _int8("int8")),
    "int8_float_pv": (4, _int8("float")),
    "prequantized": (3, _either_int8("prequantized")),
    "varlen": (6, _varlen),
    "int8_varlen": (3, _either_int8("packed")),
    "backward": (7, _training(BACKWARD_Q.name)),
    "dropout": (4, _training(DROPOUT.name, "dropout")),
    "mask_gradient": (3, _training(BACKWARD_Q.name, "float_mask", "mask_gradient")),
    "fast": (7, _fast),
    "int8_long": (5, _long_int8),
    "sparse": (6, _sparse),
    "sparse_int8": (3, _sparse_int8),
    "sparse_backward": (4, _sparse_backward),
    "paged": (8, _cached(PAGED.name)),
    "paged_int8": (5, _cached(PAGED_INT8.name)),
    "mla": (4, _cached(MLA.name)),
    "append_kv": (3, _append),
    "merge": (3, _merge),
    "rows": (6, _rows),
    "product": (3, _product),
}
"""Each kind of call: its weight in the draw, and how to draw one."""
NOT_ON_OLDEST = ("paged", "paged_int8", "mla")
"""Compiler 1.0.0 is refused for these."""


class Drawn(NamedTuple):
    op: str
    """A key of `OPS`."""
    workload: Workload
    target: str
    compiler: str


def draw(seed: int) -> Drawn:
    """The call of a seed, and what to compile it for: a part with 20 or 24 cube cores."""
    dice = _Dice(seed)
    (op,) = dice.kernel.choices([*OPS], [weight for weight, _ in OPS.values()])
    weights = 9, 8, 0 if op in NOT_ON_OLDEST else 3
    (compiler,) = dice.kernel.choices(("1.2.0", "1.1.0", "1.0.0"), weights)
    target = dice.kernel.choice(("Ascend910B3", "Ascend910B1"))
    return Drawn(op, OPS[op][1](dice), target, compiler)
