"""`compat.flex_attention`, against PyTorch's and against the float64 reference."""

import functools
import itertools
import linecache
import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention as flex

from ascend_attn import BlockMask
from ascend_attn.compat import flex_attention
from ascend_attn.compat.flex.program import translate
from ascend_attn.compat.flex.tracing import Recording
from ascend_attn.problems.score_program import derivative, read_program
from ascend_attn.tools import reference
from ascend_attn.tools.toolchain.parts import DEFAULT_PART, PARTS
from ascend_attn.tools.toolchain.standin import StandInNpu
from support.ai_cpu import on_the_ai_cpu
from support.attention import DEVICE, assert_as_good_as_plain, assert_same_bits, qkv, randn
from support.score_mods import MODS, captured, causal, check_flex, check_hidden_nan, gappy

pytestmark = pytest.mark.filterwarnings(
    "ignore:flex_attention called without", "ignore:return_lse is deprecated"
)
F32 = torch.float32


def block_mask(mask_mod, len_q, len_k, **options):
    return flex.create_block_mask(mask_mod, None, None, len_q, len_k, str(DEVICE), **options)


@pytest.mark.parametrize("name", MODS)
def test_results_and_gradients(backend, name):
    q, k, v = qkv(40, 70, 32, batch=1 + (name == "every_table"), heads=2, kv_heads=1)
    check_flex(MODS[name][0], captured(name, q, k), q, k, v)


@pytest.mark.parametrize("mask_mod", [causal, gappy])
def test_a_score_that_the_mask_hides_may_be_nan(backend, mask_mod):
    check_hidden_nan(mask_mod, *qkv(140, 140, 16))


def test_keys_that_a_window_cuts_off_keep_their_indices():
    q, k, v = qkv(40, 400, 16)
    tensors, op = captured("every_table", q, k), torch.ops.ascend_attn._modified_attention
    leaves = [x.requires_grad_() for x in tensors]
    score_mod, options = MODS["every_table"][0](*leaves), {"causal": True, "align": "bottom_right"}
    program, _, tables = translate(score_mod, q, 400)
    outs = [op(q, k, v, *tables, window_left=70, score_mod=program, **options)[0]]
    for dtype in (q.dtype, torch.float64):
        given = options | {"window": (70, None), "score_mod": score_mod, "dtype": dtype}
        outs.append(reference.attention(q, k, v, **given)[0])
    assert_as_good_as_plain(*(x.detach() for x in outs))
    for each in zip(*(torch.autograd.grad(x.float().sum(), leaves) for x in outs), strict=True):
        assert_as_good_as_plain(*each)


def test_it_agrees_with_pytorch():
    q, k, v = (x.contiguous() for x in qkv(130, 200, 16, heads=4, kv_heads=2, dim_v=32, dtype=F32))
    arguments = (
        *(q, k, v),
        MODS["t5"][0](*captured("t5", q, k)),
        block_mask(lambda b, h, q, k: (q >= k) & (q - k < 50), 130, 200),
        *(0.3, True, True),
    )
    ours, theirs = flex_attention(*arguments), flex.flex_attention(*arguments)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("sides", [32, (48, 200), 128])
def test_any_block_size_and_a_mask_mod_that_reads_its_head(sides):
    """As in PyTorch, heads share the lists of blocks, but `mask_mod` is given each of them."""

    def mask_mod(b, h, q, k):
        return (q >= k) & ((q + h) % 5 != k % 5) | (k == 0)

    q, k, v = qkv(150, 210, 16, heads=2, dtype=F32)
    visible = flex.create_mask(mask_mod, 1, 2, 150, 210, str(DEVICE))
    out = flex_attention(q, k, v, block_mask=block_mask(mask_mod, 150, 210, BLOCK_SIZE=sides))
    torch.testing.assert_close(out, reference.attention(q, k, v, visible)[0].float())


def test_blocks_that_are_left_out_stay_out_of_a_window():
    q, k, v = qkv(200, 200, 16, dtype=F32)
    blocks = block_mask(lambda b, h, q, k: (q >= k) & (q // 128 == k // 128), 200, 200)
    want, _ = reference.attention(*(x[:, :, 128:] for x in (q, k, v)), causal=True)
    torch.testing.assert_close(flex_attention(q, k, v, block_mask=blocks)[:, :, 128:], want.float())


def test_the_mask_that_stands_for_none():
    q, k, v = qkv(20, 30, 16)
    out = flex_attention(q, k, v, block_mask=flex._create_empty_block_mask(q, k))
    assert_same_bits(out, flex_attention(q, k, v))


@pytest.mark.parametrize("order", [*itertools.permutations(range(3))], ids=str)
def test_the_output_lies_like_the_query(order):
    q = randn(2, 3, 4, 16).permute(*order, 3)
    out = flex_attention(q, q, q)
    assert out.stride() == q.stride()
    assert_same_bits(out, flex_attention(*[q.contiguous()] * 3))


def test_the_gradient_of_a_16_bit_table_is_summed_in_fp32():
    w = randn(4, 1, dtype=torch.bfloat16).requires_grad_()
    mod = translate(MODS["t5"][0](w), randn(1, 1, 1000, 16), 1000)
    (found,) = torch.autograd.grad(mod.tensors[2].sum(), w)
    assert abs(float(found.float().sum()) - 1999) < 8


def test_the_gradient_of_a_16_bit_gate_is_rounded_once():
    def gradient(attend, dtype):
        leaf = gate.to(dtype, copy=True).requires_grad_()
        out, _ = attend(q, k, v, score_mod=lambda s, b, h, q, k: s * leaf[h].sigmoid())
        return torch.autograd.grad(out, leaf, q.to(out))[0].double()

    (q, k, v), gate = qkv(70, 70, 16, heads=2, dtype=torch.bfloat16), randn(2, dtype=torch.bfloat16)
    ours = gradient(functools.partial(flex_attention, return_lse=True), gate.dtype)
    torch.testing.assert_close(ours, gradient(reference.attention, F32), rtol=2**-8, atol=1e-4)


def test_a_table_is_computed_in_fp32_as_the_kernel_would():
    w = torch.ones(1, dtype=torch.bfloat16, device=DEVICE)
    mod = translate(lambda s, b, h, q, k: s + w[h] * k, randn(1, 1, 2, 16), 1000)
    assert mod.tensors[1].flatten().tolist() == [*range(1000)]


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a GPU has none")
def test_the_tables_stay_off_the_ai_cpu():
    q, k, _ = qkv(20, 30, 16, batch=2, heads=2)
    mods = [MODS[name][0](*captured(name, q, k)) for name in ("t5", "every_table")]
    mods.append(lambda s, b, h, q, k: s * (IDS[q % 9] == IDS[k % 9]))
    assert on_the_ai_cpu(lambda: [translate(each, q, 30) for each in mods]) == []


def test_one_batch_of_keys_serves_all():
    q, (_, k, v) = randn(2, 1, 20, 16), qkv(20, 30, 16, dtype=F32)
    whole = flex_attention(q, k.repeat(2, 1, 1, 1), v.repeat(2, 1, 1, 1))
    assert_same_bits(flex_attention(q, k, v), whole)


@pytest.mark.skipif(not hasattr(flex, "AuxRequest"), reason="this torch has no return_aux")
def test_return_aux():
    q, k, v = qkv(20, 30, 16)
    out, aux = flex_attention(q, k, v, return_aux=flex.AuxRequest(lse=True))
    assert_same_bits((out, aux.lse), flex_attention(q, k, v, return_lse=True))
    assert flex_attention(q, k, v, return_aux=flex.AuxRequest())[1] == flex.AuxOutput()
    with pytest.raises(NotImplementedError, match="max_scores"):
        flex_attention(q, k, v, return_aux=flex.AuxRequest(max_scores=True))


def run_program(program, score, tables):
    """What the kernel computes, from the meaning of each step."""
    mask, lines, diagonals = tables
    query, key = (torch.arange(n, device=DEVICE) for n in score.shape[2:])
    forms = {
        "score": lambda: score,
        "const": lambda x: torch.tensor(x, device=DEVICE),
        "mask": lambda: torch.where(mask, 0, -math.inf) if mask.dtype == torch.bool else mask,
        "query_index": lambda: query[:, None],
        "key_index": lambda: key,
        "head": lambda plane: lines[:, :, plane, :1, None],
        "query": lambda plane: lines[:, :, plane, query, None],
        "key": lambda plane: lines[:, :, plane, None, key],
        "distance": lambda plane: diagonals[:, :, plane, key - query[:, None] + len(query) - 1],
    }
    steps = {"at_least": torch.maximum, "at_most": torch.minimum}
    steps["where"] = lambda c, x, y: torch.where(c != 0, x, y)
    steps["fall"] = lambda x, y: x / (y.exp() + 1)
    values = []
    for op, *given in program.steps:
        if op in forms:
            values.append(forms[op](*given).float())
        else:
            values.append(
                (steps.get(op) or getattr(torch, op))(*(values[x] for x in given)).float()
            )
    return values[-1].expand(score.shape)


TIMES = 2**40 + torch.arange(9, device=DEVICE) * 3
ROWS = torch.arange(36.0, device=DEVICE).view(9, 4) / 9
IDS = torch.tensor([0, 1, 1, -(2**30), 2**30, 2**30 - 1, 0, 0, 0], device=DEVICE) + 2**60 + 2**35
IDS[7:] = torch.tensor([2**63 - 1, -(2**63)])
BYTES = torch.arange(3, 255, 28, dtype=torch.uint8, device=DEVICE)
UNARY = [
    *(torch.abs, torch.exp, torch.exp2, torch.expm1, torch.neg, torch.square, torch.tanh),
    *(torch.sin, torch.cos, torch.tan, torch.erf, torch.sigmoid, torch.sign, torch.floor),
    *(torch.ceil, torch.trunc, torch.round, torch.log, torch.log2, torch.log10, torch.log1p),
    *(torch.sqrt, torch.rsqrt, torch.reciprocal, torch.isnan, torch.isinf, torch.logical_not),
    *(F.relu, F.leaky_relu, F.silu, F.softplus, F.gelu, F.elu, F.hardtanh),
]


def augmented(s, b, h, q, k):
    x, seen = s * 1, q >= k
    x += q
    x *= 0.5
    seen |= k < 2
    return x * seen


EXPRESSIONS = [
    augmented,
    lambda s, b, h, q, k: s * (2 if torch.is_tensor(q) else 3) + isinstance(s + 1, torch.Tensor),
    lambda s, b, h, q, k: F.gelu(s, approximate="tanh") + s.clamp(-1, 0) + s.clamp(min=h),
    lambda s, b, h, q, k: torch.maximum(s, s * s) - torch.minimum(s, q - 2.0) / (s * s + 1),
    lambda s, b, h, q, k: s**3 + 2**s + (s * s + 1) ** -1.5 + (s * s + 1) ** s + (s - 9) ** h,
    lambda s, b, h, q, k: s * s.detach() + torch.lerp(s, s * 2, 0.25) + (1 - s).to(torch.int32),
    lambda s, b, h, q, k: s.masked_fill((q > k) & ~(s > 1) ^ (h == 1), torch.finfo(s.dtype).min),
    lambda s, b, h, q, k: torch.where(torch.logical_or(s, q * k), s, torch.zeros_like(s) - 1),
    lambda s, b, h, q, k: torch.where(q + k != 5, s, s.new_tensor(-7.0)) + torch.tensor(2),
    lambda s, b, h, q, k: s + (2 * q - k - 5) // 3 + (k * q - 9) % 7 + torch.fmod(q - 2 * k, 3),
    lambda s, b, h, q, k: s + torch.div(q + k - 8, h - 3, rounding_mode="trunc") + s % 1.5,
    lambda s, b, h, q, k: s * (TIMES[q] > TIMES[k]) + (TIMES[q] - TIMES[k]).abs(),
    lambda s, b, h, q, k: s + (q + TIMES[b] >= k + 2**40) + ((q - k) >> 1) + (2 * q - 2 * k) % 4,
    lambda s, b, h, q, k: s * ROWS[q].sum() + ROWS[k][1:].max() + ROWS.T[h][k - q],
    lambda s, b, h, q, k: s + (ROWS.double().log()[q, 0] + ROWS.double()[k, 1]),
    lambda s, b, h, q, k: s + F.embedding((q - k).abs(), ROWS)[h],
    lambda s, b, h, q, k: s + ROWS.repeat(2, 1, 3)[h.new_ones(()), k, q] * torch.tan(b),
    lambda s, b, h, q, k: torch.where((ROWS.repeat(1, 3) > 1)[q, k], s, -s),
    lambda s, b, h, q, k: torch.add(torch.rsub(s, q, alpha=2), k, alpha=3) + (q - k).float(),
    lambda s, b, h, q, k: h,
    lambda s, b, h, q, k: F.relu(s).sqrt() + s.clamp(min=0.25) ** 1.5 + F.relu(s) ** 2.5,
    lambda s, b, h, q, k: s + ((q - 2.5).long() - k).float().sin(),
    lambda s, b, h, q, k: s + (BYTES[q] - BYTES[k]) + (BYTES[q].char() * BYTES[k].char()).byte(),
    lambda s, b, h, q, k: s * (IDS[q] == IDS[k]) + (IDS[k] < IDS[q] - h) + (IDS[q] <= IDS[k - b]),
]


@pytest.mark.parametrize(
    "score_mod",
    [pytest.param(lambda s, *_, f=f: f(s), id=f.__name__) for f in UNARY]
    + [pytest.param(f, id=str(n)) for n, f in enumerate(EXPRESSIONS)],
)
def test_a_program_and_its_derivative_mean_what_pytorch_does(score_mod):
    """Ties and zeros are among the scores."""
    score = (torch.randint(-6, 7, (2, 2, 7, 9)) / 2).to(DEVICE).requires_grad_()
    text, factor, tables = translate(score_mod, score, 9)
    program, want = (
        read_program(text or "score|"),
        reference._modified(score, score_mod).float() + 0 * score,
    )
    (slope,) = torch.autograd.grad(want.sum(), score)
    programs = program, derivative(program, ("score",))
    got = [run_program(x, score * factor, tables) for x in programs]
    torch.testing.assert_close(got[0], want, equal_nan=True, rtol=1e-5, atol=1e-5)
    is_number = want.isfinite()
    torch.testing.assert_close(got[1][is_number] * factor, slope[is_number], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "score_mod",
    [
        lambda s, b, h, q, k: s + ((q * 41 + k) / 41).floor() + ((k * 47 - q) / 47).long(),
        lambda s, b, h, q, k: s + ((k - q * 41).float() / 41.0).ceil(),
    ],
)
def test_a_rounded_quotient_is_exact(score_mod):
    """The reference is on the CPU. On a GPU, PyTorch multiplies by the inverse, and is off by 1."""
    score = torch.zeros(2, 2, 7, 9, device=DEVICE)
    text, factor, tables = translate(score_mod, score, 9)
    got = run_program(read_program(text), score * factor, tables)
    assert torch.equal(got.cpu(), reference._modified(score.cpu(), score_mod))


def test_scalar_indices_go_with_slices():
    def table(score_mod):
        return translate(score_mod, randn(1, 2, 3, 16), 9).tensors[1]

    sliced = table(lambda s, b, h, q, k: s + (ROWS[k, 1:][0] + ROWS[..., h][None, k].sum()))
    assert_same_bits(sliced, table(lambda s, b, h, q, k: s + (ROWS[k, 1] + ROWS[k, h])))


def test_with_one_query_any_indices_will_do():
    q, k, v = qkv(1, 9, 16)
    check_flex(lambda w: lambda s, b, h, q, k: s + w[q + 2, k // 3], [ROWS], q, k, v)


class Straight(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, gradient: gradient)


@pytest.mark.parametrize(
    ("score_mod", "named"),
    [
        (lambda s, b, h, q, k: torch.lgamma(s), "lgamma"),
        (lambda s, b, h, q, k: s + torch.dot(ROWS[q], ROWS[k]), "dot"),
        (lambda s, b, h, q, k: s + (ROWS[q] * ROWS[k]).sum(), "sum"),
        (lambda s, b, h, q, k: s + (q ^ k), "bitwise_xor"),
        (lambda s, b, h, q, k: s + ROWS[q, k % 4], "index"),
        (lambda s, b, h, q, k: s + TIMES[(q + k) // 2], "index"),
        (lambda s, b, h, q, k: s + TIMES[s.long()], "index"),
        (lambda s, b, h, q, k: s + ROWS[q, k] + ROWS[k, q], "index by both .* more than once"),
        (lambda s, b, h, q, k: s + (TIMES[q] * k) % 2, r"remainder, with integers .* 2\^24"),
        (lambda s, b, h, q, k: s + (q + k).to(torch.int8), "a cast to torch.int8"),
        (lambda s, b, h, q, k: s + torch.rand_like(q.float()), "rand_like, which is random"),
        (lambda s, b, h, q, k: s.mul_(2), "mul_, which changes"),
        (lambda s, b, h, q, k: s + h.item(), "item"),
        (lambda s, b, h, q, k: s + torch.tensor(q), "torch.tensor"),
        (lambda s, b, h, q, k: s if q > k else -s, "a tensor as a Python value"),
        (lambda s, b, h, q, k: s * math.exp(h), "a tensor as a Python value"),
        (lambda s, b, h, q, k: Straight.apply(s), "a torch.autograd.Function"),
    ],
)
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_anything_else_is_refused_by_name(score_mod, named):
    with pytest.raises(NotImplementedError, match=f"score_mod uses {named.replace(' by', ', by')}"):
        flex_attention(*qkv(4, 4, 16), score_mod)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"score_mod": 3}, TypeError, "score_mod"),
        ({"score_mod": lambda *_: None}, TypeError, "returns a NoneType"),
        ({"score_mod": lambda s, b, h, q, k: s + ROWS[q]}, ValueError, r"shape \(4,\)"),
        ({"score_mod": lambda s, b, h, q, k: s + ROWS[q, k]}, IndexError, r"reads \(4, 5\) values"),
        ({"block_mask": torch.ones(4, 5)}, TypeError, "block_mask"),
        ({"kernel_options": {"BLOCK_M": 16}}, NotImplementedError, "BLOCK_M"),
        ({"enable_gqa": False}, ValueError, "enable_gqa=True"),
        ({"return_aux": True}, TypeError, "AuxRequest"),
        ({"return_aux": True, "return_lse": True}, ValueError, "only one"),
    ],
)
def test_bad_arguments(options, error, text):
    with pytest.raises(error, match=text):
        flex_attention(*qkv(4, 5, 16, heads=2, kv_heads=1), **{"enable_gqa": True} | options)


@pytest.mark.parametrize(
    "text",
    ["", "score;print 0|", "const x|", "score;add 0 1|", "score;exp 0|0", "key -1|", "key 0|"],
)
def test_the_op_takes_only_a_sound_program(text):
    with pytest.raises(ValueError, match="score_mod"):
        torch.ops.ascend_attn._modified_attention(*qkv(4, 4, 16), score_mod=text)


def test_no_name_of_the_caller_reaches_generated_source():
    def secret_function(secret_score, b, h, q, k):
        secret_value = secret_score + 1.234375
        return secret_value

    flex_attention(*qkv(4, 4, 16), secret_function)
    made = "".join("".join(x[2]) for path, x in linecache.cache.items() if "<ascend_attn" in path)
    assert "1.234375" in made
    assert "secret" not in made


@pytest.mark.ascend
@pytest.mark.cpu  # The stand-in takes CPU tensors.
def test_new_tensors_and_lengths_trace_and_compile_nothing(monkeypatch):
    def attend(length):
        q, k, v = qkv(length, length, heads=2)
        flex_attention(q, k, v, MODS["t5"][0](*captured("t5", q, k)))

    with StandInNpu(PARTS[DEFAULT_PART]).active() as npu:
        attend(300)
        monkeypatch.delattr(Recording, "in_aten")
        attend(300)
        attend(411)
    assert len(npu.launches) == 3
    assert len({id(x.source) for x in npu.launches}) == 1


def test_each_call_sees_what_the_function_captures_now():
    q, k, v = qkv(9, 9, 16, dtype=F32)
    state = {"bias": randn(9), "gain": 2}

    def score_mod(s, b, h, q, k):
        return s * state["gain"] + state["bias"][k]

    changes = (dict, state["bias"].neg_, lambda: state.update(bias=randn(9), gain=3))
    for change in changes:
        change()
        want, _ = reference.attention(q, k, v, score_mod=score_mod)
        torch.testing.assert_close(flex_attention(q, k, v, score_mod), want.float())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_is_converted_again_only_when_it_changes(monkeypatch, mode):
    converted, from_flex = [], BlockMask.from_flex
    monkeypatch.setattr(BlockMask, "from_flex", lambda x: converted.append(x) or from_flex(x))
    with mode():
        (q, k, v), width = qkv(20, 20, 16, dtype=F32), torch.tensor(3, device=DEVICE)
        blocks = block_mask(lambda b, h, q, k: (q - k).abs() <= width, 20, 20)
        for now, count in ((3, 1), (3, 1), (5, 2)):
            if width != now:
                width.fill_(now)
            want, _ = reference.attention(q, k, v, window=(now, now))
            torch.testing.assert_close(flex_attention(q, k, v, block_mask=blocks), want.float())
            assert len(converted) == count


def test_under_torch_compile():
    q, k, v = qkv(20, 30, 16, heads=2)
    w, blocks = randn(16, 2).requires_grad_(), block_mask(lambda b, h, q, k: q >= k, 20, 30)

    def layer(q):
        return flex_attention(q * 2, k, v, MODS["t5"][0](w * 2), blocks) + 1

    outs = [each(q) for each in (layer, torch.compile(layer, backend="aot_eager"))]
    assert_same_bits(*outs)
    assert_same_bits(*(torch.autograd.grad(x.sum(), w) for x in outs))
