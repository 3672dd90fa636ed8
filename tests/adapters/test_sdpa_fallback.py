"""`override_sdpa(int8=True, fallback=True)`."""

import pytest
import torch
import torch.nn.functional as F

from ascend_attn.compat import override_sdpa
from support.attention import qkv, randn
from support.calls import recorded


def needs_gradient(index):
    inputs = [*qkv(3, 5, 16), randn(3, 5, dtype=torch.float16)]
    inputs[index].requires_grad_()
    return inputs


BEYOND_INT8 = {
    "head_size": lambda: qkv(3, 5, 257, dim_v=16),
    "value_size": lambda: qkv(3, 5, 16, dim_v=384),
    "dropout": lambda: [*qkv(3, 5, 16), None, 0.5],
    "gradient": lambda: needs_gradient(1),
    "mask_gradient": lambda: needs_gradient(3),
}


def run(inputs):
    out = F.scaled_dot_product_attention(*inputs)
    if out.requires_grad:
        out.sum().backward()


@pytest.mark.parametrize("case", BEYOND_INT8)
def test_what_int8_refuses_goes_to_flash_attention_only_if_asked(case):
    with pytest.raises((ValueError, NotImplementedError)), override_sdpa(int8=True):
        run(BEYOND_INT8[case]())
    with recorded() as calls, override_sdpa(int8=True, fallback=True):
        run(BEYOND_INT8[case]())
    assert [call.name for call in calls] == ["flash_attention"]


def test_the_rest_stays_in_int8():
    with recorded() as calls, override_sdpa(int8=True, fallback=True):
        run(qkv(3, 5, 256))
        with torch.no_grad():
            run(needs_gradient(0))
    assert [call.name for call in calls] == ["int8_attention"] * 2


def test_what_neither_kernel_takes_is_still_an_error():
    with pytest.raises(ValueError, match="512"), override_sdpa(int8=True, fallback=True):
        run(qkv(3, 5, 513))
    with pytest.raises(TypeError, match="fallback"), override_sdpa(int8=True, fallback="flash"):
        pass


def test_a_compiled_function_chooses_for_each_call():
    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True)
    def attend(narrow, wide):
        return F.scaled_dot_product_attention(*narrow), F.scaled_dot_product_attention(*wide)

    with override_sdpa(int8=True, fallback=True):
        attend(qkv(3, 5, 16), qkv(3, 5, 272))
    assert graphs[0].count("ascend_attn.int8_attention") == 1
    assert graphs[0].count("ascend_attn.flash_attention") == 1
