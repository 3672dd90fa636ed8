"""Reading the release of the user's compiler."""

import importlib.metadata

import pytest

from ascend_attn.devices import releases
from ascend_attn.devices.ascend import ascend_target
from ascend_attn.tools.toolchain.install import find_compiler
from support.vendor import PRINTED, fake_compiler


@pytest.mark.parametrize(
    ("release", "printed"),
    [
        *((release, PRINTED[release]) for release in releases.RELEASES),
        ("1.2", PRINTED["2.1"]),
        ("1.1", "bishengir-compile 1.1.3-rc1"),
        ("1.2", "bishengir-compile 1.10.0"),
        ("1.2", "bishengir-compile 2.0.0"),
    ],
)
def test_the_release_is_read_from_the_compiler(release, printed, tmp_path):
    assert releases.compiler_release(fake_compiler(tmp_path, printed)) == release


@pytest.mark.ascend
def test_the_installed_compiler_has_the_release_of_its_wheel():
    wheel = importlib.metadata.version("ascendnpu-ir")
    assert wheel.startswith(releases.compiler_release(find_compiler().path))


def test_a_compiler_that_is_missing_or_names_no_release_is_an_error(tmp_path):
    with pytest.raises(RuntimeError, match=r"cannot be run.*set_env\.sh"):
        releases.compiler_release(tmp_path / "npuc")
    with pytest.raises(RuntimeError, match=r"names no release.*libstdc"):
        releases.compiler_release(fake_compiler(tmp_path, "libstdc++.so.6: not found"))


def test_a_target_takes_only_a_known_release():
    with pytest.raises(ValueError, match=r"'1\.2\.0'; accepted: 1\.0, 1\.1, 1\.2"):
        ascend_target("Ascend910B3", 20, 40, "1.2.0")
