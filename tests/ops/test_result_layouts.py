"""The dtype, shape and memory order of what each op returns, as released.

Inductor writes these into the graphs that it caches on disk, under a key that names only the op and
its arguments. After an upgrade that changed one, such a graph would fail or misread the result. So
an op that needs another layout, even of an opaque result, needs another name.
"""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves

import ascend_attn.ops  # noqa: F401
from support.results import CASES


def layouts(tensors):
    return [(x.dtype, tuple(x.shape), x.stride() if x.numel() else None) for x in tensors]


@pytest.mark.short
@pytest.mark.parametrize(("name", "args", "options", "want"), CASES, ids=[c[0] for c in CASES])
def test_the_fake_result(name, args, options, want):
    """`opcheck` holds each real op to its fake."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        got = getattr(torch.ops.ascend_attn, name)(*args, **options)
    assert layouts(x for x in tree_leaves(got) if x is not None) == layouts(want)


def test_every_op_has_a_case():
    ops = {name for name in torch._C._dispatch_get_all_op_names() if "ascend_attn::" in name}
    assert ops == {f"ascend_attn::{name}" for name, *_ in CASES}
