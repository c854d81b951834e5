"""The docs' examples run, the tutorial prints what it shows, and links and paths exist."""

import doctest
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from accy.host.extras import EXTRAS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
FENCE = re.compile(r'^```(\w+)(?: title="(.*?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)
MODULES = {"accy": "oracle", "pytest": "pytest"}

needs_nvrtc = pytest.mark.skipif(not EXTRAS["cuda"].installed(), reason="needs the extra 'cuda'")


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
    return re.findall(r"^(?:import|from) (jax|onnx|torch|triton|ray)\b", script(page), re.MULTILINE)


@pytest.mark.parametrize("page", list(map(marked, filter(script, PAGES))))
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    for module in heavy_imports(page):
        pytest.importorskip(module)
    monkeypatch.chdir(tmp_path)
    copy = tmp_path / page.name
    copy.write_text(script(page), encoding="utf-8")
    runpy.run_path(str(copy), run_name="__main__")


@needs_nvrtc
def test_the_test_in_the_readme_passes():
    names = {}
    exec(BLOCK.search(PAGES[0].read_text(encoding="utf-8"))[1], names)
    names["test_twice"]()


@needs_nvrtc
@pytest.mark.extras
def test_the_tutorial_prints_what_it_shows(tmp_path):
    """Follow the page: save each titled block, apply each diff, and run each console block."""
    statuses = []
    tutorial = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
    for language, title, body in FENCE.findall(tutorial):
        if language == "console":
            statuses.append(run_as_shown(body, tmp_path))
        elif language == "diff":
            apply_diff(body, tmp_path / title)
        elif title:
            (tmp_path / title).write_text(body, encoding="utf-8")
    assert statuses == [1, 0, 1, 0]


def apply_diff(diff, path):
    lines, text = diff.splitlines(keepends=True), path.read_text(encoding="utf-8")
    old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
    assert text.count(old) == 1
    path.write_text(text.replace(old, new), encoding="utf-8")


def run_as_shown(console, folder):
    """Run a command, and compare its output with the page's, where `...` stands for any text."""
    command, _, shown = console.partition("\n")
    _, name, *arguments = command.split()
    arguments = [sys.executable, "-m", MODULES[name], *arguments]
    done = subprocess.run(arguments, cwd=folder, capture_output=True, text=True)
    output = done.stdout + done.stderr
    checker = doctest.OutputChecker()
    assert checker.check_output(shown, output, doctest.ELLIPSIS), output
    return done.returncode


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_paths_that_a_page_names_exist(page):
    folders = "|".join(re.escape(path.parent.name) for path in ROOT.glob("*/__init__.py"))
    paths = re.findall(rf"`((?:{folders}|examples|tests)/[\w./]*)`", prose(page))
    missing = {path for path in paths if not (ROOT / path).exists()}
    assert missing <= {"tests/oracle/qualify/answers/"}  # The first saved answers will create it.


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
