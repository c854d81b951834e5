"""Past a limit the refusal is quick, and takes no memory."""

import os
import tracemalloc

import numpy as np
import pytest

import accy
from accy import f32, limits
from accy import kernel as k
from accy.host.files import read_text
from accy.ir import Constant, Type
from tests.accy.kernel.running import refused

TRILLION = 10**12
GRAPH = """accy 1 graph name = "g" math = () inputs = () outputs = () arguments = () results = ()
region() { %x: f32 = constant(value=f32(1)) OP yield() }"""
KERNEL = """accy 1 kernel name = "k" math = () params = () grid = None block = None
region() { OP yield() }"""


@pytest.fixture(autouse=True)
def _little_memory():
    tracemalloc.start()
    yield
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**24


def splat(*shape):
    return GRAPH.replace("OP", f"%y: f32{list(shape)} = constant(value=f32{list(shape)}(1.5))")


def table(size):
    op = f'%y: global<u8, {size}> = global(name="t", value=u8[{size}](1))'
    return KERNEL.replace("OP", op)


def scratch(size):
    return KERNEL.replace(
        "OP", f'%y: scratch<u8, {size}> = scratch(format=u8, size={size}, name="")'
    )


@pytest.mark.parametrize(
    ("text", "limit", "what"),
    [
        (splat, limits.ELEMENTS, "elements"),
        (lambda extent: splat(0, extent), limits.ELEMENTS, "elements"),
        (lambda rank: splat(*[1] * rank), limits.RANK, "axes"),
        (scratch, limits.ELEMENTS, "elements"),
        (table, limits.GLOBAL_BYTES, "bytes in a module global"),
        (lambda n: splat(1).replace("%y", "%" + "y" * (n - 1)), limits.NAME_LENGTH, "characters"),
    ],
)
def test_text_at_a_limit_is_read_and_one_more_is_refused(text, limit, what):
    function = accy.parse(text(limit))
    assert accy.parse(str(function)) == function
    with refused("limit", rf":2:\d+: .*{what}.*the limit is {limit:,}"):
        accy.parse(text(limit + 1))


def test_a_list_has_a_limit(monkeypatch):
    monkeypatch.setattr(limits, "LIST_ITEMS", 3)
    accy.parse(splat(1, 1, 1))
    with refused("limit", "items in a list"):
        accy.parse(splat(1, 1, 1, 1))


def test_a_broadcast_array_is_not_copied_to_make_a_constant():
    twos = np.broadcast_to(np.float32(2), TRILLION)
    assert Constant.of(twos) == Constant.full(Type(f32, (TRILLION,)), 2)
    with refused("limit", "bytes in a constant"):
        Constant.of(np.broadcast_to(np.float32([1, 2]), (TRILLION // 2, 2)))
    with refused("limit", "bytes in a module global"):
        k.define()(lambda: k.module_global("t", twos))


def test_a_traced_tensor_keeps_to_the_limit_on_elements():
    with refused("limit", "elements"):
        accy.trace(lambda x: x.broadcast(b=2), accy.spec(f32, a=limits.ELEMENTS))


def test_a_file_past_the_limit_is_not_read(tmp_path):
    path = tmp_path / "large.accy"
    path.write_text("four")
    assert read_text(path, limit=4) == "four"
    os.truncate(path, limits.FILE_BYTES + 1)
    with refused("limit", "bytes in .*large.accy"):
        accy.load(path)


def test_a_file_with_no_end_is_read_only_to_the_limit():
    with refused("limit", "/dev/zero"):
        read_text("/dev/zero", limit=1000)
