from accy.expand import is_core
from accy.ir import SCALAR_OPS, Op, Type, Var, infer


def always_expanded(backend, target):
    """The scalar ops that reach the back end in none of their formats."""

    def reaches(row, format):
        operands = (Var(Type(format)),) * row.arity
        types, attrs = infer(row.name, "kernel", [var.type for var in operands], {})
        op = Op(row.name, operands, tuple(map(Var, types)), attrs)
        return is_core(op) or backend.is_native(op, target)

    return {
        row.name
        for row in SCALAR_OPS.values()
        if not any(reaches(row, format) for format in row.formats)
    }
