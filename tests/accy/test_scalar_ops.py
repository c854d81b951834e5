"""What each scalar op needs beside its rows in the back ends and the reference."""

import re
from pathlib import Path

import pytest

import accy
from accy import kernel as k
from accy import tile as t
from accy.ir import SCALAR_OPS
from accy.tracing import apply

NUMERICS = Path(__file__).parents[2] / "docs" / "numerics.md"

every_op = pytest.mark.parametrize("row", SCALAR_OPS.values(), ids=SCALAR_OPS)


def function_name(row):
    return f"{row.name}_" if row.name in ("and", "or", "not") else row.name


@every_op
def test_it_has_a_public_function(row):
    module, emitted = k if row.kernel_only else accy, []

    @k.define(*[k.scalar(row.formats[-1])] * row.arity)
    def kernel(*operands):
        result = getattr(module, function_name(row))(*operands)
        emitted.append(result.trace.producers[result.var].name)

    assert function_name(row) in module.__all__
    assert emitted == [row.name]


@every_op
def test_the_manual_gives_its_meaning(row):
    first_cells = re.findall(r"^\| `([\w ]+)` \|", NUMERICS.read_text(encoding="utf-8"), re.M)
    assert function_name(row) in " ".join(first_cells).split()


@every_op
def test_tile_ir_has_it_or_something_in_its_place(row):
    for format in {format.kind: format for format in row.formats}.values():

        @t.define(t.scalar(format), t.pointer(accy.i1 if row.predicate else format))
        def kernel(x, out):
            out.store(apply(row.name, *[x] * row.arity))

        assert kernel.bytecode()
