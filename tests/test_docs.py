"""The Python examples in the README and the docs run, top to bottom, and the links hold."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def script(page):
    """The page's examples, each on the line that it has in the page."""
    text, lines = page.read_text(encoding="utf-8"), []
    for block in BLOCK.finditer(text):
        lines += [""] * (text.count("\n", 0, block.start(1)) - len(lines))
        lines += block[1].splitlines()
    return "\n".join(lines)


def marked(page):
    return pytest.param(page, id=page.name, marks=[pytest.mark.extras] * bool(heavy_imports(page)))


def heavy_imports(page):
    return re.findall(r"^(?:import|from) (jax|torch|triton|ray)\b", script(page), re.MULTILINE)


@pytest.mark.parametrize("page", list(map(marked, filter(script, PAGES))))
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    for module in heavy_imports(page):
        pytest.importorskip(module)
    monkeypatch.chdir(tmp_path)
    copy = tmp_path / page.name
    copy.write_text(script(page), encoding="utf-8")
    runpy.run_path(str(copy), run_name="__main__")


@pytest.mark.extras
def test_the_finding_in_the_readme_is_real(tmp_path):
    if pytest.importorskip("jaxlib").__version__ != "0.10.2":
        pytest.skip("the README shows a fault of jaxlib 0.10.2")
    readme = PAGES[0].read_text(encoding="utf-8")
    command, headline, *rest = re.search(r"^\$ accy (.*?)```", readme, re.M | re.S)[1].splitlines()
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    arguments = [sys.executable, "-m", "oracle", *command.split()]
    done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert {headline, rest[-1]} <= set(done.stdout.splitlines())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
