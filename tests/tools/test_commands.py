"""demo, doctor and check."""

import dataclasses
import os
import re

import pytest
import torch
from safetensors.torch import save_file

from ascend_attn.tools import activations, cli, workloads
from ascend_attn.tools.workloads.attention import Attention
from ascend_attn.tools.workloads.base import Size


def errors(text):
    """The printed errors in percent, by row."""
    rows = [[float(x) for x in re.findall(r"([\d.]+)%", line)] for line in text.splitlines()]
    return [row for row in rows if row]


def assert_sound(rows):
    assert all(
        0 < flash <= plain and 0.1 < int8 < 3 and float_pv < 3
        for plain, flash, int8, float_pv in rows
    )


@pytest.mark.models
def test_demo_on_a_model(capsys):
    assert cli.main(["demo", "--tokens", "40", "--layers", "2"]) == 0
    said = capsys.readouterr().out
    assert "SmolLM2" in said
    assert "layer 29" in said
    assert len(errors(said)) == 2
    assert_sound(errors(said))


def test_demo_offline_takes_built_in_tensors_unless_a_model_was_named(capsys, monkeypatch):
    def offline(*_):
        raise OSError("no network")

    monkeypatch.setattr(activations, "from_model", offline)
    assert cli.main(["demo", "--tokens", "64"]) == 0
    said = capsys.readouterr()
    assert "no network" in said.err
    assert len(errors(said.out)) == 5
    assert_sound(errors(said.out))
    assert cli.main(["demo", "some/model"]) == 2


def test_demo_on_a_file(tmp_path, capsys):
    path = tmp_path / "qkv.safetensors"
    save_file({name: torch.randn(1, 2, 30, 64) for name in "qkv"}, path)
    assert cli.main(["demo", str(path), "--causal", "--dtype", "fp16"]) == 0
    said = capsys.readouterr().out
    assert "1x2x30x64 causal" in said
    assert len(errors(said)) == 1


def test_demo_on_heads_too_wide_for_int8_and_values_too_large_for_fp16(tmp_path, capsys):
    path = tmp_path / "qkv.safetensors"
    save_file({name: torch.randn(1, 1, 5, 512) * 1e5 ** (name == "v") for name in "qkv"}, path)
    assert cli.main(["demo", str(path)]) == 0
    assert [len(row) for row in errors(capsys.readouterr().out)] == [2]
    assert cli.main(["demo", str(path), "--dtype", "fp16"]) == 2
    assert "not finite in torch.float16" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        (None, "No such file"),
        ({"query": (1, 1, 4, 8)}, "it holds query; q, k and v are needed"),
        (dict.fromkeys("qkv", (4, 8)), "it needs 4 axes"),
    ],
)
def test_demo_names_what_is_wrong_with_a_file(tmp_path, capsys, tensors, words):
    path = tmp_path / "qkv.safetensors"
    if tensors:
        save_file({name: torch.randn(shape) for name, shape in tensors.items()}, path)
    assert cli.main(["demo", str(path)]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(("name", "exists"), [("qkv.pt", True), ("qkv", True), ("qkv.npz", False)])
def test_demo_says_which_files_it_takes(tmp_path, capsys, monkeypatch, name, exists):
    monkeypatch.setattr(activations, "from_model", lambda *_: pytest.fail("taken for a model"))
    if exists:
        (tmp_path / name).touch()
    assert cli.main(["demo", str(tmp_path / name)]) == 2
    assert re.search(rf"{name}: this type of file .* a \.safetensors file", capsys.readouterr().err)


@pytest.mark.parametrize(
    "command",
    [
        f"demo builtin --tokens {2**63}",
        "check --timeout 3000000",
        "check --jobs 100000",
        "tune --all --timeout 3000000",
        "tune --all --jobs 100000",
        f"tune --shape 1,1,{2**63},64",
    ],
)
def test_a_number_that_is_too_large_is_refused_by_its_flag(capsys, command):
    with pytest.raises(SystemExit, match="2"):
        cli.main(command.split())
    assert re.search(rf"{command.split()[-2]}: \d+ is too large", capsys.readouterr().err)


@dataclasses.dataclass(frozen=True)
class Faulting(Attention):
    def error(self, device):
        os.abort()


def test_check_goes_on_after_a_fault_and_reports_it(tmp_path, monkeypatch, capsys):
    size = Size(1, 1, 1, 5, 9, 64)
    cases = [Faulting("flash_attention", "bf16", size), Attention("flash_attention", "fp16", size)]
    monkeypatch.setattr(workloads.suites()["flash_attention"], "cases", lambda: cases)
    report = tmp_path / "report.md"
    assert cli.main(["check", "--op", "flash_attention", "--output", str(report)]) == 1
    text = report.read_text()
    assert re.search(r"bf16 B1 H1/1 S5x9 D64 *\| FAIL.*the process died", text)
    assert re.search(r"fp16 B1 H1/1 S5x9 D64 *\| ok", text)
    assert re.search(r"D128 causal *\| ok.*(SDPA|npu_fusion_attention)", text)
    assert "torch: 2." in text
    assert "1 failed" in capsys.readouterr().out
