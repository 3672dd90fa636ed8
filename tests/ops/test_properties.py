"""Seeded random shapes, strides and options."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.attention import DEVICE, DTYPES, check_flash, check_int8, qkv, randn

lengths = st.one_of(st.integers(1, 40), st.integers(120, 136), st.integers(250, 400))
sides = st.one_of(st.none(), st.integers(0, 300))


@st.composite
def calls(draw, dims):
    torch.manual_seed(draw(st.integers(0, 999)))
    batch, kv_heads, group = (draw(st.integers(1, 2)) for _ in range(3))
    len_q, len_k, dim = draw(lengths), draw(lengths), draw(dims)
    sizes = {"batch": batch, "heads": kv_heads * group, "kv_heads": kv_heads}
    inputs = qkv(
        len_q,
        len_k,
        dim,
        **sizes,
        dim_v=draw(st.none() | dims),
        dtype=draw(st.sampled_from(DTYPES)),
    )

    def restrided(x):
        order = [*draw(st.permutations([0, 1, 2])), 3]
        padded = torch.nn.functional.pad(
            x.permute(order), (0, draw(st.sampled_from([0, 3, 8]))), value=torch.nan
        )
        return padded.contiguous()[..., : x.shape[-1]].permute(
            [order.index(axis) for axis in range(4)]
        )

    options = {
        "causal": draw(st.booleans()),
        "align": draw(st.sampled_from(["top_left", "bottom_right"]) | st.integers(-50, 300)),
        "scale": draw(st.sampled_from([None, 0.0, 0.05, -0.05])),
        "window": draw(st.none() | st.tuples(sides, sides)),
        "layout": draw(st.sampled_from(["BHSD", "BSHD"])),
    }
    shape = [n if draw(st.booleans()) else 1 for n in (batch, kv_heads * group, len_q, len_k)]
    options["attn_mask"] = draw(st.sampled_from([None, randn(*shape) > -1, randn(*shape)]))
    inputs = [restrided(x) for x in inputs]
    return [x.transpose(1, 2) if options["layout"] == "BSHD" else x for x in inputs], options


# On a device, nearly every example compiles a kernel.
EXAMPLES = 60 if DEVICE.type == "cpu" else 12


@settings(max_examples=EXAMPLES)
@given(calls(st.integers(1, 130)), st.sets(st.sampled_from(["softcap", "alibi_slopes", "sinks"])))
def test_flash(call, extras):
    inputs, options = call
    heads = inputs[0].shape[2 if options["layout"] == "BSHD" else 1]
    values = {"softcap": 3.0, "alibi_slopes": randn(heads).abs() / 50, "sinks": randn(heads)}
    check_flash(*inputs, **options, **{name: values[name] for name in extras})


@settings(max_examples=EXAMPLES // 2)
@given(calls(st.sampled_from([40, 64, 128])), st.sampled_from(["int8", "float"]))
def test_int8(call, pv):
    inputs, options = call
    check_int8(*inputs, **options, pv=pv)
