"""Tile IR: what stands in for the ops that it lacks, and what NVIDIA's own tools make of it."""

import functools
import re
import runpy
import tempfile
from pathlib import Path

import numpy as np
import pytest

import accy
from accy import f32, i32
from accy import tile as t
from accy.host.extras import EXTRAS
from accy.ir import FLOATS, FORMATS, OPS, SCALAR_OPS
from accy.tile import assembler
from accy.tile.nvidia import legalize, translation
from accy.tracing import apply
from properties import values
from properties.kernels import tile_cases
from tests.accy.kernel.running import refused
from tests.accy.tile.support import bits_but_of_nans, kernel_for, whole

EXAMPLES = Path(__file__).parents[3] / "examples"
SAMPLED = ("i1", "i8", "u16", "i32", "u64", "f8e4m3", "f16", "f32", "f64")


def with_tools(test):
    absent = pytest.mark.skipif(not EXTRAS["tile"].installed(), reason="needs the tile extra")
    return pytest.mark.extras(absent(test))


@functools.cache
def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def every_op(format, elementary=()):
    """A kernel with each scalar op and conversion, and edge values to run it on."""
    rows = [row for row in SCALAR_OPS.values() if format in row.formats]
    rows = [row for row in rows if not row.elementary or row.name in elementary]

    def body(*xs):
        results = [apply(row.name, *xs[: row.arity]) for row in rows if row.name != "copysign"]
        return [*results, *(xs[0].astype(to) for to in FORMATS.values())]

    rng = np.random.default_rng(0)
    return kernel_for(body, *(values.mixed(rng, format, 128) for _ in range(3)))


def numbered(text):
    """`text` with each value numbered in order of definition. Names are reused between blocks."""
    numbers, counter = {}, iter(range(len(text)))

    def renamed(match):
        if match["defined"] or (match["name"] and match["name"] not in numbers):
            numbers[match["name"]] = f"%{next(counter)}"
        return numbers[match["name"]] if match["name"] else match[0]

    defined = r"(?=(?P<defined>(?::\d+)?(?:, %[\w.+-]+)* = |: | in ))?"
    return re.sub(rf'"[^"]*"|(?P<name>%[\w.+-]+){defined}', renamed, text).strip()


def agrees_and_assembles(kernel):
    with tempfile.TemporaryDirectory() as folder:
        disassembled = assembler._run("tileirdisasm", kernel, folder)
    assert numbered(disassembled) == numbered(kernel.text())
    assert assembler.assemble(kernel, 90).startswith(b"\x7fELF")


def test_every_op_has_a_translation():
    assert set(translation.RULES) == {name for name, row in OPS.items() if "tile" in row.dialects}


@pytest.mark.parametrize("name", SAMPLED)
def test_what_stands_in_for_an_op_gives_its_bits(name):
    kernel, args = every_op(FORMATS[name], elementary=("sin",))
    filled, twins = t.TileKernel.of(legalize.legalize(kernel.record)), [x.copy() for x in args]
    accy.device("interp").run(kernel, grid=1, args=args)
    accy.device("interp").run(filled, grid=1, args=twins)
    assert list(map(bits_but_of_nans, twins)) == list(map(bits_but_of_nans, args))


@pytest.mark.parametrize("name", ["i8", "u64", "f32"])
def test_no_instruction_is_given_operands_for_which_it_is_undefined(name):
    kernel, args = every_op(FORMATS[name])

    def checked(trace, op):
        x, y = (t.Tile(trace, var) for var in (op.operands * 2 or [None] * 2)[:2])
        if op.name in ("div", "rem") and x.format.is_integer:
            t.assert_((y != 0) & ~((x == x.format.min) & (y + 1 == 0) & x.format.is_signed))
        elif op.name in ("shl", "shr", "ushr"):
            t.assert_(t.ult(y, x.format.bits))
        elif op.name == "convert" and x.format.is_float and op.result.format.is_integer:
            t.assert_((x >= op.result.format.min) & (x < op.result.format.max + 1))

    def run(record):
        watched = t.TileKernel.of(accy.tracing.rewrite(record, checked))
        accy.device("interp").run(watched, grid=1, args=args)

    run(legalize.legalize(kernel.record))
    with refused("assertion"):
        run(kernel.record)


@pytest.mark.parametrize(
    ("bounds", "trips"), [((120, 127, 3), 3), ((-128, 127, 100), 3), ((0, 5, 0), 0)]
)
def test_a_counter_that_could_wrap_is_replaced_by_a_count_of_trips(bounds, trips):
    kernel, args = kernel_for(
        lambda *xs: t.for_loop(*xs, (0, xs[0]), lambda i, carry: (carry[0] + 1, i)),
        *(np.array(bound, np.int8) for bound in bounds),
    )
    assert "for unsigned" in kernel.text()
    accy.device("interp").run(t.TileKernel.of(legalize.legalize(kernel.record)), grid=1, args=args)
    assert (args[3], args[4]) == (trips, bounds[0] + max(trips - 1, 0) * bounds[2])


def test_hints_are_on_the_first_load_and_the_store_only():
    lines = example("gallery")["vadd_hinted"].text().splitlines()
    assert ["sm_86 = {latency" in line for line in lines if "_ptr_tko" in line] == [
        True,
        False,
        True,
    ]


def test_tokens_order_a_load_after_a_store_and_a_store_after_all_loads():
    text = example("gallery")["scratch"].text()
    chain = re.findall(r"(%\d+) = (load|store)_ptr_tko .* token=(%\d+)", text)
    assert [kind for _, kind, _ in chain] == ["load", "store", "load", "store"]
    assert [waited for *_, waited in chain[1:]] == [given for given, *_ in chain[:-1]]
    text = example("gallery")["vadd"].text()
    first, second = re.findall(r"(%\d+) = load_ptr_tko", text)
    assert re.search(rf"(%\d+) = join_tokens {first}, {second} .*\n.* store_ptr_tko .*=\1 ", text)


def test_the_cubin_takes_typed_scalars_and_then_lengths():
    @t.define(t.cells(f32, 8), t.pointer(f32), t.scalar(f32))
    def scale(x, out, factor):
        whole(out, 8).store(x.load() * factor)

    *_, factor, length = assembler.cubin_arguments(scale, [np.zeros(5), np.zeros(8), 2])
    assert (repr(factor), repr(length)) == ("np.float32(2.0)", "np.int64(5)")
    assert re.match(r"entry @scale\(.*, %2: tile<f32>, %3: tile<i64>\)", scale.text())


def test_numbering_tells_values_apart():
    assert numbered("%a = x\n%b = y %a, %a") == numbered("%1 = x\n%0 = y %1, %1")
    assert numbered("%a = x\n%b = x\nz %a") != numbered("%a = x\n%b = x\nz %b")


@with_tools
def test_the_examples_assemble_and_read_back_as_their_text():
    for kernel in (
        *example("gallery")["KERNELS"],
        *map(example("tiles").get, ("matmul", "softmax")),
    ):
        agrees_and_assembles(kernel)


@with_tools
@pytest.mark.parametrize("name", SAMPLED)
def test_every_scalar_op_assembles_and_reads_back(name):
    agrees_and_assembles(every_op(FORMATS[name], elementary=("sin", "pow"))[0])


@with_tools
def test_literals_and_strings_read_back():
    rng = np.random.default_rng(0)

    @t.define(t.scalar(i32), name='a "name" é')
    def literals(n):
        for format in FLOATS:
            for recipe in (values.mixed, values.full_precision, values.at_edges) * 4:
                t.module_global(f"table {rng.integers(2**60)}", recipe(rng, format, 64)).store(1)
        t.assert_(n > 0, 'tab\t "quote" \\ é %1')
        t.print("100% {} {} {}", n.astype("u8"), n.astype("i64"), n.astype("f16"))
        t.print("")
        t.module_global('a "name" é', np.ones(3, bool)).store(n > 0)

    agrees_and_assembles(literals)


@with_tools
@pytest.mark.parametrize(
    "batches", [range(10), pytest.param(range(10, 250), marks=pytest.mark.slow)]
)
def test_generated_kernels_assemble_and_agree_across_the_executors(batches):
    devices = [accy.device(name) for name in ("interp", "cpu", "emu")]
    for case in (case for batch in batches for case in tile_cases(0, batch)):
        agrees_and_assembles(case.function.kernel)
        results = [case.function.run(device, case.inputs[0].arrays) for device in devices]
        interp, cpu, emu = (list(map(bits_but_of_nans, outputs)) for outputs in results)
        assert interp == cpu == emu, case.name


@with_tools
@pytest.mark.parametrize("sm", [75, 80])
def test_what_an_architecture_lacks_is_refused(sm):
    with refused("unsupported", f"sm_{sm}"):
        assembler.assemble(example("gallery")["narrowed"], sm)
