import itertools
import re
from collections import defaultdict

import numpy as np
import pytest

import accy
from accy import kernel as k
from accy.backends.ptx import BACKEND, assemble
from accy.expand import expand, is_core
from accy.ir import (
    APPROX_BOUNDS,
    FORMATS,
    ROUNDINGS,
    SCALAR_OPS,
    TARGETS,
    Op,
    Type,
    Var,
    f32,
    i1,
    infer,
)
from accy.tracing import apply
from properties.values import cross, edges, specials

GPUS = ("sm_75", "sm_80", "sm_90")


def cells():
    """Every op in every format and mode: (op, its operands' formats, its attributes)."""
    for format in FORMATS.values():
        for row in SCALAR_OPS.values():
            if format not in row.formats:
                continue
            modes = ROUNDINGS if row.rounds and format.is_float else ()
            options = [{"rounding": mode} for mode in modes] or [{}]
            if format is f32 and (row.rounds or row.elementary):
                options += [{"approx": True}] * (row.name in APPROX_BOUNDS)
                options += [{**each, "flush": True} for each in options]
            yield from ((row.name, (format,) * row.arity, attrs) for attrs in options)
        yield "select", (i1, format, format), {}
        for to in FORMATS.values():
            for mode, saturate in itertools.product(ROUNDINGS, (False, True)):
                if to.is_float or (mode, saturate) == ("nearest_even", False):
                    yield "convert", (format,), {"to": to, "rounding": mode, "saturate": saturate}
            if to.bits == format.bits:
                yield "bitcast", (format,), {"to": to}


def result_format(op, formats, attrs):
    is_test = op in SCALAR_OPS and SCALAR_OPS[op].predicate
    return i1 if is_test else attrs.get("to", formats[-1])


def kernel_of(group):
    """A buffer for each cell's result, then one for each of the operands that they share."""
    formats = group[0][1]

    @k.define(*map(k.buffer, (*(result_format(*cell) for cell in group), *formats)))
    def kernel(*buffers):
        i = k.global_id()
        operands = [x[i] for x in buffers[len(group) :]]
        for out, (op, _, attrs) in zip(buffers, group, strict=False):
            out[i] = apply(op, *operands, **attrs)

    return kernel


def grouped(chosen):
    groups = defaultdict(list)
    for cell in chosen:
        groups[cell[1]].append(cell)
    return list(groups.values())


def is_single(cell, target):
    """Whether the emitter sees the op itself. The core is the same on every target."""
    name, formats, attrs = cell
    operands = [Type(format) for format in formats]
    (result,), attrs = infer(name, "kernel", operands, attrs)
    op = Op(name, tuple(map(Var, operands)), (Var(result),), attrs)
    return target.sm == 90 if is_core(op) else BACKEND.is_native(op, target)


@pytest.mark.parametrize("target", GPUS)
def test_every_op_assembles_in_every_format_and_mode(target):
    kernels = map(kernel_of, grouped(cells()))
    expanded = [expand(kernel, TARGETS[target], BACKEND.is_native) for kernel in kernels]
    text, entries = BACKEND.emit(expanded, TARGETS[target])
    assert assemble(text, target).registers.keys() == set(entries)
    # The assembler would be free to fuse arithmetic that names no rounding mode.
    assert not re.findall(r"\b(?:add|sub|mul)(?:\.ftz)?\.b?f\d+", text)


@pytest.mark.parametrize("target", GPUS)
def test_single_instructions_give_the_interpreters_bits_at_the_edges(target):
    emu, interp = (accy.device(name, target=target) for name in ("emu", "interp"))
    for group in grouped(cell for cell in cells() if is_single(cell, emu.target)):
        formats, kernel = group[0][1], kernel_of(group)
        inputs = cross([(edges if len(formats) < 3 else specials)(each) for each in formats])
        results = []
        for device in emu, interp:
            outs = [np.zeros(len(inputs[0]), result_format(*cell).dtype) for cell in group]
            device.run(kernel, grid=len(inputs[0]), block=1, args=[*outs, *inputs])
            results.append(outs)
        for cell, found, expected in zip(group, *results, strict=True):
            differ = found.view(f"u{found.itemsize}") != expected.view(f"u{found.itemsize}")
            if cell[0] not in ("bitcast", "select"):
                with np.errstate(invalid="ignore"):
                    differ &= (found == found) | (expected == expected)
            assert not differ.any(), (cell, [x[differ][0] for x in (*inputs, found, expected)])
