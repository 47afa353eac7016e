import re
from pathlib import Path

import pytest

import packweight as pw

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
INTERFACE = (ROOT / "docs/interface.md").read_text()


def test_the_public_names_are_the_documented_ones():
    first_cells = re.findall(r"^\| (`.*?) \|", INTERFACE, re.MULTILINE)
    assert {name for cell in first_cells for name in re.findall(r"`(\w+)[(`]", cell)} == set(pw.__all__)


def test_the_interface_examples_run(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    exec("\n".join(re.findall(r"```python\n(.*?)```", INTERFACE, re.DOTALL)), {})
    assert capsys.readouterr().out.endswith("modules (the fused step is switched off)\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
