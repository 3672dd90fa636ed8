"""`sageattn_varlen`, against float64 attention."""

import pytest
import torch

from ascend_attn.compat import sageattn, sageattn_varlen
from ascend_attn.tools import reference
from ascend_attn.tools.workloads.attention import INT8_TOLERANCE
from support.attention import DEVICE, assert_same_bits, qkv, randn

CU_Q, CU_K = torch.tensor([[0, 9, 14], [0, 9, 21]], dtype=torch.int32, device=DEVICE)


@pytest.mark.parametrize(("causal", "scale"), [(False, None), (True, 0.2)])
def test_each_sequence_attends_to_its_own_keys(causal, scale):
    q, (k, v) = randn(14, 2, 64, dtype=torch.float16), randn(2, 21, 1, 64, dtype=torch.float16)
    out = sageattn_varlen(q, k, v, CU_Q, CU_K, CU_Q.diff().max(), 12, causal, scale, False)
    for rows, keys in ((slice(9), slice(9)), (slice(9, 14), slice(9, 21))):
        inputs = q[None, rows], k[None, keys], v[None, keys]
        want, _ = reference.attention(*inputs, causal=causal, scale=scale, layout="BSHD")
        assert reference.relative_error(out[rows], want[0]) < INT8_TOLERANCE


def test_sageattn_smooths_the_keys_either_way():
    inputs = qkv(5, 9)
    assert_same_bits(sageattn(*inputs, smooth_k=False), sageattn(*inputs))


@pytest.mark.parametrize(
    ("name", "value"), [("dropout_p", 0.1), ("smooth_k", 1), ("is_causal", 1), ("pv", "fp8")]
)
def test_refuses_by_name(name, value):
    x = randn(14, 1, 16)
    with pytest.raises((ValueError, TypeError), match=name):
        sageattn_varlen(x, x, x, CU_Q, CU_Q, 9, 9, **{name: value})


def test_it_serves_the_sage_varlen_backend_of_diffusers(monkeypatch):
    dispatch = pytest.importorskip("diffusers.models.attention_dispatch")
    monkeypatch.setattr(dispatch, "sageattn_varlen", sageattn_varlen)
    inputs = randn(3, 2, 9, 1, 64)
    mask = torch.arange(9, device=DEVICE) < torch.tensor([[9], [4]], device=DEVICE)
    got, want = (
        dispatch.dispatch_attention_fn(*inputs, mask, backend=name)
        for name in ("sage_varlen", "native")
    )
    assert reference.relative_error(got, want.double()) < INT8_TOLERANCE
