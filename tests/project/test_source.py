"""Rules that can be read off the source."""

import ast

import pytest

from support.process import ROOT

PACKAGE = ROOT / "kernels" / "ascend_attn"
KERNEL_FILES = sorted([*PACKAGE.glob("kernels/*.py"), *PACKAGE.glob("tiles/*.py")])
# Each part may import only from those before it.
LAYERS = [
    "tiles",
    "kernels",
    "devices",
    "tuning",
    "launchers",
    "ops",
    "api",
    "distributed",
    "compat",
    "integrations",
    "cache",
    "timing",
    "isolation",
    "reference",
    "activations",
    "workloads",
    "toolchain",
    "autotune",
    "cli",
]


def broken_rules(source):
    for node in ast.walk(ast.parse(source)):
        name = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
        if name == "tl.load":
            given = {
                *("pointer", "mask", "other")[: len(node.args)],
                *(k.arg for k in node.keywords),
            }
            if "mask" in given and "other" not in given:
                yield f"line {node.lineno}: a masked load without `other`"
        elif name.startswith(("tl.atomic_", "tl.rand")):
            yield f"line {node.lineno}: {name}"


@pytest.mark.parametrize("path", KERNEL_FILES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_kernels_avoid_what_ascend_gets_wrong(path):
    assert list(broken_rules(path.read_text("utf-8"))) == []


def test_that_check_can_fail():
    assert len(list(broken_rules("tl.load(p, m); tl.load(p, mask=m); tl.atomic_add(p, 1)"))) == 3


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "ascend_attn":
            for alias in node.names:
                part = f"{node.module}.{alias.name}".split(".")[1]
                yield part if part in LAYERS else "api"


def test_imports_point_one_way():
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        if not own.startswith("__"):
            later = [p for p in imported_parts(path) if LAYERS.index(p) > LAYERS.index(own)]
            assert later == [], path
