"""The Python examples in the README and the docs run, top to bottom on each page."""

import re
import runpy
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
