import functools

import numpy as np
import pytest

from accy.ir import ELEMENTWISE, FLOATS, FORMATS, ROUNDINGS, SCALAR_OPS, Program, verify
from oracle.truth import evaluate, is_conclusive
from properties import SUITES, Cell
from properties.values import to_bits

OPS = SUITES["ops"]


@functools.cache
def all_cases():
    return [case for batch in range(OPS.batches) for case in OPS.cases(0, batch)]


def cells_of(keep):
    return {cell for case in all_cases() if keep(case) for cell in case.cells}


def test_the_cells_are_every_op_in_every_format_and_mode():
    cells = set(OPS.cells)
    for row in SCALAR_OPS.values():
        for format in row.formats:
            modes = ROUNDINGS if row.rounds and format.is_float else ROUNDINGS[:1]
            assert {Cell(row.name, format.name, mode) for mode in modes} <= cells
    for source in FORMATS:
        assert {Cell(f"convert to {to}", source) for to in FORMATS} <= cells
        for to in FLOATS:
            assert {Cell(f"convert to {to} saturating", source, m) for m in ROUNDINGS} <= cells
    assert {cell.op.split()[0] for cell in cells} == ELEMENTWISE


def test_every_cell_is_filled_with_inputs_and_strict_ones_with_constants_too():
    assert cells_of(lambda case: case.function.inputs) == set(OPS.cells)
    strict = cells_of(lambda case: isinstance(case.function, Program) and not case.math)
    assert cells_of(lambda case: not case.function.inputs) == strict


def test_cases_are_valid_and_their_inputs_fit():
    for case in all_cases():
        verify(case.function if isinstance(case.function, Program) else case.function.kernel)
        assert len(case.cells) == len(case.function.outputs) or case.name.startswith("idioms")
        wanted = [(port.format.dtype, port.shape) for port in case.function.inputs]
        for each in case.inputs:
            assert [(array.dtype, array.shape) for array in each.arrays] == wanted


@pytest.mark.parametrize(
    ("cell", "count"),
    [
        (Cell("exp", "f16"), 2**16),
        (Cell("convert to f8e4m3", "bf16", "up"), 2**16),
        (Cell("popcount", "i8"), 2**8),
        (Cell("pow", "f8e5m2"), 2**16),
        (Cell("ult", "i8"), 2**16),
    ],
    ids=str,
)
def test_small_formats_are_exhaustive(cell, count):
    sets = [each for case in all_cases() if cell in case.cells for each in case.inputs]
    (arrays,) = [each.arrays for each in sets if each.kind == "exhaustive"]
    assert np.unique(np.stack([to_bits(array) for array in arrays]), axis=1).shape[1] == count


def test_lengths_fall_on_both_sides_of_the_vector_and_warp_widths():
    lengths = {port.shape[0] for case in all_cases() for port in case.function.inputs}
    assert {1, 15, 16, 17, 31, 32, 33} <= lengths


def test_each_cell_under_a_freedom_is_decided_by_some_inputs():
    decided = {
        cell
        for case in all_cases()
        if case.math
        for cell, output in zip(
            case.cells, evaluate(case.function, case.inputs[-1].arrays), strict=True
        )
        if is_conclusive(output).all()
    }
    assert decided == cells_of(lambda case: case.math)
