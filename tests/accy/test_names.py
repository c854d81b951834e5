"""A user's text may be anything. It comes back as it was, and changes no code but its symbol."""

import re
from dataclasses import replace

import numpy as np
import pytest

import accy
from accy import f32, limits, u32
from accy import kernel as k
from accy.backends import cpu, ptx
from accy.ir import TARGETS
from accy.passes.lowering import lower

SCRIPTS = ["two words", "Ωμέγα 名前 🙂", "e\u0301 \u202e\u2028", "🙂" * limits.NAME_LENGTH]
SYNTAX = ['"); trap; //', "a\r\n\ttrap;\n", "*/ /*", "%s%n%", "C:\\new\\'x'\\", "{a}#@", "9", "_"]
OF_PTX = ["add", "sm_90", "%r0", "%tid.x", "$L1_end", "WARP_SZ", "inlined_at", "text", "_Z1fv"]
OF_RUNTIMES = ["llvm.trap", "launch", "memcpy", "free", "vprintf", "__assertfail", "A7"]
ALIKE = ["a b", "a_b", "a$20b", "a%20b", "a_b$$2"]
NAMES = [*SCRIPTS, *SYNTAX, *OF_PTX, *OF_RUNTIMES, *ALIKE]
# No `print` could show these.
UNPRINTABLE = ["\ud800", "%s\0"]

BODY = """
def body(out):
    stage, table = k.shared(u32, 1, name=name), k.module_global(name, np.uint32([7]))
    k.print(name + "{}", table[0])
    k.assert_(out[0] == 0, name)
    stage[out[1]] = table[0]
    out[0] = stage[0]
"""


def named(name):
    """A kernel whose file, parameter, buffers and messages have its name too."""
    scope = {"name": name, "k": k, "np": np, "u32": u32}
    exec(compile(BODY, name.replace("\0", ""), "exec"), scope)
    return replace(k.define(k.buffer(u32), name=name)(scope["body"]), param_names=(name,))


def anonymous_ptx(name):
    """The PTX, less its symbols and what its strings hold."""
    code = lower(named(name), TARGETS["sm_90"], ptx.BACKEND)
    assert code.text.isascii()
    text = code.text.replace(f".entry {code.entry}(", ".entry (")
    return re.sub(r'[\w$]+\$\$[\w$]+|(?<=\.file 1 )"[^"\n]*"|\[\d+\] = \{[\d, ]+\}', "", text)


def anonymous_llvm(name):
    code = lower(named(name), TARGETS["avx2"], cpu.BACKEND)
    assert re.fullmatch(r"\w+", code.entry, re.ASCII)
    return code.text.replace(f"@{code.entry}", "@")


@pytest.mark.parametrize("anonymous", [anonymous_ptx, anonymous_llvm])
def test_a_name_changes_only_its_own_symbol(anonymous):
    plain = anonymous("plain")
    assert [name for name in (*NAMES, *UNPRINTABLE) if anonymous(name) != plain] == []


def test_all_names_assemble_in_one_module_and_stay_apart():
    kernels = [named(name) for name in (*NAMES, *UNPRINTABLE) * 2]
    text, entries = ptx.BACKEND.emit(kernels, TARGETS["sm_90"])
    assert len(set(entries)) == len(kernels)
    assert ptx.assemble(text, "sm_90").registers.keys() == set(entries)


@pytest.mark.parametrize("device", ["interp", "cpu", "emu"])
@pytest.mark.parametrize("name", NAMES, ids=range(len(NAMES)))
def test_a_name_comes_back_as_it_was(device, name, capfd):
    device, kernel = accy.device(device), named(name)

    def fault(*contents):
        with pytest.raises(accy.AccyError) as caught:
            device.run(kernel, grid=1, block=1, args=[np.uint32(contents)])
        assert f"kernel {name!r}" in caught.value.message
        return caught.value

    assert device.download(device.module_global(device.load(kernel), name)).tolist() == [7]
    failed = fault(1, 0)
    assert failed.message.endswith(f": {name}")
    assert failed.source == (name, 5)
    assert capfd.readouterr().out == f"{name}7\n"
    if device.name != "cpu":
        assert f"reads {name}[1]" in fault(0).message
        assert f"writes {name}[5]" in fault(0, 5).message


@pytest.mark.parametrize("name", UNPRINTABLE, ids=ascii)
def test_an_unprintable_name_comes_back_from_ptx(name):
    emu = accy.device("emu")
    assert emu.download(emu.module_global(emu.load(named(name)), name)).tolist() == [7]
    with pytest.raises(accy.AccyError) as caught:
        emu.run(named(name), grid=1, block=1, args=[np.uint32([0])])
    assert f"kernel {name!r}" in caught.value.message
    assert f"reads {name}[1]" in caught.value.message


@pytest.mark.parametrize("target", ["avx2", "sm_90"])
def test_the_name_of_an_axis_is_not_in_the_code(target):
    def code(axis):
        program = accy.trace(lambda x: x.sum(axis), accy.spec(f32, {axis: 3, "other": 2}))
        return [each.code for each in accy.compile(program, target=target).kernels]

    plain = code("plain")
    assert [name for name in (*SCRIPTS, *SYNTAX) if code(name) != plain] == []
