"""What a tile kernel is once it is traced, and what is refused while tracing."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import accy
import fakegpu
import oracle
from accy import f32, f64, i32, limits
from accy import kernel as k
from accy import tile as t
from accy.passes.lowering import lower
from accy.tile.definition import is_tile
from tests.accy.kernel.running import refused


def make_vadd(**hints):
    @t.define(t.cells(f64, 128), t.cells(f64, 128), t.cells(f64, 128))
    def vadd(a, b, out):
        out.store(a.load(**hints) + b.load())

    return vadd


def test_the_record_depends_only_on_the_body_and_survives_text_and_workers():
    vadd = make_vadd()
    assert str(vadd).startswith("accy 1 tile\n")
    for twin in (make_vadd(), accy.parse(str(vadd)), pickle.loads(pickle.dumps(vadd))):
        assert (twin, twin.text(), twin.bytecode()) == (vadd, vadd.text(), vadd.bytecode())
    assert make_vadd(latency={"sm_86": 3}) != vadd
    assert vadd.with_math("fast").record.math == vadd.with_math("fast").math != vadd.math


def test_a_changed_copy_is_a_thread_kernel():
    vadd = make_vadd()
    changed = replace(vadd, body=replace(vadd.body, ops=()))
    assert not is_tile(changed)
    assert str(changed).startswith("accy 1 kernel\n")
    assert changed != vadd
    with refused("unsupported"):
        changed.text()


def test_stored_text_is_verified():
    with refused("bad_shape", "power of two"):
        accy.parse(str(make_vadd()).replace("128", "96"))


def test_the_table_device_takes_a_tile_kernel_and_defers_its_assert():
    def reference(a, b, out):
        accy.ir.require(a[0], "assertion", "zero")
        return a + b

    device, out = fakegpu.TableDevice({"vadd": reference}), np.zeros(129)
    device.run(make_vadd(), grid=2, args=[np.ones(129), np.ones(129), out])
    assert (out == 2).all()
    device.launch(device.load(make_vadd()), grid=1, args=[device.alloc(f64, 1)] * 3)
    with refused("assertion"):
        device.synchronize()


def test_a_launch_cannot_choose_the_block_nor_the_lengths():
    device = accy.device("interp")
    with refused("bad_launch", "leave block= out"):
        device.run(make_vadd(), grid=1, block=32, args=[np.ones(4)] * 3)
    with refused("bad_arity", r"takes 3 arguments \(a, b, out\), not 6"):
        device.run(make_vadd(), grid=1, args=[*[np.ones(4)] * 3, 4, 4, 4])


def test_launches_of_one_module_share_no_lengths():
    device = accy.device("cpu")
    module = device.load(make_vadd())
    assert not module.globals
    outs = [np.zeros(n) for n in (0, 3, 129)]
    dispatches = [device.prepare(module, 2, None, [device.wrap(out)] * 3) for out in outs]
    for dispatch, out in zip(dispatches, outs, strict=True):
        device.bind(dispatch)(np.ones(out.size), np.ones(out.size), out)
    assert [out.sum() for out in outs] == [0, 6, 258]


def test_the_ptx_of_a_tile_kernel_takes_the_lengths_last():
    emu, out = accy.device("emu"), np.zeros(5)
    text = lower(make_vadd(), emu.target, emu.backend).text
    emu.run(text, grid=1, block=128, args=[np.ones(5), np.ones(5), out, *np.int64([5, 2, 4])])
    assert out.tolist() == [2, 2, 1, 1, 0]


def test_a_custom_call_needs_cells_of_a_known_shape(device):
    def double(x, out):
        out.store(x.load() * 2)

    with refused("bad_launch", "shape="):
        accy.register_custom_call("tiled", 1, t.define(*[t.cells(f32, 8)] * 2, grid=1)(double))
    accy.register_custom_call(
        "tiled", 1, t.define(*[t.cells(f32, 8, shape=[5])] * 2, grid=1)(double)
    )
    spec = accy.spec(f32, n=5)
    program = accy.trace(lambda x: accy.custom_call("tiled", 1, [x], spec), spec)
    assert accy.compile(program, device=device)(np.ones(5, np.float32)).tolist() == [2] * 5


def test_the_oracle_blames_the_author_of_a_wrong_tile_kernel():
    args = [accy.spec(f64, n=129)] * 3
    for reference, ok in ((lambda a, b, out: a + b, True), (lambda a, b, out: a - b, False)):
        launch = oracle.Launch(make_vadd(), grid=2, args=args, outputs=[2], reference=reference)
        assert oracle.check(launch, on=["interp"]).ok is ok


def stray_break(x, p, fixed):
    t.loop(lambda _: t.cond(True, lambda: t.break_if(True)))


@pytest.mark.parametrize(
    ("kind", "words", "body"),
    [
        ("bad_parameter", "cut into cells", lambda x, p, fixed: x + t.iota(i32, 8)),
        ("bad_parameter", "cut into cells", lambda x, p, fixed: x[0]),
        ("bad_parameter", "cut into cells", lambda x, p, fixed: x.load() + fixed),
        ("bad_parameter", "cut into cells", lambda x, p, fixed: 2 * x),
        ("bad_parameter", "cut into cells", lambda x, p, fixed: x / 2),
        ("bad_parameter", "cut into cells", lambda x, p, fixed: x.load() * fixed),
        ("bad_parameter", "cut into cells", lambda x, p, fixed: accy.exp(x)),
        ("bad_parameter", "cut into cells", lambda x, p, fixed: x.store(fixed)),
        ("bad_parameter", "cut into cells", lambda x, p, fixed: bool(x)),
        ("bad_parameter", "p is a pointer", lambda x, p, fixed: -p),
        ("bad_parameter", "p is a pointer", lambda x, p, fixed: x.store(p + 1)),
        ("bad_parameter", "has no cells", lambda x, p, fixed: p.count()),
        ("bad_parameter", "has no cells", lambda x, p, fixed: p.length),
        ("bad_parameter", "no memory", lambda x, p, fixed: t.block_id().store(1)),
        ("bad_operand", r"t\.constant", lambda x, p, fixed: x.store(np.ones(8, np.float32))),
        ("format_mismatch", "mask is i32", lambda x, p, fixed: x.load(mask=t.iota(i32, 8))),
        ("bad_parameter", "has no cells", lambda x, p, fixed: p.load(t.block_id())),
        ("bad_parameter", "1 scalar ind", lambda x, p, fixed: x.load(0, 0)),
        ("bad_parameter", "is a pointer", lambda x, p, fixed: p[0]),
        ("read_only", "fixed", lambda x, p, fixed: fixed.store(x.load())),
        ("shape_mismatch", r"cells of \[8\]", lambda x, p, fixed: x.store(t.full(f32, 0, 4))),
        ("shape_mismatch", "broadcast", lambda x, p, fixed: p.store(x.load())),
        ("format_mismatch", "x holds f32", lambda x, p, fixed: x.store(t.iota(i32, 8))),
        ("bad_format", "integer", lambda x, p, fixed: p + x.load()),
        ("bad_shape", "power of two", lambda x, p, fixed: t.iota(i32, 12)),
        ("limit", "elements", lambda x, p, fixed: t.full(f32, 0, 2 * limits.TILE_ELEMENTS)),
        ("shape_mismatch", "broadcast", lambda x, p, fixed: x.load() + t.full(f32, 0, 4)),
        ("out_of_bounds", "no piece", lambda x, p, fixed: x.load().extract([2], [4])),
        ("unknown_axis", "no axis 1", lambda x, p, fixed: x.load().sum(1)),
        ("shape_mismatch", "multiply", lambda x, p, fixed: x.load() @ x.load()),
        ("bad_attribute", "1 to 10", lambda x, p, fixed: x.load(latency={"sm_86": 11})),
        ("bad_attribute", "sm_80", lambda x, p, fixed: x.load(latency={"sm_75": 1})),
        ("bad_attribute", "architecture", lambda x, p, fixed: x.load(latency=3)),
        ("traced_bool", "any", lambda x, p, fixed: bool(x.load() > 0)),
        ("bad_type", "any", lambda x, p, fixed: t.when(x.load() > 0)),
        ("endless_loop", "break_if", lambda x, p, fixed: t.loop(lambda n: n + 1, 0)),
        ("stray_break", "directly", stray_break),
        ("carry_mismatch", "form", lambda x, p, fixed: t.loop(lambda n: t.break_if(n > 0), 0)),
        ("carry_mismatch", "buffer", lambda x, p, fixed: t.cond(True, lambda: p, lambda: 0)),
        ("unknown_op", "thread_id", lambda x, p, fixed: k.thread_id()),
        ("limit", "printed", lambda x, p, fixed: t.print("{}", t.iota(i32, 64))),
    ],
)
def test_misuse_is_refused_at_its_line(kind, words, body):
    with refused(kind, words) as caught:
        t.define(t.cells(f32, 8), t.pointer(f32), t.cells(f32, 8, read_only=True))(body)
    assert caught.value.source.file == __file__


@pytest.mark.parametrize(
    "declare",
    [
        lambda: t.cells(f32, 100),
        lambda: t.cells(f32),
        lambda: t.cells(f32, 8, 8),
        lambda: t.cells(f32, 8, 8, shape=(8, None)),
        lambda: t.cells(f32, 8, shape=[0]),
    ],
)
def test_bad_cells_are_refused(declare):
    with refused("bad_shape"):
        declare()
