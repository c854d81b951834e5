"""The printer, the parser and fingerprints."""

import os
import random
import re
import subprocess
import sys

import numpy as np
import pytest

import accy
from accy.ir import FORMATS, limits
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
    assert [op.attrs["value"].array.tobytes() for op in program.body.ops] == list(
        map(bytes_of, parts)
    )


def bytes_of(array):
    return array.tobytes()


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
    ],
    ids=["bom", "crlf", "tabs", "comments"],
)
def test_a_file_as_people_save_it_reads_the_same(tmp_path, save):
    path = tmp_path / "fill.accy"
    path.write_bytes(save(TEXT).encode())
    assert accy.load(path) == accy.parse(TEXT)


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    (tmp_path / "wide.accy").write_text(TEXT, encoding="utf-16")
    for name in ("wide.accy", "missing.accy"):
        with refused("bad_file", name):
            accy.load(tmp_path / name)


@pytest.mark.parametrize(
    ("old", "new", "kind", "message"),
    [
        ("accy 1", "accy 2", "bad_version", ":1: .*format 2"),
        ("lt(", "less(", "unknown_op", ":9: .*less"),
        ("lt(%i, %n)", "lt(%i, %m)", "bad_ssa", ":9: %m is not defined"),
        ("%p: i1", "%i: i1", "bad_ssa", ":9: %i is defined twice"),
        ("%p: i1", "%p: u8", "bad_type", ":9: lt"),
        ("%n: u32", "%n: i32", "format_mismatch", ":9: lt"),
        ("%n: u32", "%n: u33", "unsupported_dtype", ":7: .*u33"),
        ("      yield(%a)\n", "", "missing_yield", "no yield"),
        ("yield(%b)", "yield()", "missing_yield", ":10: if: the second branch"),
        ("%i, %v)", "%i, %a)", "escaped_value", "fill.py:9: store: .*outside its region"),
        ("yield(%b)", "yield(%a)", "escaped_value", "fill.py:7: yield"),
        ('axis="x"', 'axis="w"', "bad_attribute", ":8: thread_id"),
        ("0.1", "1e99", "bad_number", ":12: "),
        ("f32(0.1)", "f32(1, 2)", "constant_size", ":12: "),
        ('"x", "n"', '"x"', "bad_arity", "needs a name"),
        ("grid = None\n", "", "syntax", "no grid"),
        ("(4, 1, 1)", "(0, 1, 1)", "bad_launch", "block"),
        ("  yield()\n}", "  yield()", "syntax", "end of the text"),
        ("math = ()", "math = " + "(" * 1000, "limit", "nesting"),
    ],
)
def test_damaged_text_is_refused_with_its_place_and_the_rule(old, new, kind, message):
    with refused(kind, message):
        accy.parse(TEXT.replace(old, new))


def test_random_damage_is_refused_or_gives_a_function_that_prints():
    chooser, refusals = random.Random(0), 0
    texts = [TEXT, *map(str, generate(programs, 25, "damage"))]
    pieces = [re.findall(r'"[^"]*"|[%\w.-]+|\s+|.', text) for text in texts]
    spare = [token for text in pieces for token in text] + ["-1", "1.5", "()", "9" * 30] * 40
    for _ in range(1500):
        tokens = list(chooser.choice(pieces))
        tokens[chooser.randrange(len(tokens))] = chooser.choice(spare)
        try:
            function = accy.parse("".join(tokens))
        except accy.AccyError:
            refusals += 1
        else:
            assert accy.parse(str(function)) == function
    assert refusals > 750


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
