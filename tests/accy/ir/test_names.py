"""Any text is a name. It comes back from a file, and changes nothing around it in Tile IR."""

import re

import numpy as np
import pytest

import accy
from accy import f32
from accy import kernel as k
from accy import tile as t
from accy.tile.nvidia import bytecode

NAMES = {
    "spaces": " two  words ",
    "greek": "γωνία",
    "cjk": "行列",
    "emoji": "👩‍🔬",
    "rtl": "\N{RIGHT-TO-LEFT MARK}שורה صف",
    "quotes": "\"') { yield() } # %0 %s",
    "newlines": "a\nb\r\nc\N{LINE SEPARATOR}\t",
    "backslashes": "\\n\\22\\",
    "undecodable": "caf\udce9",
}
pytestmark = pytest.mark.parametrize("name", NAMES.values(), ids=NAMES)


def saved_and_loaded(function, path):
    path.write_text(str(function), encoding="utf-8")
    return accy.load(path)


def tile_kernel(name):
    @t.define(t.scalar(f32), name=name)
    def kernel(x):
        t.module_global(f"{name} 2", np.ones(2, np.float32)).store(x)
        t.scratch(f32, 1, name=name).store(x)
        t.assert_(x > 0, name)
        t.print(name + "{}", x)

    return kernel


def test_ports_and_axes_come_back_from_a_file(name, tmp_path):
    program = accy.trace(lambda xs: {name: -xs[name]}, {name: accy.spec(f32, {name: 2})})
    again = saved_and_loaded(program, tmp_path / "program.accy")
    assert (again.inputs, again.outputs) == (program.inputs, program.outputs)
    assert again.inputs[0].axes == {name: 2}
    assert again.results.keys == (name,)


def test_a_kernels_name_and_its_source_file_come_back(name, tmp_path):
    body = eval(compile("lambda: k.assert_(True, name)", name, "eval"), {"k": k, "name": name})
    again = saved_and_loaded(k.define(name=name)(body), tmp_path / "kernel.accy")
    check = again.body.ops[-1]
    assert (again.name, check.attrs["message"], check.source) == (name, name, (name, 1))


def test_a_tile_kernel_comes_back_from_a_file_of_its_name(name, tmp_path):
    kernel = tile_kernel(name)
    file = name.encode(errors="replace").decode()  # not every file system takes any bytes
    again = saved_and_loaded(kernel, tmp_path / f"{file}.accy")
    assert (again.name, again.bytecode()) == (name, kernel.bytecode())


def test_tile_ir_text_differs_only_inside_its_strings_and_symbols(name):
    def structure(text):
        assert text.isascii()
        return re.sub(r'@[\w$]+|@?"(?:[^"\\\n]|\\\\|\\[0-9A-F]{2})*"', "NAME", text)

    assert structure(tile_kernel(name).text()) == structure(tile_kernel("a b").text())


def test_tile_ir_bytecode_differs_only_in_its_last_section_of_strings(name, monkeypatch):
    sections = []
    monkeypatch.setattr(bytecode, "_add_section", lambda _, *section: sections.append(section))
    tile_kernel(name).bytecode(), tile_kernel("a b").bytecode()
    assert [a == b for a, b in zip(sections[:5], sections[5:], strict=True)] == [True] * 4 + [False]
