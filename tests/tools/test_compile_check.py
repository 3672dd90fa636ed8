"""Each thing that the compile check reads fails on a kernel built to fail it."""

import gc
import json
import shutil
import weakref

import pytest
import torch
import triton.language as tl

import ascend_attn
from ascend_attn.config import lookup, store
from ascend_attn.config.shapes import Config, ShapeClass
from ascend_attn.config.store import Entry
from ascend_attn.tiles.records import kernel
from ascend_attn.tools import cli
from ascend_attn.tools.toolchain import check, compiler, mlir
from ascend_attn.tools.toolchain.install import find_compiler
from ascend_attn.tools.toolchain.listing import Values
from ascend_attn.tools.toolchain.parts import CHECKED_PARTS, PARTS
from ascend_attn.tools.toolchain.standin import StandInNpu
from ascend_attn.tools.workloads.attention import Attention
from ascend_attn.tools.workloads.base import Floor, Size
from support.configs import entry_for

pytestmark = pytest.mark.ascend
B3 = PARTS["Ascend910B3"]
CAUSAL = ShapeClass("flash_attention", "bf16", 128, "causal", "long")


@kernel
def sample(x_ptr, index_ptr, y_ptr, tasks: tl.int32, SIZE: tl.constexpr, FAULT: tl.constexpr):
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        lanes = task * SIZE + tl.arange(0, SIZE)
        x = tl.load(x_ptr + (tl.load(index_ptr + lanes) if FAULT == "gather" else lanes))
        if FAULT == "search":
            largest = 0
            for other in range(tasks):
                largest = tl.maximum(largest, tl.load(index_ptr + other))
            x += largest
        if FAULT == "front end":
            x = x + tl.full([3], 0.0, tl.float32)
        tl.store(y_ptr + lanes, tl.exp(x) * 3.0)


def compiled_sample(size=1024, fault=None):
    npu, x = StandInNpu(B3), torch.empty(8)
    npu.bind(sample, "vector", {}, tasks=99, SIZE=size, FAULT=fault)(x=x, index=x.int(), y=x)
    return check.compile_launches([(npu.launches[0], None)], find_compiler())[0]


def compiled_flash(config=None, features=("causal",), len_k=2125, dim=128):
    table = config and lookup.Table([Entry("ascend", {}, config)])
    call = Attention("flash_attention", "bf16", Size(1, 1, 1, 256, len_k, dim), features)
    launch = check.record(StandInNpu(B3), call, table)[0]
    return check.compile_launches([(launch, call)], find_compiler())[0]


def test_a_plain_vector_kernel_is_counted_exactly():
    checked = compiled_sample()
    assert checked.faults(Floor(True, True, True)) == []
    work = checked.report.listing.per_task
    assert (work.vector_ops, work.vector_bytes) == (2 * 1024, 2 * 4096)
    assert 4096 <= checked.report.ub_bytes < compiled_sample(4096).report.ub_bytes <= 192 * 1024


def test_overflow():
    report = compiled_sample(2**16).report
    assert not report.fits
    assert "ub overflow" in report.error
    assert report.ub_bytes > 192 * 1024


def test_a_failure_that_is_no_overflow():
    assert "front end" in compiled_sample(fault="front end").faults()[0]


def test_lost_multi_buffering():
    assert compiled_sample(2**15).faults(Floor(multibuffered=True)) == [
        "multi-buffering was dropped"
    ]


def test_a_scalar_loop():
    assert compiled_sample(fault="gather").faults() == ["a scalar loop over a tile"]


def test_a_single_scalar_load_is_no_scalar_loop():
    assert compiled_flash(features=("alibi", "sinks")).report.listing.scalar_loops == 0


def test_a_search_through_global_memory_is_no_scalar_loop():
    assert compiled_sample(fault="search").report.listing.scalar_loops == 0


def test_an_idle_vector_core():
    config = Config(32, 64, options=(("enable_auto_bind_sub_block", False),))
    assert compiled_flash(config).faults(Floor(both_vector_cores=True)) == ["one vector core idles"]


def test_lost_pipelining():
    config = Config(32, 64, options=(("set_workspace_multibuffer", 1),))
    assert compiled_flash(config).faults(Floor(pipelined=True)) == [
        "cube and vector work do not overlap"
    ]


def test_small_tiles():
    assert compiled_flash(Config(64, 128)).faults() == ["tiles under 128x128"]


def test_extra_passes_over_the_scores_are_counted():
    plain = compiled_flash(Config(64, 128)).vector_ops_per_score
    assert compiled_flash(Config(64, 128), ("causal", "key_mask")).vector_ops_per_score == plain + 1


@pytest.mark.parametrize(
    ("features", "most"),
    [((), 7), (("causal", "bottom_right"), 7), (("fast",), 5.5)],
)
def test_flash_at_head_size_128_meets_its_target(features, most):
    checked = compiled_flash(None, features)
    assert checked.faults() == []
    assert 2 < checked.vector_ops_per_score <= most


@pytest.mark.parametrize("len_k", [77, 333])
def test_no_masked_load_of_k_or_v_feeds_a_dot(len_k):
    """The compiler would shrink that dot, and the columns past the tail would be stale.

    It may shrink the first dot to the valid rows of Q, since no other row is stored.
    """
    module = mlir.parse(compiled_flash(len_k=len_k).report.module)
    cube = Values(mlir.device_functions(module)["AIC"])

    def calls(name):
        return [op for op in cube.function.walk() if (op.word("callee") or "").startswith(name)]

    [scores, result] = calls("mma_tile")
    assert len(calls("set_l1")) <= 1  # It clears a masked tile, which here is Q's.
    assert all(map(cube.constant, [*scores.operands[4:6], *result.operands[3:6]]))


def test_results_are_cached_and_a_damaged_cache_is_redone(tmp_path, monkeypatch):
    monkeypatch.setenv("ASCEND_ATTN_CACHE", str(tmp_path))
    report = compiled_sample().report
    paths = list(tmp_path.glob("*/*"))
    assert len(paths) == 2  # The compiler's input and its output.
    for path in paths:
        path.write_text("{")
    assert compiled_sample().report == report
    real, false = compiler._compile, find_compiler()._replace(path=shutil.which("false"))
    monkeypatch.setattr(
        compiler, "_compile", lambda ir, flags, _, *rest: real(ir, flags, false, *rest)
    )
    assert compiled_sample().report == report
    assert compiled_sample(512).report.error == "bishengir-compile ended with status 1"


def check_file(path, config, *flags):
    store.write(path, [entry_for("ascend", CAUSAL, config)])
    return cli.main(["compile-check", "--configs", str(path), *flags])


def test_the_command_takes_every_checked_part_and_only_the_dtypes_that_it_is_given(capsys):
    assert cli.main(["compile-check", "--op", "gather_keys", "--dtype", "fp16", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert {(row["target"], row["dtype"]) for row in rows} == {(x, "fp16") for x in CHECKED_PARTS}


def test_the_command_leaves_out_the_ops_that_the_oldest_compiler_cannot_serve(capsys):
    flags = "--target Ascend910B3 --compiler 1.0.0 --dtype bf16 --json --op"
    command = "compile-check", *flags.split()
    unserved = "paged_attention", "gather_keys", "mla_attention_scheduled"
    assert cli.main([*command, *unserved]) == 2
    assert "compiler 1.0 serves none of these ops" in capsys.readouterr().err
    assert cli.main([*command, *unserved, "add_stand_ins"]) == 0
    assert {row["op"] for row in json.loads(capsys.readouterr().out)} == {"add_stand_ins"}


def test_the_command_prints_json(tmp_path, capsys):
    flags = "--target", "Ascend910B3", "--json"
    assert check_file(tmp_path / "good.json", Config(128, 256), *flags) == 0
    expected = {
        "kernel": "flash_forward",
        "op": "flash_attention",
        "dtype": "bf16",
        "head_dim": 128,
        "causal": True,
        "block_m": 128,
        "block_n": 256,
        "fits": True,
        "vector_cores": 2,
        "pipelined": True,
        "scalar_loops": 0,
    }
    row = json.loads(capsys.readouterr().out)[0]
    assert row.items() >= expected.items()
    assert 0 < row["ub_bytes"] <= 192 * 1024 and row["vector_ops_per_score"] > 2


def test_the_command_fails_on_a_config_that_overflows(tmp_path, capsys):
    assert check_file(tmp_path / "bad.json", Config(256, 128), "--target", "Ascend910B3") == 1
    said = capsys.readouterr()
    assert "| flash_forward" in said.out
    assert "FAILED Ascend910B3 flash_forward" in said.err
    assert "ub overflow" in said.err


def test_the_command_never_passes_a_fallback_off_as_the_config(tmp_path, capsys):
    path, typo = tmp_path / "typo.json", Config(128, 512, options=(("multibufer", True),))
    good = entry_for("ascend", CAUSAL, Config(128, 256))
    store.write(path, [entry_for("ascend", CAUSAL._replace(mask="none"), typo), good])
    flags = "--target", "Ascend910B3", "--json"
    assert cli.main(["compile-check", "--configs", str(path), *flags]) == 1
    said = capsys.readouterr()
    assert "multibufer" in said.err
    assert {row["mask"] for row in json.loads(said.out)} == {"causal"}


def test_the_command_gives_the_compilers_reason_for_refusing_a_value(tmp_path, capsys):
    config = Config(128, 256, options=(("tile_mix_vector_loop", "abc"),))
    assert check_file(tmp_path / "value.json", config, "--target", "Ascend910B3") == 1
    assert "'abc'" in capsys.readouterr().err


def test_the_command_names_the_variable_that_turns_compiling_off(monkeypatch, capsys):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert cli.main(["compile-check", "--op", "softmax"]) == 2
    assert "TRITON_INTERPRET" in capsys.readouterr().err


def test_a_crash_of_the_compiler_is_tried_again_and_never_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("ASCEND_ATTN_CACHE", str(tmp_path))
    crashes, real = (
        [compiler.Report("bishengir-compile ended with status -11")] * 4,
        compiler._compile,
    )
    monkeypatch.setattr(compiler, "_compile", lambda *a: crashes.pop() if crashes else real(*a))
    assert not compiled_sample().report.fits
    assert compiled_sample().report.fits


@kernel
def many_offsets(x_ptr, at: tl.int32, LEAD: tl.constexpr):
    for _ in tl.static_range(LEAD):
        at *= at
    offset = at.to(tl.int64)
    for _ in tl.static_range(300):
        at *= at
        offset *= at.to(tl.int64)
    tl.store(x_ptr + offset + tl.arange(0, 8), 1.0)


def test_a_large_kernel_does_not_crash_the_lowering():
    """In one of these, the table of offsets grows just as it is given a widened integer."""
    npu = StandInNpu(B3)
    for lead in range(3):
        npu.bind(many_offsets, "vector", {}, at=1, LEAD=lead)(x=torch.empty(8))
    assert all("func.func" in compiler.lower(x.source) for x in npu.launches)


def test_a_stand_in_keeps_no_tensor_once_it_is_dropped():
    q = torch.empty(1, 1, 64, 64, dtype=torch.float16)
    with StandInNpu(B3).active():
        ascend_attn.flash_attention(q, q, q)
    held = weakref.ref(q)
    del q
    gc.collect()
    assert held() is None
