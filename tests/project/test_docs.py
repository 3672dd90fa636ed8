"""The manual's examples run, and its links lead somewhere."""

import re

import pytest

from support.attention import DEVICE
from support.process import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def with_marks(page):
    downloads = "from_pretrained" in "".join(examples(page))
    return pytest.param(page, id=page.name, marks=[pytest.mark.models] * downloads)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="the examples make CPU tensors")
@pytest.mark.parametrize("page", [with_marks(page) for page in PAGES if examples(page)])
def test_examples(page):
    for optional in ("transformers", "diffusers"):
        if re.search(rf"^(from|import) {optional}\b", "".join(examples(page)), re.MULTILINE):
            pytest.importorskip(optional)
    namespace = {"__name__": "example"}
    for example in examples(page):
        exec(compile(example, str(page), "exec"), namespace)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
