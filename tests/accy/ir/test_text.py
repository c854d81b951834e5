"""The printer, the parser and fingerprints."""

import os
import subprocess
import sys

import numpy as np
import pytest

import accy
from accy import limits
from accy.ir import FORMATS
from properties import values
from properties.generation import generate
from properties.kernels import kernel_cases
from properties.programs import programs
from tests.accy.kernel.running import refused

TEXT = """accy 1 kernel
name = "fill"
math = ()
params = ("x", "n")
grid = None
block = (4, 1, 1)
region(%x: global<f32>, %n: u32) {
  %i: u32 = thread_id(axis="x")
  %p: i1 = lt(%i, %n)
  %v: f32 = if(%p)  @"fill.py":7
    region() {
      %a: f32 = constant(value=f32(0.1))
      yield(%a)
    }
    region() {
      %b: f32 = constant(value=f32(-inf))
      yield(%b)
    }
  store(%x, %i, %v)  @"fill.py":9
  yield()
}
"""


def generated(count):
    kernels = [case.function.kernel for case in generate(kernel_cases, count // 4, "text")]
    return [*generate(programs, count, "text"), *kernels]


def test_generated_functions_survive_printing_and_parsing():
    for function in generated(60):
        again = accy.parse(str(function))
        assert str(again) == str(function)
        assert again.fingerprint == function.fingerprint


@pytest.mark.parametrize("format", FORMATS.values(), ids=str)
def test_constants_keep_every_bit_as_text(format):
    data = np.concatenate(
        [values.edges(format), values.mixed(np.random.default_rng(0), format, 99)]
    )
    parts = [data, *np.array_split(data, 10), data[:0]]
    builder = accy.Builder()
    program = accy.parse(str(builder.finish([builder.constant(part) for part in parts])))
    found = [op.attrs["value"].array.tobytes() for op in program.body.ops]
    assert found == [part.tobytes() for part in parts]


def test_names_axes_and_nesting_survive():
    def function(params):
        return {'a "b"\n': [params["wé"].sum("ряд")], 3: None}

    program = accy.trace(function, {"wé": accy.spec(accy.f32, {"ряд": 2, "x y": 3})}, math="fast")
    again = accy.parse(str(program))
    for field in ("name", "math", "inputs", "outputs", "arguments", "results"):
        assert getattr(again, field) == getattr(program, field)


def test_fingerprints_are_the_same_in_another_process():
    script = "from tests.accy.ir.test_text import *; print(*(f.fingerprint for f in generated(8)))"
    environment = {**os.environ, "PYTHONHASHSEED": "7", "PYTHONPATH": os.pathsep.join(sys.path)}
    found = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert found.split() == [function.fingerprint for function in generated(8)]


def test_a_fingerprint_ignores_lines_and_value_names_but_no_constant():
    kernel = accy.parse(TEXT)
    assert accy.parse(TEXT.replace(":7", ":8").replace("%v", "%w")) == kernel
    assert accy.parse(TEXT.replace("0.1", "0.2")) != kernel


@pytest.mark.parametrize(
    "save",
    [
        lambda text: "\N{BYTE ORDER MARK}" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("  ", "\t").rstrip(),
        lambda text: "\n# a note\n" + text.replace("\n", "  # why\n\n"),
        lambda text: text.replace("\n", " \t\n \n"),
        lambda text: text.replace("\n", "# why\r"),
    ],
    ids=["bom", "crlf", "tabs", "comments", "blanks", "cr"],
)
def test_a_file_as_people_save_it_reads_the_same(tmp_path, save):
    path = tmp_path / "fill.accy"
    path.write_bytes(save(TEXT).encode())
    assert accy.load(path) == accy.parse(TEXT)


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    (tmp_path / "wide.accy").write_text(TEXT, encoding="utf-16")
    (tmp_path / "latin.accy").write_text(TEXT.replace('"n"', '"é"'), encoding="latin-1")
    for name, why in {"wide": "UTF-8", "latin": "line 4", "missing": "No such file"}.items():
        with refused("bad_file", f"{name}.accy.*{why}"):
            accy.load(tmp_path / f"{name}.accy")


@pytest.mark.parametrize(
    ("old", "new", "kind", "message"),
    [
        ("accy 1", "accy 2", "bad_version", ":1:6: .*format 2"),
        ("1 kernel", "1 kernal", "syntax", ":1:8: kernal"),
        ("lt(", "less(", "unknown_op", ":9:12: .*less"),
        ("lt(%i, %n)", "lt(%i, %m)", "bad_ssa", ":9:19: %m is not defined"),
        ("%p: i1", "%i: i1", "bad_ssa", ":9:3: %i is defined twice"),
        ("%p: i1", "%p: u8", "bad_type", ":9:12: lt"),
        ("%n: u32", "%n: i32", "format_mismatch", ":9:12: lt"),
        ("%n: u32", "%n: u33", "unsupported_dtype", ":7:29: .*u33"),
        ("%n: u32", "%n: u32[-1]", "bad_shape", ":7:35: "),
        ("      yield(%a)\n", "", "missing_yield", ":13:5: .*no yield"),
        ("yield(%b)", "yield()", "missing_yield", ":10:13: if: the second branch"),
        ("%i, %v)", "%i, %a)", "escaped_value", ":19:17: %a is used outside its region"),
        ("yield(%b)", "yield(%a)", "escaped_value", ":17:13: %a"),
        ("yield(%b)", "yield(%v)", "escaped_value", ":17:13: %v"),
        ('axis="x"', 'axis="w"', "bad_attribute", ":8:13: thread_id"),
        ("0.1", "1e99", "bad_number", ":12:36: "),
        ("0.1", "1e999", "bad_number", ":12:36: 1e999"),
        ("f32(0.1)", "f32(1, 2)", "constant_size", ":12:17: "),
        ("f32(0.1)", 'f32("A")', "syntax", ":12:36: .*base64"),
        ('"x", "n"', '"x"', "bad_arity", ":1:1: .*needs a name"),
        ('"fill"', '"fill', "syntax", ":2:8: .*not closed"),
        ('"fill"', r'"C:\Users"', "syntax", ":2:11: .*backslash"),
        ('py":9', 'py":-9', "syntax", ":19:33: .*line -9"),
        ("grid = None\n", "", "syntax", ":1:1: .*no grid"),
        ("grid = None", "grid = None gird = 1", "syntax", ":5:13: .*gird"),
        ("(4, 1, 1)", "(0, 1, 1)", "bad_launch", ":6:1: block"),
        ("(4, 1, 1)", "(4.0, 1, 1)", "syntax", ":6:10: .*integer"),
        ("  yield()\n}", "  yield()", "syntax", ":21:1: .*end of the text"),
        ("math = ()", "math = " + "(" * 1000, "limit", ":3:72: .*nesting"),
    ],
    ids=lambda text: text[:20],
)
def test_damaged_text_is_refused_with_its_place_and_the_rule(old, new, kind, message):
    with refused(kind, f"^my/fill.accy{message}"):
        accy.parse(TEXT.replace(old, new), file="my/fill.accy")


def test_a_graphs_region_sees_only_its_parameters():
    def doubled(x):
        return accy.scan(lambda carry: carry + carry, x, length=2)

    text = str(accy.trace(doubled, accy.spec(accy.f32)))
    with refused("escaped_value", "%0 is used outside"):
        accy.parse(text.replace("add(%2", "add(%0"))


def test_ports_out_of_order_are_not_read_as_if_in_order():
    text = str(accy.trace(lambda a, b: a - b, *[accy.spec(accy.f32)] * 2))
    with refused("bad_structure", ":6:1: arguments"):
        accy.parse(text.replace("(0, 1)", "(1, 0)"))


def test_a_path_in_place_of_text_is_refused(tmp_path):
    with refused("bad_operand", "accy.load"):
        accy.parse(tmp_path)


def test_text_keeps_to_the_limits_on_ops_and_nesting(monkeypatch):
    def nested(depth):
        opening, closing = "if(%p) region() {", "yield() } region() { yield() }"
        return TEXT.replace("  store(", f"{opening * depth} {closing * depth} store(")

    accy.parse(nested(limits.NESTING))
    with refused("limit", "nesting"):
        accy.parse(nested(limits.NESTING + 1))
    monkeypatch.setattr(limits, "OPS", 6)
    accy.parse(TEXT)
    with refused("limit", "ops"):
        accy.parse(nested(1))
