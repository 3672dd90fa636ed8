"""The package as users get it, away from the checkout."""

import pytest

from support.process import ROOT, python

pytestmark = pytest.mark.slow
OFFLINE = ("--quiet", "--no-deps", "--no-build-isolation")
WHERE = """
from ascend_attn.config import lookup
print(lookup.shipped_folder(), len(lookup.shipped().entries))
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_and_finds_its_configs(tmp_path, source):
    pytest.importorskip("hatchling")
    if source == "wheel":
        python("-m", "pip", "wheel", *OFFLINE, "--wheel-dir", tmp_path, ROOT)
        [requirement] = tmp_path.glob("*.whl")
    else:
        requirement = f"git+{ROOT.as_uri()}"
    site = tmp_path / "site"
    python("-m", "pip", "install", *OFFLINE, "--target", site, requirement)

    away = {
        "cwd": tmp_path,
        "PYTHONPATH": str(site),
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(tmp_path),
    }
    folder, entries = python("-c", WHERE, **away).stdout.split()
    assert folder == str(site / "ascend_attn" / "configs")
    assert int(entries) > 100
    assert "Gaussian" in python(site / "bin" / "ascend-attn", "demo", "--tokens", 64, **away).stdout
