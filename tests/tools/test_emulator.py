"""Each thing that the emulator reports, on code that is built to cause it, and its commands."""

import math
import re
import shlex
import sys

import numpy as np
import pytest
import torch
import triton.language as tl

import ascend_attn
from ascend_attn.config import lookup, store
from ascend_attn.config.shapes import Config, ShapeClass
from ascend_attn.config.store import Entry
from ascend_attn.devices.ascend import ascend_target
from ascend_attn.devices.lowering import Lowering
from ascend_attn.testing import EmulationError, emulate
from ascend_attn.tiles.records import kernel
from ascend_attn.tools import cli, workloads
from ascend_attn.tools.autotune import trials
from ascend_attn.tools.autotune.search import Journal, Search
from ascend_attn.tools.emulator.device import run_time_arguments
from ascend_attn.tools.emulator.elements import Rounding, convert, decode, encode
from ascend_attn.tools.emulator.launch import Kernel
from ascend_attn.tools.emulator.memory import Buffer, Memory, allocated
from ascend_attn.tools.emulator.sync import FIX, M, Pipes, UnitFlags
from ascend_attn.tools.isolation import Outcome, Refusal
from ascend_attn.tools.toolchain import mlir
from ascend_attn.tools.toolchain.install import ToolchainError, find_compiler
from ascend_attn.tools.workloads.attention import Attention
from ascend_attn.tools.workloads.base import Size
from ascend_attn.tools.workloads.rows import Rows
from ascend_attn.tools.workloads.serving import Cached
from support.attention import with_config
from support.configs import entry_for
from support.emulated import Recording
from support.process import ROOT, python

pytestmark = pytest.mark.ascend
CPU = torch.device("cpu")
UNIT_FLAG = (("unit_flag", True),)


@kernel
def doubled(x_ptr, out_ptr, step: tl.int32, SIZE: tl.constexpr):
    """Each program takes SIZE values, `step` further on than the program before it."""
    lanes = tl.program_id(0) * step + tl.arange(0, SIZE)
    tl.store(out_ptr + lanes, tl.load(x_ptr + lanes) * 2.0)


def run_doubled(x, out, step=64):
    npu = Recording()
    npu.bind(doubled, "vector", {}, step=step, SIZE=64)(x=x, out=out)
    return npu


def run_edited(npu, edit):
    """Run the last launch again, with the compiler's output passed through `edit`."""
    launch = npu.launches[-1]
    text = edit(npu.module(launch))
    assert text != npu.module(launch)
    Kernel(launch.kernel, mlir.parse(text)).run(run_time_arguments(launch), launch.grid)


def without(pattern, count=1):
    return lambda text: re.sub(rf"(?m)^.*(?:{pattern}).*$", "", text, count=count)


def twice(pattern):
    return lambda text: re.sub(rf"(?m)^.*(?:{pattern}).*\n", r"\g<0>\g<0>", text, count=1)


def raises(kind, pattern):
    return pytest.raises(EmulationError, match=pattern.replace("KIND", f": {kind}: "))


def test_a_right_kernel_runs():
    x, out = torch.randn(128), torch.zeros(128)
    run_doubled(x, out)
    assert torch.equal(out, x * 2)


LINE = r" \(line \d+\) on "


@pytest.mark.parametrize(("name", "call"), [("x", "load_gm"), ("out", "store_ubuf")])
def test_an_access_past_a_tensor_is_caught_even_inside_its_storage(name, call):
    tensors = {"x": torch.randn(128), "out": torch.zeros(128)}
    tensors[name] = tensors[name][:127]
    place = rf"^doubled, {call}\w+{LINE}vector core 0 of program 1"
    with raises("out of bounds", rf"{place}KINDbytes 256 to 512 of {name}_ptr, which has 508"):
        run_doubled(**tensors)


def test_an_access_before_a_tensor_is_caught():
    with raises("out of bounds", "KINDbytes -256 to 0 of x_ptr"):
        run_doubled(torch.randn(128)[64:], torch.zeros(128), step=-64)


def test_a_negative_size_is_not_taken_for_an_empty_view():
    buffer = Buffer.whole(Memory.unwritten("L1", 64))
    assert allocated(buffer, "f32", 0, (0, -3)).count == 0
    with raises("out of bounds", r"KINDL1 as \[2, -3\]"):
        _ = allocated(buffer, "f32", 0, (2, -3)).count


def test_a_race_between_programs_is_caught():
    place = rf"^doubled, store_ubuf\w+{LINE}vector core 0 of program 1"
    with raises("race", rf"{place}KINDits write of out_ptr .* of program 0$"):
        run_doubled(torch.randn(128), torch.zeros(128), step=63)


TO_V = r"set_pipe = #hivm.pipe<PIPE_MTE2>.*wait_pipe = #hivm.pipe<PIPE_V>"


@pytest.mark.parametrize(
    ("edit", "kind", "pattern"),
    [
        (without("call.*@load_gm"), "undefined", rf"store_ubuf\w+{LINE}.*KIND64 values .* out_ptr"),
        (without(TO_V, 2), "race", rf"vmuls\w+{LINE}.*KINDits read .* on V .* load_gm\w+ .*MTE2"),
        (without(f"set_flag.*{TO_V}"), "deadlock", rf"\S+wait_flag{LINE}.*KIND.*from MTE2 to V"),
        (twice(f"set_flag.*{TO_V}"), "flag", rf"\S+set_flag{LINE}.*KIND.*is set twice"),
    ],
    ids=["undefined", "race", "deadlock", "flag"],
)
def test_a_fault_on_one_core_names_the_kernel_and_the_instruction(edit, kind, pattern):
    npu = run_doubled(torch.randn(128), torch.zeros(128))
    with raises(kind, f"^doubled, {pattern}") as caught:
        run_edited(npu, edit)
    assert caught.value.kind == kind


@pytest.mark.parametrize(("old", "new"), [("vmuls", "vwhats"), ("arith.muli", "arith.what")])
def test_an_unknown_instruction_is_named(old, new):
    npu = run_doubled(torch.randn(128), torch.zeros(128))
    with raises("unknown", rf"^doubledKINDthe emulator has no model of {new}\w* \(line \d+\)"):
        run_edited(npu, lambda text: text.replace(old, new))


@pytest.fixture(scope="module")
def flash():
    """One program, with three tasks that each have more tiles than the pipeline is deep."""
    npu, call = Recording("1.2.0"), Attention("flash_attention", "fp16", Size(1, 3, 1, 30, 600, 32))
    with npu.active(), with_config("flash_attention", Config(32, 64)):
        assert call.error(CPU) <= 1
    return npu


def set_again_at_the_end(text):
    line = re.search(r"(?m)^.*sync_block_set.*static_flag_id.*\n", text)[0]
    head, mark, tail = text.partition(line)
    return head + mark + tail.replace('"func.return"', line + '"func.return"', 1)


CUBE_SETS = r"sync_block_set.*tcore_type<CUBE>.*tpipe = #hivm.pipe<PIPE_FIX>"
VECTOR_WAITS = r"sync_block_wait.*tcore_type<VECTOR>.*tpipe = #hivm.pipe<PIPE_FIX>"


@pytest.mark.parametrize(
    ("edit", "kind", "pattern"),
    [
        (without(CUBE_SETS, 0), "deadlock", r"the cube core .* waits at .* vector core 1 .* waits"),
        (without(VECTOR_WAITS, 0), "race", r"its write of the workspace .* read .* of vector core"),
        (set_again_at_the_end, "flag", r"cross-core flag \d+ is still set at the end"),
    ],
    ids=["deadlock", "race", "flag"],
)
def test_a_fault_between_cores_names_the_kernel_and_the_instruction(flash, edit, kind, pattern):
    with raises(kind, rf"^flash_forward, \S+{LINE}.*KIND{pattern}"):
        run_edited(flash, edit)


@pytest.fixture(scope="module")
def unit_flagged():
    npu, call = Recording("1.2.0"), Attention("flash_attention", "fp16", Size(1, 1, 1, 30, 600, 32))
    with npu.active(), with_config("flash_attention", Config(32, 64, options=UNIT_FLAG)):
        assert call.error(CPU) <= 1
    return npu


@pytest.mark.parametrize(
    ("edit", "pattern"),
    [
        (without("call.*@mma_tile", 0), r"fixpipe\w+.*KIND.* that no product fills"),
        (without("call.*@fixpipe", 0), r"mma_tile\w+.*KIND.* that no fixpipe empties"),
    ],
    ids=["no_product", "no_fixpipe"],
)
def test_a_unit_flag_that_is_never_turned_is_a_deadlock(unit_flagged, edit, pattern):
    with raises("deadlock", pattern):
        run_edited(unit_flagged, edit)


def test_a_unit_flag_that_stays_set_is_caught():
    flags = UnitFlags(Pipes(0))
    flags.turn(M, {0, 1024})
    flags.turn(FIX, {0})
    with raises("flag", "KIND1 unit flags are still set"):
        flags.finish()


def test_the_unit_flag_on_part_of_a_fractal_is_not_guessed(monkeypatch):
    monkeypatch.setattr(Lowering, "unaligned", lambda _, options: options)
    call = Attention("flash_attention", "fp16", Size(1, 1, 1, 30, 600, 40))
    config = Config(32, 64, options=UNIT_FLAG)
    with raises("unknown", "whole fractals"), Recording().active(), with_config(call.op, config):
        call.error(CPU)


@pytest.mark.parametrize("step", [7, pytest.param(1, marks=pytest.mark.slow)])
def test_deleting_a_sync_op_is_caught(flash, step):
    """A barrier can be redundant, where something else orders the same accesses."""
    lines = flash.module(flash.launches[-1]).splitlines()
    sync = re.compile(r"hivm\.hir\.(set_flag|wait_flag|pipe_barrier|sync_block_\w+)")
    deleted = [number for number, line in enumerate(lines) if sync.search(line)][::step]
    missed = []
    for number in deleted:
        try:
            run_edited(flash, lambda _, at=number: "\n".join(lines[:at] + lines[at + 1 :]))
        except EmulationError:
            continue
        missed.append(sync.search(lines[number])[1])
    print(f"{len(deleted) - len(missed)} of {len(deleted)} caught; missed: {missed}")
    assert len(deleted) * step > 100
    assert set(missed) <= {"pipe_barrier"}
    assert len(missed) <= 0.1 * len(deleted)


HALVES = np.array([-2.5, -1.5, -0.5, 0.4, 0.5, 1.5, 2.5, 2.6], np.float32)
WHOLE = {
    Rounding.NEAREST_EVEN: [-2, -2, 0, 0, 0, 2, 2, 3],
    Rounding.NEAREST_AWAY: [-3, -2, -1, 0, 1, 2, 3, 3],
    Rounding.FLOOR: [-3, -2, -1, 0, 0, 1, 2, 2],
    Rounding.CEILING: [-2, -1, 0, 1, 1, 2, 3, 3],
    Rounding.TRUNCATE: [-2, -1, 0, 0, 0, 1, 2, 2],
}


@pytest.mark.parametrize("target", ["i32", "i8", "f32"])
@pytest.mark.parametrize("mode", WHOLE)
def test_rounding_to_whole_numbers(mode, target):
    assert convert(HALVES, "f32", target, mode).tolist() == WHOLE[mode]


@pytest.mark.parametrize(("target", "first"), [("f16", 1024), ("bf16", 128)])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("mode", Rounding)
def test_rounding_to_16_bits(mode, sign, target, first):
    """From `first` on, the target's values are the whole numbers."""
    down, up = [0, 0, 0, 0, 1, 1], [0, 1, 1, 1, 1, 2]
    steps = {
        Rounding.NEAREST_EVEN: [0, 0, 0, 1, 1, 2],
        Rounding.NEAREST_AWAY: [0, 0, 1, 1, 1, 2],
        Rounding.FLOOR: down if sign > 0 else up,
        Rounding.CEILING: up if sign > 0 else down,
        Rounding.TRUNCATE: down,
        Rounding.ODD: [0, 1, 1, 1, 1, 1],
    }[mode]
    x = sign * (first + np.array([0, 0.25, 0.5, 0.75, 1, 1.5], np.float32))
    assert (sign * decode(convert(x, "f32", target, mode), target) - first).tolist() == steps


def test_casts_at_the_ends_of_a_type():
    x = np.array([1e9, -1e9, math.inf, -math.inf], np.float32)
    with np.errstate(all="ignore"):
        assert convert(x, "f32", "i8", 0).tolist() == [127, -128, 127, -128]
        assert convert(x, "f32", "f16", 0).tolist() == [math.inf, -math.inf] * 2
        truncated = convert(x, "f32", "f16", Rounding.TRUNCATE)
    assert truncated.tolist() == [65504, -65504, math.inf, -math.inf]


def test_bf16_has_the_bits_of_torch():
    x = torch.randint(-(2**31), 2**31, (100_000,)).int().view(torch.float32)
    got = torch.from_numpy(decode(encode(x.numpy(), "bf16"), "bf16"))
    torch.testing.assert_close(got, x.bfloat16().float(), rtol=0, atol=0, equal_nan=True)


def enter(*arguments, **named):
    with emulate(*arguments, **named):
        pass


def test_an_unknown_target_or_compiler_is_refused_with_the_choices():
    with pytest.raises(ValueError, match=r"target is 'Ascend310P'; accepted: .*Ascend910B3"):
        enter("Ascend310P")
    with pytest.raises(ToolchainError, match=r"compiler is '9.9.0'; accepted: 1.0.0, .* path"):
        enter(compiler="9.9.0")


def test_a_missing_release_gives_the_command_that_installs_it(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    with pytest.raises(ToolchainError, match=r"compiler 1\.1\.0 is not installed; run: ") as caught:
        enter(compiler="1.1.0")
    *pip, folder, wanted = shlex.split(str(caught.value).partition("run: ")[2])
    assert pip == [sys.executable, "-m", "pip", "install", "--no-deps", "--target"]
    assert (folder, wanted) == (str(tmp_path / "share/ascendnpu-ir-1.1.0"), "ascendnpu-ir==1.1.0")


def test_a_compiler_can_be_given_by_its_path(tmp_path):
    path = find_compiler("1.1.0").path
    with emulate(compiler=path):
        assert ascend_attn.devices.of(CPU).target.compiler == "1.1"
        assert Rows("softmax", "bf16", 70, 100).error(CPU) <= 1
    (tmp_path / "text").touch()
    with pytest.raises(ToolchainError, match="cannot be run"):
        enter(compiler=tmp_path / "text")


@pytest.mark.parametrize("op", ["paged_attention", "paged_attention_int8", "mla_attention"])
def test_the_oldest_compiler_refuses_caches_and_names_the_cann_release(op):
    with emulate(compiler="1.0.0"), pytest.raises(RuntimeError, match=r"CANN 9\.0.*CANN 8\.5"):
        Cached(op, "bf16", Size(1, 4, 1, 1, 100, 128)).error(CPU)


def test_check_runs_on_the_emulator(tmp_path, monkeypatch):
    # The second is refused only by this compiler, so the workers must have used it.
    cases = [
        Rows("softmax", "bf16", 70, 100),
        Cached("paged_attention", "bf16", Size(*[1] * 5, 64)),
    ]
    monkeypatch.setattr(workloads.suites()["softmax"], "cases", lambda: cases)
    flags = f"--op softmax --emulate Ascend910B1 --compiler 1.0.0 --output {tmp_path / 'report'}"
    assert cli.main(["check", *flags.split()]) == 1
    text = (tmp_path / "report").read_text()
    assert "the emulator, compiled for Ascend910B1 by compiler 1.0. No NPU is used." in text
    assert re.search(r"70x100 softmax *\| ok", text)
    assert re.search(r"page=128 *\| FAIL.*CANN", text)
    assert "## Speed" not in text


@pytest.mark.parametrize(("release", "left_out"), [("1.0.0", True), ("1.1.0", False)])
def test_check_names_the_ops_that_the_oldest_compiler_lacks_and_does_not_fail_them(
    tmp_path, monkeypatch, release, left_out
):
    cases = {
        "softmax": Rows("softmax", "bf16", 70, 100),
        "paged_attention": Cached("paged_attention", "bf16", Size(*[1] * 5, 64)),
    }
    suites = {op: workloads.suites()[op] for op in cases}
    monkeypatch.setattr(workloads, "suites", lambda: suites)
    for op, case in cases.items():
        monkeypatch.setattr(suites[op], "cases", lambda case=case: [case])
    report = tmp_path / "report"
    assert cli.main(["check", "--emulate", "--compiler", release, "--output", str(report)]) == 0
    text = report.read_text()
    assert re.search(r"70x100 softmax *\| ok", text)
    assert ("later CANN than 8.5, and are not tried: paged_attention\n" in text) == left_out
    assert bool(re.search(r"page=128 *\| ok", text)) != left_out


def test_demo_on_the_emulator_gives_the_errors_of_the_interpreter(capsys):
    def errors(*flags):
        assert cli.main(["demo", "builtin", "--tokens", "64", "--layers", "1", *flags]) == 0
        said = capsys.readouterr().out
        return said, [float(x) for x in re.findall(r"([\d.]+)%", said)]

    said, emulated = errors("--emulate")
    assert "on the emulator, compiled for Ascend910B3" in said
    assert "hand-scheduled" in said
    assert len(emulated) == 10
    scheduled = [emulated.pop(2), emulated.pop(6)]
    assert scheduled == pytest.approx(emulated[1::4], abs=0.05)
    assert emulated == pytest.approx(errors("--both")[1], abs=0.05)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("check --compiler 1.1.0", "--compiler goes with --emulate"),
        ("demo builtin --emulate --compiler 7", "compiler is '7'; accepted"),
        ("compile-check --compiler 7", "compiler is '7'; accepted"),
    ],
)
def test_a_bad_compiler_flag_is_refused(capsys, command, words):
    assert cli.main(command.split()) == 2
    assert words in capsys.readouterr().err


def test_a_config_can_be_for_one_compiler(tmp_path, capsys):
    shape, path = ShapeClass("softmax", "bf16", 4096, "none", "any"), tmp_path / "configs.json"
    config = lookup.shipped().lookup(ascend_target("Ascend910B3", 20, 40, "1.1"), shape)
    own = Entry("ascend", entry_for("ascend", shape, config).selectors, config, compilers=("1.1",))
    store.write(path, [own])
    [entry] = store.read(path)
    targets = [ascend_target("Ascend910B3", 20, 40, release) for release in ("1.0", "1.1", "1.2")]
    assert [entry.matches(target, shape) for target in targets] == [False, True, False]

    command = ["compile-check", "--configs", str(path), "--target", "Ascend910B3", "--compiler"]
    assert cli.main([*command, "1.1.0"]) == 0
    assert cli.main([*command, "1.2.0"]) == 2
    assert "is for these targets, ops, dtypes and compiler" in capsys.readouterr().err

    path.write_text(path.read_text().replace('"1.1"', '"0.9"'))
    with pytest.raises(store.ConfigError, match=r'configs\.json.*"compiler"'):
        store.read(path)


class InThisProcess:
    """Workers that see the test's patches."""

    def call(self, function, trial):
        try:
            return Outcome(function(trial))
        except Refusal as refusal:
            return Outcome(error=str(refusal))

    def map(self, function, items):
        return ((item, self.call(function, item)) for item in items)


@pytest.mark.parametrize("is_miscompiled", [False, True])
def test_tune_drops_a_candidate_that_is_miscompiled(monkeypatch, is_miscompiled):
    if is_miscompiled:
        monkeypatch.setattr(Lowering, "unpipelined", lambda _, options: options)
    offline, lines = trials.Offline("Ascend910B3", find_compiler("1.1.0")), []
    (journal := Journal(f"miscompiled={is_miscompiled}")).discard()
    search = Search(offline, InThisProcess(), journal, lines.append)
    best = search.best({Config(32, 128): 1.0}, [Rows("l2", "bf16", 70, 700, 256)])
    journal.discard()
    assert best == (None if is_miscompiled else Config(32, 128))
    assert bool(re.search("miscompiled: normalize_product, .*: race: ", lines[0])) == is_miscompiled


def test_the_example_in_the_manual_runs():
    page = (ROOT / "docs" / "emulator.md").read_text("utf-8")
    exec(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1], {})


KEYS = """
from ascend_attn.tools.toolchain import check, compiler, parts, standin
from ascend_attn.tools.workloads.attention import Attention, Size

npu = standin.StandInNpu(parts.PARTS["Ascend910B3"])
for features in (("key_mask",), ("causal",)):
    call = Attention("int8_attention", "bf16", Size(1, 2, 1, 300, 333, 128), features)
    print(compiler.source_key(check.record(npu, call)[-1].source))
"""


def test_a_source_has_the_same_key_in_every_process(capsys):
    exec(KEYS, {})
    keys = capsys.readouterr().out.split()
    assert keys == python("-c", KEYS, PYTHONHASHSEED="random").stdout.split()
    assert len(set(keys)) == 2
