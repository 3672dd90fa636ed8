"""CPU tensors run in the interpreter, and other Triton code does not notice."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from ascend_attn import flash_attention, int8_attention
from ascend_attn.tiles.records import kernel
from support.attention import assert_same_bits, qkv
from support.process import python
from support.strict import strict

FIRST_USE = """
import os, warnings
import triton, triton.language as tl
import torch, ascend_attn
from ascend_attn.tools import reference

variables = dict(os.environ)
q = torch.randn(1, 1, 20, 64).bfloat16()
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for op in (ascend_attn.flash_attention, ascend_attn.int8_attention) * 2:
        assert reference.relative_error(op(q, q, q), reference.attention(q, q, q)[0]) < 0.017
said = [str(w.message) for w in caught if "interpreter" in str(w.message)]
assert len(said) == 1 and "not for speed" in said[0], said
assert os.environ.get("TRITON_INTERPRET") == variables.get("TRITON_INTERPRET")
"""


@pytest.mark.parametrize("variables", [{}, {"TRITON_INTERPRET": "1"}], ids=str)
def test_it_runs_after_triton_was_imported_and_warns_once(variables):
    python("-c", FIRST_USE, **variables)


def language():
    owners = [tl, tl.core, tl.math, tl.standard, tl.tensor, tl.dtype, triton.JITFunction]
    state = {(id(o), name): id(value) for o in owners for name, value in vars(o).items()}
    return (
        state,
        sorted(vars(interpreter.interpreter_builder)),
        interpreter.interpreter_builder.options,
    )


@kernel
def poke(x_ptr, index: tl.int32):
    lanes = index + tl.arange(0, 2)
    tl.store(x_ptr + lanes, 1.0, mask=lanes >= 0)


def test_triton_is_as_it_was_after_a_launch_even_one_that_fails():
    inputs = [x.cpu() for x in qkv(5, 9)]
    with pytest.raises(AssertionError):
        strict().bind(poke, "vector", {}, index=9)(x=torch.zeros(4))
    with pytest.raises(RuntimeError, match="outside of the scope of a kernel"):
        tl.zeros([1], tl.int32)
    before = language()
    int8_attention(*inputs)
    assert language() == before
    with pytest.raises(ValueError, match=r"Did you forget to add @triton\.jit"):
        tl.arange(0, 2)


@pytest.mark.parametrize("index", [3, -1])
def test_the_strict_interpreter_can_fail(index):
    with pytest.raises(AssertionError, match="out of bounds"):
        strict().bind(poke, "vector", {}, index=index)(x=torch.zeros(4))


@kernel
def narrow(x_ptr, y_ptr, SIZE: tl.constexpr):
    tl.store(y_ptr + tl.arange(0, SIZE), tl.load(x_ptr + tl.arange(0, SIZE)).to(tl.bfloat16))


def test_bf16_rounds_as_torch_does():
    high = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    x = (
        (high[:, None] + torch.tensor([0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32))
        .flatten()
        .view(torch.float32)
    )
    y = torch.empty_like(x, dtype=torch.bfloat16)
    strict(vector_cores=1).bind(narrow, "vector", {}, SIZE=len(x))(x=x, y=y)
    torch.testing.assert_close(y, x.bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_threads_take_turns():
    calls = [[x.cpu() for x in qkv(20, length)] for length in (30, 40, 50, 60)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda call: flash_attention(*call), calls))
    assert_same_bits(results, [flash_attention(*call) for call in calls])
