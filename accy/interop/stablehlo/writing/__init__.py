"""Programs as StableHLO text. Writing it needs no JAX."""

from accy.host.float_mode import in_default_mode
from accy.interop.exporting.writer import inexpressible, translate
from accy.interop.stablehlo.writing import control, scalars, tensors, text
from accy.ir import Op, Program

RULES = {**scalars.RULES, **tensors.RULES, **control.RULES}


@in_default_mode
def to_stablehlo(program: Program) -> str:
    """A module whose `main` takes the program's inputs and returns its outputs, in their order."""
    return text.module(translate(program, RULES, "StableHLO"))


def refusal(op: Op) -> str:
    """The reason why StableHLO cannot express `op`, or an empty string if it can."""
    return inexpressible("StableHLO", op)
