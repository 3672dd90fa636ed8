"""The parts of the vLLM adapter that need no vLLM."""

import re
from types import SimpleNamespace

import pytest
import torch

import ascend_attn_vllm
from ascend_attn.integrations.vllm.attention import Batch
from ascend_attn.integrations.vllm.plugin import check_release
from support.process import ROOT, python


@pytest.mark.parametrize("value", ["", "0"])
def test_nothing_is_imported_until_the_user_asks(value):
    code = "import sys, ascend_attn_vllm; ascend_attn_vllm.load(); print(*sys.modules)"
    modules = python("-c", code, VLLM_USE_ASCEND_ATTN=value).stdout.split()
    assert {"ascend_attn", "torch", "triton", "vllm"}.isdisjoint(modules)


def test_a_misspelt_choice_is_refused(monkeypatch):
    monkeypatch.setenv("VLLM_USE_ASCEND_ATTN", "yes")
    with pytest.raises(ValueError, match="VLLM_USE_ASCEND_ATTN is 'yes'; accepted: 0 or 1"):
        ascend_attn_vllm.load()


@pytest.fixture
def installed(tmp_path, monkeypatch):
    def install(package, version):
        folder = tmp_path / f"{package}-{version}.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)

    return install


@pytest.mark.parametrize("version", ["0.34.0", "0.36.0rc1", "1.35.0"])
def test_another_release_is_refused(installed, monkeypatch, version):
    installed("vllm", version)
    monkeypatch.setenv("VLLM_USE_ASCEND_ATTN", "1")
    with pytest.raises(RuntimeError, match=rf"vllm is {re.escape(version)}; .* accepts 0\.35\.x"):
        ascend_attn_vllm.load()


@pytest.mark.parametrize("version", ["0.35.0rc1", "0.35.2", "0.35.0+empty"])
def test_any_build_of_the_release_is_accepted(installed, version):
    installed("vllm", version)
    check_release("vllm")


def test_the_tests_install_the_accepted_release(installed):
    script = (ROOT / "scripts" / "setup-vllm").read_text()
    for package in ("vllm", "vllm-ascend"):
        installed(package.replace("-", "_"), re.search(rf" {package}==(\S+)", script)[1])
        check_release(package)


@pytest.mark.parametrize(
    ("longest", "pages"), [(0, 1), (16, 1), (17, 2), (32, 2), (33, 4), (65, 6), (96, 6)]
)
def test_the_table_is_cut_to_the_longest_request(longest, pages):
    batch = Batch(1, None, None, torch.zeros(3, 6), longest)
    assert batch.used_table(16).shape == (3, pages)


@pytest.mark.parametrize("causal", [False, torch.tensor([True, False])])
def test_a_step_that_is_not_causal_is_refused(causal):
    with pytest.raises(ValueError, match="not causal"):
        Batch.of(SimpleNamespace(causal=causal), 1)
