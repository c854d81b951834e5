import re

import numpy as np
import pytest

import accy
from accy import kernel as k
from accy.backends.ptx import BACKEND, assemble
from accy.backends.ptx.control import ROWS
from accy.expand import expand
from accy.expand.rules import PLAIN
from accy.ir import FORMATS, OPS, TARGETS, bf16, f16, f32, f64, i32, u8, u32
from accy.passes.lowering import lower
from accy.tracing.lengths import pass_lengths
from properties import SUITES
from tests.accy.backends.support import always_expanded

GPUS = ("sm_75", "sm_80", "sm_90")


def ptx(body, *formats, target="sm_90", **options):
    kernel = k.define(*map(k.buffer, formats), **options)(body)
    return lower(kernel, TARGETS[target], BACKEND).text


def opcodes(text):
    return re.findall(r"^\t(?:@\S+ )?([a-z][\w.]*)", text, re.M)


def assemble_all(kernels, target):
    expanded = [expand(kernel, TARGETS[target], BACKEND.is_native) for kernel in kernels]
    text, entries = BACKEND.emit(list(map(pass_lengths, expanded)), TARGETS[target])
    assert assemble(text, target).registers.keys() == set(entries)
    assert len(set(entries)) == len(kernels)


def test_every_kernel_op_has_a_row_or_is_always_expanded():
    kernel_ops = {name for name, row in OPS.items() if "kernel" in row.dialects}
    expanded = always_expanded(BACKEND, TARGETS["sm_90"])
    assert expanded <= PLAIN.keys()
    assert ROWS.keys() == kernel_ops - expanded - {"fma_pairs", "length", "prefetch"}


def test_an_op_that_was_not_expanded_is_refused_with_its_line():
    kernel = k.define(k.buffer(f32))(lambda x: x.store(0, accy.exp(x[0])))
    with pytest.raises(accy.AccyError, match=r"test_emitter.py:\d+: PTX has no exp") as caught:
        BACKEND.emit([kernel], TARGETS["sm_90"])
    assert caught.value.kind == "unsupported"


def test_an_unexpanded_mode_is_refused_and_not_dropped():
    kernel = k.define(k.buffer(f16))(lambda x: x.store(0, accy.add(x[0], x[1], rounding="up")))
    with pytest.raises(accy.AccyError, match="expand it first"):
        BACKEND.emit([kernel], TARGETS["sm_90"])


def memory_kernel(format):
    @k.define(k.buffer(format), k.buffer(format), k.scalar(format), name="memory")
    def kernel(out, x, other):
        i = k.thread_id()
        table = k.module_global("table", np.ones(32, format.dtype))
        spaces = table, k.shared(format, 32), k.scratch(format, 32), k.dynamic_shared(format, 16)
        for buffer in spaces:
            for lanes in (1, 2, 4, 16):
                loaded = x.load(i, lanes=lanes, aligned=True, mask=i > 1, other=other)
                buffer.store(i, k.permute(loaded, range(lanes)[::-1]), aligned=True)
                out.store(i, buffer.load(0, lanes=lanes, aligned=True), mask=i > 2, aligned=True)
        out[k.pack(i, i + 1)] = x.load(i.astype(accy.i8), lanes=2, mask=k.pack(i > 0, i > 1))
        k.copy_async(spaces[1], i, x, i, 16 // format.nbytes, mask=i > 0)
        k.copy_async(spaces[1], 0, x, 8, 8 // format.nbytes)
        k.copy_commit()
        k.copy_wait(1)
        k.print("{} 100%", other)
        k.assert_(i < 9, "too many")
        kinds = ["add", "min", "max", "exchange", *["and", "or", "xor"] * format.is_integer]
        for buffer in spaces[:2] if format.bits >= 16 else ():
            out[0] = k.atomic("cas", buffer, i, other, expected=k.atomic_load(buffer, i))
            for kind in kinds:
                out[1] = k.atomic(kind, buffer, i, other)
                k.atomic(kind, buffer, i, other)

    return kernel


def product(out, a, b):
    def step(i, total):
        at = (i * 32 + k.thread_id()) * 8
        left = a.load(at, lanes=16 // a.format.nbytes, aligned=True)
        right = b.load(at, lanes=8 // b.format.nbytes, aligned=True)
        return k.mma(left, right, total)

    start = out.load(0, lanes=4, aligned=True)
    out.store(0, k.for_loop(k.constant(u32, 0), 4, 1, start, step), aligned=True)


@pytest.mark.parametrize("target", GPUS)
def test_memory_ops_and_products_assemble_in_every_format(target):
    kernels = [memory_kernel(format) for format in FORMATS.values()]
    for total, factor in [(f32, f16), (f16, f16), (f32, bf16), (f32, f32)] * (target != "sm_75"):
        kernels.append(k.define(*map(k.buffer, (total, factor, factor)))(product))
    assemble_all(kernels, target)


@pytest.mark.parametrize("target", GPUS)
def test_generated_kernels_assemble(target):
    kernels = [case.function.kernel for case in SUITES["kernels"].cases(0, GPUS.index(target))]
    has_mma = [any(op.name == "mma" for op in kernel.body.walk()) for kernel in kernels]
    allowed = [x for x, mma in zip(kernels, has_mma, strict=True) if not mma or target != "sm_75"]
    assemble_all(allowed, target)


@pytest.mark.parametrize(
    ("format", "lanes", "expected"),
    [
        (f32, 2, ["v2.f32"]),
        (f32, 8, ["v4.f32", "v4.f32"]),
        (f64, 4, ["v2.f64", "v2.f64"]),
        (f16, 2, ["b32"]),
        (bf16, 8, ["v4.b32"]),
        (u8, 16, ["v4.b32"]),
    ],
)
def test_an_aligned_vector_moves_in_pieces_of_16_bytes(format, lanes, expected):
    def copy(out, x):
        out.store(0, x.load(0, lanes=lanes, aligned=True), aligned=True)

    found = [each for each in opcodes(ptx(copy, format, format)) if re.match("(ld|st).g|b", each)]
    assert found == [f"{verb}.global.{type}" for verb in ("ld", "st") for type in expected]


@pytest.mark.parametrize("total", [f16, f32])
def test_half_fragments_stay_packed_from_load_to_store(total):
    assert not re.search(r"%h|bfe|bfi", ptx(product, total, f16, f16))


def test_sm_75_refuses_mma_and_copies_synchronously():
    with pytest.raises(accy.AccyError, match="sm_75 has no m16n8k16 mma on f16") as caught:
        ptx(product, f32, f16, f16, target="sm_75")
    assert caught.value.kind == "unsupported"
    texts = [lower(memory_kernel(f32), TARGETS[target], BACKEND).text for target in GPUS]
    assert ["cp.async" in text for text in texts] == [False, True, True]


def fence_before_it_in_a_loop(x):
    with k.loop(0, 2):
        k.fence()
        k.atomic("add", x, 0, 1)


def fence_after_its_branch(x):
    with k.when(k.thread_id() == 0):
        k.atomic("add", x, 0, 1)
    k.fence()


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (lambda x: k.atomic("add", x, 0, 1), "red"),
        (lambda x: k.atomic("max", x, 0, 1, order="release"), "red"),
        (lambda x: (k.fence(), k.atomic("add", x, 0, 1)), "red"),
        (lambda x: x.store(1, k.atomic("add", x, 0, 1)), "atom"),
        (lambda x: k.atomic("exchange", x, 0, 1), "atom"),
        (lambda x: k.atomic("cas", x, 0, 1, expected=0), "atom"),
        (lambda x: k.atomic("add", x, 0, 1, order="acquire"), "atom"),
        (lambda x: (k.atomic("add", x, 0, 1), k.fence()), "atom"),
        (lambda x: (k.atomic("add", x, 0, 1), k.atomic_load(x, 1, order="acquire")), "atom"),
        (fence_before_it_in_a_loop, "atom"),
        (fence_after_its_branch, "atom"),
    ],
)
def test_red_is_for_unused_results_that_nothing_acquires_through(body, expected):
    def statement(x):
        body(x)

    assert re.findall(r"\b(red|atom)\.", ptx(statement, i32)) == [expected]


def test_lanes_come_from_ids_and_votes_and_not_from_unstable_registers():
    def body(out):
        with k.when(k.lane_id() > 3):
            out[k.warp_id()] = k.active_mask()

    assert not re.search("activemask|%warpid", ptx(body, u32))


@pytest.mark.parametrize(("block", "spills"), [(None, True), (1024, True), (128, False)])
def test_registers_are_limited_so_that_the_block_can_launch(block, spills):
    def hungry(x):
        values = [k.atomic_load(x, i) for i in range(100)]
        k.barrier()
        for i, value in enumerate(values):
            x[i] = value

    assembled = assemble(ptx(hungry, f32, block=block), "sm_90")
    assert assembled.registers["hungry"] * (block or 1024) <= 65_536
    assert (assembled.spilled_bytes["hungry"] > 0) == spills


def test_the_assembler_refuses_bad_text_in_its_own_words():
    text = ptx(lambda x: x.store(0, 1), u32).replace("st.global", "sty.global")
    with pytest.raises(accy.AccyError, match="sty") as caught:
        assemble(text, "sm_90")
    assert caught.value.kind == "bad_ptx"


@pytest.mark.parametrize(
    ("installed", "advice"),
    [(None, r"pip install '\.\[cuda\]'"), ({"any": "13"}, "not found.*--upgrade cuda-bindings")],
)
def test_the_advice_depends_on_whether_the_assembler_is_installed(installed, advice, monkeypatch):
    def create(*_):
        raise RuntimeError("CUDA driver is not found")

    monkeypatch.setattr("cuda.bindings.nvjitlink.create", create)
    monkeypatch.setattr("accy.host.extras.Extra.installed", lambda self: installed)
    with pytest.raises(accy.AccyError, match=advice):
        assemble("", "sm_90")
