"""What `accy check` finds in files and folders, and which scripts it runs."""

import sys
from pathlib import Path

import pytest

import accy
import reports
from oracle.discovery import sources
from tests.reports.samples import flushed, report

NEGATE = "import accy\nmake = lambda n: accy.trace(lambda x: -x, accy.spec('i8', n=n))\n"
PROGRAM = f"{NEGATE}p = make(2)\n"
HARM = "\nopen('results.txt', 'w').close()\n"


def save(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())


def find(*paths):
    sources.contents.cache_clear()
    found = sources.find(paths)
    return [str(source) for source in found.sources], "\n".join(found.notes)


def test_folders_with_a_report_in_them_are_searched_but_for_its_cases(run):
    reports.write(report(flushed()), "m/once-out")
    case = f"m/once-out/cases/{flushed().signature}"
    files = ["m/once-out/a.py", f"{case}/mine.py", "m/theirs/b.py"]
    save({**dict.fromkeys(files, PROGRAM), "m/theirs/report.json": "{}"})
    names, notes = find("m")
    assert names == [f"{file}::p" for file in files]
    assert "the saved cases in m/once-out/cases were not checked" in notes


def test_links_are_followed_once_and_cycles_end(run):
    save({"m/z/a.py": PROGRAM, "elsewhere/b.py": PROGRAM})
    links = {"m/alias": "z", "m/out": "../elsewhere", "elsewhere/back": "../m", "m/up": ".."}
    for link, target in {**links, "m/loop": "loop", "m/z/self": "."}.items():
        Path(link).symlink_to(target)
    names, notes = find("m")
    assert names == ["m/z/a.py::p", "m/out/b.py::p"]
    assert "m/up was not searched" in notes
    assert "m/loop is a broken link" in notes


def test_a_broken_link_to_a_source_file_leaves_the_run_incomplete(run):
    Path("gone.py").symlink_to("nowhere.py")
    result = run("check", ".", "--on", "interp", "--cases", 1, inline=True)
    assert (result.status, list(result.report["unjudged"])) == (3, ["gone.py"])


def test_whatever_is_passed_over_is_named(run):
    skipped = ["m/.old/a.py", "m/.b.py", "m/env/pyvenv.cfg", "m/env/c.py", "m/k.cu"]
    save(dict.fromkeys(["m/a.py", *skipped], PROGRAM))
    names, notes = find("m")
    assert names == ["m/a.py::p"]
    named = {line.split()[0] for line in notes.splitlines()}
    assert named == {"m/.old", "m/.b.py", "m/env", "m/k.cu"}


NESTED = f"""{NEGATE}
import types
many = [make(1), (make(2), {{"a b": make(3), (4, "x"): make(4), object(): make(5)}})]
many.append(many)
first = many[0]
options = types.SimpleNamespace(p=make(6))
class Suite:
    members = [make(7)]
"""


def test_programs_in_containers_are_found_and_each_can_be_named(run):
    save({"n.py": NESTED})
    inner = ["many[1][1]['a b']", "many[1][1][(4, 'x')]", "many[1][1][#2]"]
    expected = ["first", "options.p", "many[1][0]", "Suite.members[0]", *inner]
    assert find("n.py")[0] == [f"n.py::{name}" for name in expected]
    for name in expected:
        assert find(f"n.py::{name}")[0] == [f"n.py::{name}"]
    assert find("n.py::many[1][1][a b]")[0] == [f"n.py::{inner[0]}"]
    assert len(find("n.py::many")[0]) == 5
    result = run("check", "n.py", "--on", "interp", "--cases", 1, "-j", 1)
    assert (result.status, result.report["executors"]["interp"]["passed"]) == (0, 7)


def test_programs_are_found_in_other_containers_and_in_objects_of_a_neighbours_class(run):
    records = "import dataclasses\n@dataclasses.dataclass(slots=True)\nclass Row:\n    p: object"
    script = f"""{NEGATE}
import collections, numpy, table_rows
rows = [table_rows.Row(make(1))]
values = {{"a": make(2)}}.values()
chain = collections.ChainMap({{"b": make(3)}})
grid = numpy.array([None, make(4)])
"""
    save({"table_rows.py": records, "n.py": script})
    expected = ["values[0]", "chain['b']", "grid.flat[1]", "rows[0].p"]
    assert find("n.py")[0] == [f"n.py::{name}" for name in expected]


@pytest.mark.parametrize("path", ["g.py", "."])
def test_iterators_that_may_hold_programs_are_named(run, path):
    lines = "lazy = (make(n) for n in (3, 4))", "more = [map(make, [5])]", "used = (n for n in ())"
    save({"g.py": PROGRAM + "\n".join([*lines, "list(used)"])})
    named = [line.split()[0] for line in find(path)[1].splitlines()]
    assert named == ["g.py::lazy", "g.py::more[0]"]


def test_a_set_of_programs_is_refused(run):
    save({"s.py": f"{PROGRAM}more = {{make(3)}}"})
    with pytest.raises(accy.AccyError, match="more is a set"):
        find("s.py")


@pytest.mark.parametrize(
    "files",
    [
        {"m/job.py": "# import accy\ntext = 'import accy'"},
        {"m/job.py": "print 'accy, in Python 2'"},
        {"m/job.py": "import accy_like_name"},
        {"m/job.py": "from . import accy"},
        {"m/job.py": "import reports"},
        {"m/sub/job.py": "import oracle", "m/oracle.py": ""},
    ],
    ids=str,
)
def test_a_script_in_a_folder_is_not_run_unless_it_imports_accy(run, files):
    save({"m/a.py": PROGRAM, "results.txt": "mine"} | {k: v + HARM for k, v in files.items()})
    names, notes = find("m")
    assert (names, Path("results.txt").read_text()) == (["m/a.py::p"], "mine")
    assert "job.py was not run: it does not import accy" in notes


@pytest.mark.parametrize(
    "text",
    [
        PROGRAM.replace("import accy", "import os, accy.kernel"),
        PROGRAM.replace("import accy", "import pytest; accy = pytest.importorskip('accy')"),
        PROGRAM.replace("\n", "\r\n").encode("utf-8-sig"),
        f"# coding: latin-1\n# é\n{PROGRAM}".encode("latin-1"),
    ],
)
def test_any_way_of_importing_accy_counts(run, text):
    save({"m/a.py": text})
    assert find("m")[0] == ["m/a.py::p"]


@pytest.mark.parametrize("text", [f"{PROGRAM}def (", PROGRAM.encode("utf-16")])
def test_a_broken_script_that_imports_accy_is_an_error(run, text):
    save({"m/a.py": PROGRAM, "m/b.py": text})
    assert run("check", "m").status == 2


def test_a_script_that_reaches_accy_through_a_neighbour_is_told_what_to_do(run, monkeypatch):
    monkeypatch.delitem(sys.modules, "negating", raising=False)
    save({"m/negating.py": PROGRAM, "m/uses.py": "import negating\nq = negating.make(3)"})
    assert "m/uses.py was not run: it imports accy only through negating" in find("m")[1]
    assert find("m/uses.py")[0] == ["m/uses.py::q"]


@pytest.mark.parametrize(
    "files",
    [
        {"m/a.py": "import reports", "m/reports.py": ""},
        {"m/a.py": "from oracle import check", "m/oracle/__init__.py": ""},
        {"m/a.py": "import aid", "m/aid.py": "def f(): import properties", "m/properties.py": ""},
    ],
    ids=["module", "package", "indirect"],
)
def test_a_script_never_gets_our_package_in_place_of_its_neighbour(run, files):
    save(files | {"m/a.py": PROGRAM + files["m/a.py"]})
    result = run("check", "m/a.py")
    (line,) = result.err.splitlines()
    assert (result.status, "hides accy's package" in line) == (2, True)


def test_a_neighbour_that_the_script_does_not_import_hides_nothing_from_a_worker(run):
    save({"m/a.py": PROGRAM, "m/reports.py": "1 / 0", "m/properties/data.csv": ""})
    assert run("check", "m", "--on", "interp", "--cases", 1, "-j", 1).status == 0
