"""The manual's examples run, and its links lead somewhere."""

import re

import pytest

import ascend_attn
from support.process import ROOT

README = ROOT / "README.md"
MANUAL = sorted((ROOT / "docs").glob("*.md"))


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def with_marks(page):
    downloads = "from_pretrained" in "".join(examples(page))
    compiles = "ascend_attn.testing" in "".join(examples(page))
    marks = [pytest.mark.models] * downloads + [pytest.mark.ascend] * compiles
    return pytest.param(page, id=page.name, marks=marks)


@pytest.mark.cpu  # The examples make CPU tensors.
@pytest.mark.parametrize("page", [with_marks(page) for page in [README, *MANUAL] if examples(page)])
def test_examples(page, tmp_path, monkeypatch):
    for optional in ("transformers", "diffusers"):
        if re.search(rf"^(from|import) {optional}\b", "".join(examples(page)), re.MULTILINE):
            pytest.importorskip(optional)
    if ".draw(" in "".join(examples(page)):
        pytest.importorskip("matplotlib")
        monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for number, example in enumerate(examples(page)):
        file = tmp_path / f"example_{number}.py"  # Triton reads a kernel's source from its file.
        file.write_text(example, "utf-8")
        exec(compile(example, file, "exec"), namespace)


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*sorted(ROOT.glob("*.md")), *MANUAL], ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = README.read_text("utf-8")
    assert [page.name for page in MANUAL if f"docs/{page.name}" not in readme] == []


def language_free(section):
    """What a translation of this section leaves as it is."""
    blocks = re.findall(r"(?ms)^```.*?^```", section)
    text = re.sub(r"(?ms)^```.*?^```", "", section)
    return {
        "code": [re.sub(r"(?m)#.*", "", block) for block in blocks],
        "names": re.findall(r"`[^`]+`", text),
        "links": re.findall(r"\]\((?!README)([^)]*)\)", text),
        "figures": re.findall(r"\d+(?:[.,]\d+)*", text),
        "rows": re.findall(r"(?m)^[-|] ", text),
    }


def test_the_readmes_say_the_same():
    english, chinese = (
        [language_free(section) for section in page.read_text("utf-8").split("\n## ")]
        for page in (README, ROOT / "README.zh-CN.md")
    )
    assert english == chinese


def decimals(page, heading):
    section = re.search(rf"(?ms)^## {heading}\n(.*?)^## ", prose(page))[1]
    return set(re.findall(r"\d+\.\d+", section))


def test_the_readmes_times_are_those_of_the_figures():
    times = decimals(README, "Speed on Ascend")
    figures = ROOT / "docs" / "figures.md"
    known = decimals(figures, "Modelled Ascend speed") | decimals(figures, "Published by others")
    assert times and times <= known


def test_the_changelog_starts_with_this_version():
    assert re.findall(r"(?m)^## (.*)", prose(ROOT / "CHANGELOG.md"))[0] == ascend_attn.__version__


def test_the_walk_through_quotes_the_whole_flash_kernel():
    page = (ROOT / "docs" / "kernels.md").read_text("utf-8")
    quoted = "".join(re.findall(r"(?ms)^```text\n(.*?)^```", page))
    source = (ROOT / "kernels" / "ascend_attn" / "kernels" / "flash.py").read_text("utf-8")
    kernel = re.sub(r'(?s)""".*?"""', "", source[source.index("@kernel") :])
    assert quoted.split() == kernel.split()
