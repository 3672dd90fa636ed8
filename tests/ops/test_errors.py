"""Bad input is refused by name, before any launch."""

import math

import pytest
import torch

import ascend_attn
from ascend_attn import (
    devices,
    flash_attention,
    int8_attention,
    int8_attention_prequantized,
    quantize_kv,
)
from support.attention import qkv, randn
from support.strict import strict


@pytest.fixture
def no_launch():
    device = strict()
    device.load = lambda *_: pytest.fail("a kernel was launched")
    with devices.using(device):
        yield


def half(*shape):
    return randn(*shape, dtype=torch.float16)


def call(function, **changes):
    given = dict(zip("qkv", qkv(5, 7, heads=4, kv_heads=2), strict=True))
    return function(**given | {name: x() if callable(x) else x for name, x in changes.items()})


@pytest.mark.parametrize("op", [flash_attention, int8_attention])
@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"q": None}, TypeError, "q is None; accepted: a tensor"),
        ({"k": [1.0]}, TypeError, r"k is \[1.0\]"),
        ({"q": lambda: half(4, 5, 64)}, ValueError, r"q has shape \(4, 5, 64\); it needs 4 axes"),
        ({"q": lambda: randn(1, 4, 5, 64)}, TypeError, "q has dtype torch.float32.*float16"),
        ({"k": lambda: half(1, 2, 7, 64).int()}, TypeError, "k has dtype torch.int32.*bfloat16"),
        ({"v": lambda: half(1, 2, 8, 64)}, ValueError, r"v \(1, 2, 8, 64\)"),
        ({"v": lambda: half(1, 2, 7, 513)}, ValueError, "v has head size 513; accepted: 1 to"),
        ({"v": lambda: half(1, 2, 7, 0)}, ValueError, "v has head size 0"),
        ({"v": lambda: half(1, 2, 7, 64).to("meta")}, ValueError, "v is on meta"),
        ({"q": lambda: half(1, 3, 5, 64)}, ValueError, "q has 3 heads.*the 2 of k"),
        ({"q": lambda: half(2, 4, 5, 64)}, ValueError, "q has batch 2"),
        ({"q": lambda: half(1, 4, 5, 32)}, ValueError, "head size 32, but k has 1 and 64"),
        (
            {"q": lambda: half(1, 4, 1, 64).expand(1, 4, 2**30, 64)},
            ValueError,
            "fewer than 2.31 rows",
        ),
        ({"q": lambda: half(1, 4, 5, 64).cpu().to_sparse()}, TypeError, "q is sparse"),
        (
            {"attn_mask": lambda: randn(7, 5)},
            ValueError,
            r"attn_mask has shape \(7, 5\).*\(1, 4, 5, 7\)",
        ),
        ({"attn_mask": lambda: randn(1, 1, 1, 1, 7)}, ValueError, "attn_mask has shape"),
        (
            {"attn_mask": lambda: randn(7).long()},
            TypeError,
            "attn_mask has dtype torch.int64.*bool",
        ),
        ({"attn_mask": True}, TypeError, "attn_mask is True"),
        ({"causal": "yes"}, TypeError, "causal is 'yes'; accepted: a bool"),
        ({"align": "bottom"}, ValueError, "align is 'bottom'; accepted: 'top_left'"),
        ({"align": 1.5}, TypeError, "align is 1.5"),
        ({"align": True}, TypeError, "align is True"),
        ({"align": 2**31}, ValueError, "align is 2147483648"),
        ({"align": 2**70}, ValueError, "align has the integer"),
        ({"window": (2**63, 0)}, ValueError, "window has the integer"),
        ({"scale": math.nan}, ValueError, "scale is nan"),
        ({"scale": "1"}, TypeError, "scale is '1'"),
        ({"window": (-1, 0)}, ValueError, r"window is \(-1, 0\).*None"),
        ({"window": (3, -1), "causal": True}, ValueError, "window is .*None"),
        ({"window": 3}, TypeError, r"window is 3; accepted: \(left, right\)"),
        ({"window": (1.0, 2)}, TypeError, "window is"),
        ({"layout": "BSH"}, ValueError, "layout is 'BSH'; accepted: 'BHSD' or 'BSHD'"),
        ({"return_lse": 1}, TypeError, "return_lse is 1"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_shared_arguments(no_launch, op, changes, error, words):
    with pytest.raises(error, match=words):
        call(op, **changes)


@pytest.mark.parametrize(
    ("op", "changes", "error", "words"),
    [
        (flash_attention, {"scale": 10**400}, ValueError, "scale is too large"),
        (flash_attention, {"softcap": 0}, ValueError, "softcap is 0.*None"),
        (flash_attention, {"softcap": -1.0}, ValueError, "softcap is -1.0.*None"),
        (
            flash_attention,
            {"sinks": lambda: randn(2)},
            ValueError,
            r"sinks has shape \(2,\); accepted: \(4,\)",
        ),
        (flash_attention, {"alibi_slopes": lambda: randn(4, 1)}, ValueError, r"\(4,\) or \(1, 4\)"),
        (flash_attention, {"alibi_slopes": [1, 2]}, TypeError, "alibi_slopes is"),
        (int8_attention, {"pv": "fp16"}, ValueError, "pv is 'fp16'; accepted: 'int8' or 'float'"),
        (int8_attention, {"v": lambda: half(1, 2, 7, 257)}, ValueError, "accepted: 1 to 256"),
        (int8_attention, {"softcap": 1.0}, TypeError, "softcap"),
    ],
)
def test_own_arguments(no_launch, op, changes, error, words):
    with pytest.raises(error, match=words):
        call(op, **changes)


def test_the_key_mask_of_quantize_kv(no_launch):
    _, k, v = qkv(5, 7)
    with pytest.raises(TypeError, match="finite bias belongs in attn_mask"):
        quantize_kv(k, v, randn(1, 7))
    for shape in ((7,), (1, 8), (1, 1, 5, 7)):
        with pytest.raises(ValueError, match="key_mask has shape"):
            quantize_kv(k, v, randn(*shape) > 0)


def test_prequantized_takes_only_what_quantize_kv_gave():
    q, k, v = qkv(5, 7)
    with pytest.raises(TypeError, match="accepted: the result of quantize_kv"):
        int8_attention_prequantized(q, (k, v))
    with pytest.raises(ValueError, match="head size 32"):
        int8_attention_prequantized(q[..., :32], quantize_kv(k, v))
    parts = torch.ops.ascend_attn.quantize_kv(k, v)
    for kv in (parts[:-1], [parts[0], parts[1][:, :, :7], *parts[2:]]):
        with pytest.raises(ValueError, match="kv is not what quantize_kv returned"):
            torch.ops.ascend_attn.int8_attention_prequantized(q, kv)


def test_warmup_needs_a_function_and_its_arguments(no_launch):
    with pytest.raises(TypeError, match="function is a Tensor"):
        ascend_attn.warmup(*qkv(5, 7))
    with pytest.raises(TypeError, match="example call"):
        ascend_attn.warmup(flash_attention)
