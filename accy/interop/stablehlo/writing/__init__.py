"""Programs as StableHLO text. Writing it needs no JAX."""

from dataclasses import replace

from accy.host.float_mode import in_default_mode
from accy.interop.stablehlo.syntax import unsupported
from accy.interop.stablehlo.writing import control, scalars, tensors, text
from accy.interop.stablehlo.writing.writer import Writer, write
from accy.ir import AccyError, Op, Program
from accy.tensor.positional import nodes, vars_of
from accy.tracing import prune

RULES = {**scalars.RULES, **tensors.RULES, **control.RULES}


@in_default_mode
def to_stablehlo(program: Program) -> str:
    """A module whose `main` takes the program's inputs and returns its outputs, in their order."""
    if not isinstance(program, Program):
        raise AccyError(
            "bad_operand", f"a {type(program).__name__} is not a program. Use accy.trace first."
        )
    body = prune(program).body
    for op in body.walk():
        if reason := refusal(op):
            raise unsupported(reason, op.source)
    with Writer(RULES) as writer:
        params = nodes(writer.parameter(var.type) for var in body.params)
        written = writer.finish(vars_of(write(body, params)))
    return text.module(prune(replace(program, body=written)))


def refusal(op: Op) -> str:
    """The reason why StableHLO cannot express `op`, or an empty string if it can."""
    if op.name == "custom_call":
        return "StableHLO cannot hold the kernel of a custom_call"
    if (rounding := op.attrs.get("rounding", "nearest_even")) != "nearest_even":
        return f"StableHLO has no directed rounding, which {op.name} needs for {rounding=!s}"
    return ""
