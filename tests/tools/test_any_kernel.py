"""Kernels from outside the package, launched with `kernel[grid](...)`."""

import linecache
import threading

import pytest
import torch
import triton
import triton.language as tl

from ascend_attn import softmax
from ascend_attn.testing import CompileError, EmulationError, emulate, modelled_time, profile

pytestmark = pytest.mark.ascend
STEP = tl.constexpr(1)


@triton.jit
def place(out, factor, negate):
    x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    at = ((x * tl.num_programs(1) + y) * tl.num_programs(2) + z) * 8 + tl.arange(0, 8)
    value = (100 * x + 10 * y + z) * factor
    tl.store(out + at, tl.full((8,), 1, tl.float32) * tl.where(negate, -value, value))


@triton.jit
def bump(x, out, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at) + STEP)


@pytest.mark.parametrize("compiler", ["1.2.0", "1.1.0"])
def test_a_grid_of_three_axes_with_more_programs_than_cores(compiler):
    out = torch.zeros(3, 4, 5, 8)
    with emulate(compiler=compiler):
        place[lambda meta: meta["out"].shape[:3]](out, 0.5, True)
    x, y, z, _ = torch.meshgrid(*map(torch.arange, out.shape), indexing="ij")
    assert torch.equal(out, (100 * x + 10 * y + z) * -0.5)


def test_triton_is_as_it_was_outside_the_context_and_in_other_threads():
    def state():
        tuner = triton.runtime.Autotuner
        return triton.runtime.driver.active, triton.JITFunction.run, tuner.run, tuner._bench

    def driver():
        try:
            seen.append(triton.runtime.driver.active.get_current_target().arch)
        except RuntimeError as error:
            seen.append(str(error))

    before, seen, x = state(), [], torch.zeros(64)
    driver()
    with pytest.raises(EmulationError, match="out of bounds"), emulate("Ascend910B4"):
        (thread := threading.Thread(target=driver)).start()
        thread.join()
        driver()
        softmax(torch.randn(2, 64))
        bump[(2,)](x, x.clone(), BLOCK=64)
    assert seen == [seen[0], seen[0], "Ascend910B4"]
    assert state() == before
    assert not any(bump.cache.values())


def test_a_kernel_with_no_file_is_known_by_all_that_it_reads(monkeypatch):
    """As in a notebook, where a cell runs again after a global has changed."""
    source = "@triton.jit\ndef fill(out):\n    tl.store(out + tl.arange(0, 8), N)\n"
    monkeypatch.setitem(linecache.cache, "cell", (0, None, source.splitlines(True), "cell"))
    for value in (3, 4):
        names = {"triton": triton, "tl": tl, "N": tl.constexpr(value), "__name__": __name__}
        exec(compile(source, "cell", "exec"), names)
        with emulate():
            names["fill"][(1,)](out := torch.zeros(8, dtype=torch.int32))
        assert out.tolist() == [value] * 8


def test_autotune_ranks_by_the_model_and_keeps_its_choice_to_itself():
    x = torch.randn(1 << 16)
    expected = x + 1
    with emulate():
        configs = [triton.Config({"BLOCK": block}) for block in (64, 2048, 1 << 16)]
        tuned = triton.autotune(configs, key=[])(bump)
        tuned[lambda meta: (len(x) // meta["BLOCK"],)](x, x)
    assert torch.equal(x, expected)
    assert tuned.best_config is configs[1] and not tuned.cache
    assert tuned.configs_timings[configs[2]][0] == float("inf")
    (launch,) = profile(lambda: tuned[lambda meta: (len(x) // meta["BLOCK"],)](x, x))
    assert launch.seconds * 1e3 == pytest.approx(tuned.configs_timings[configs[1]][0])


@triton.jit
def through_a_table(table):
    tl.store(tl.load(table).to(tl.pointer_type(tl.float32)), 1.0)


def test_bad_input_is_named():
    x = torch.zeros(1 << 16)
    with emulate():
        with pytest.raises(CompileError, match=r"ub overflow: needs \d+ bytes of 196608"):
            bump[(1,)](x, x, BLOCK=1 << 16)
        with pytest.raises(triton.CompilationError, match="arange"):
            bump[(1,)](x, x, BLOCK=-1)
        with pytest.raises(EmulationError, match=r"unknown: .* makes a pointer from an integer"):
            through_a_table[(1,)](torch.tensor([x.data_ptr()]))
        with pytest.raises(KeyError, match="no_such_option"):
            bump[(1,)](x, x, BLOCK=64, no_such_option=1)


def test_a_profile_shows_the_pipes_and_the_memory(tmp_path):
    x = torch.empty(1 << 20)

    def call():
        bump[(512,)](x, torch.empty_like(x), BLOCK=2048)

    (launch,) = profile(call)
    assert (launch.kernel, launch.grid, launch.seconds) == (
        "bump",
        (512, 1, 1),
        modelled_time(call),
    )
    assert 0 < launch.busy["vector V"] < launch.busy["vector MTE2"] < 1
    assert 2048 * 4 <= launch.memory["UB"][0] <= 4 * 2048 * 4
    assert launch.memory["L0C"] == (0, 128 * 1024)
    assert "modelled" in str(launch) and "L0C" not in str(launch)
    pytest.importorskip("matplotlib")
    launch.draw(tmp_path / "bump.svg")
    assert "vector MTE2" in (tmp_path / "bump.svg").read_text()


def test_programs_past_the_core_count_wait_their_turn():
    x = torch.empty(400 * 64)
    few, many = (
        profile(lambda n=n: bump[(n,)](x, x, BLOCK=64), compiler="1.1.0")[0] for n in (40, 400)
    )
    work = [launch.busy["vector V"] * launch.seconds for launch in (few, many)]
    assert work[1] == pytest.approx(10 * work[0]) and many.seconds > few.seconds


@triton.jit
def combine(x, out, OP: tl.constexpr):
    at = tl.arange(0, 16)
    row = tl.load(x + tl.program_id(0) * 16 + at)
    if OP == "add":
        tl.atomic_add(out + at, row)
    elif OP == "max":
        tl.atomic_max(out + at, row)
    elif OP == "xor":
        tl.atomic_xor(out + at, row)
    elif tl.program_id(0) == 0:
        tl.atomic_add(out + at, row)
    else:
        tl.atomic_min(out + at, row)


@pytest.mark.parametrize(
    ("op", "function"), [("add", torch.add), ("max", torch.maximum), ("xor", torch.bitwise_xor)]
)
def test_atomics_of_one_kind_do_not_race(op, function):
    x, out = torch.randint(-99, 99, (2, 16), dtype=torch.int32), torch.ones(16, dtype=torch.int32)
    expected = function(function(out, x[0]), x[1])
    with emulate():
        combine[(2,)](x, out, op)
    assert torch.equal(out, expected)
    assert modelled_time(lambda: combine[(2,)](x, out, op)) > 0


def test_atomics_of_two_kinds_race():
    x = torch.ones(2, 16, dtype=torch.int32)
    with emulate(), pytest.raises(EmulationError, match=r"atomic minimum .* the atomic add"):
        combine[(2,)](x, x[0].clone(), "both")


@triton.jit
def lanes(x, index, out, best):
    at = tl.arange(0, 8)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tile = tl.load(x + at)
    tl.store(out + at, tl.cumsum(tile, 0))
    tl.store(out + 128 + at, tl.cumprod(tile, 0))
    tl.store(out + 256 + at, tl.gather(tile, tl.load(index + at), 1))
    even, odd = tl.split(tl.reshape(tile, (8, 8, 2)))
    tl.store(out + 384 + at, tl.interleave(odd, even))
    tl.store(best + tl.arange(0, 8), tl.argmax(tile, 1))


def test_scans_gathers_and_argmax():
    x, index = torch.randint(-3, 4, (8, 16)).float(), torch.randint(16, (8, 16), dtype=torch.int32)
    out, best = torch.zeros(4, 8, 16), torch.zeros(8, dtype=torch.int32)
    with emulate():
        lanes[(1,)](x, index, out, best)
    swapped = x.view(8, 8, 2).flip(2).view(8, 16)
    expected = x.cumsum(0), x.cumprod(0), x.gather(1, index.long()), swapped
    assert torch.equal(out, torch.stack(expected))
    assert torch.equal(best, x.argmax(1).int())
    assert modelled_time(lambda: lanes[(1,)](x, index, out, best)) > 0
    index[3, 5] = 16
    with emulate(), pytest.raises(EmulationError, match="undefined"):
        lanes[(1,)](x, index, out, best)


@triton.jit
def halvings(out, n):
    tl.device_assert(n > 0, "n is positive")
    count = 0
    while n > 1:
        n //= 2
        count += 1
    tl.device_print("count", count)
    tl.store(out, count)


def test_a_while_loop_a_print_and_an_assertion(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_DUMP_DIR", str(tmp_path))
    out = torch.zeros(1, dtype=torch.int32)
    with emulate():
        halvings[(1,)](out, 37, debug=True)
        assert out.item() == 5 and "count: 5" in capsys.readouterr().out
        with pytest.raises(EmulationError, match="assertion: n is positive"):
            halvings[(1,)](out, -37, debug=True)
