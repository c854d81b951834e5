"""Programs as ONNX models."""

from typing import Any

from accy.host.extras import require_extra
from accy.host.float_mode import in_default_mode
from accy.interop.exporting.writer import inexpressible, translate
from accy.interop.onnx import control, model, reductions, scalars, softmax, tensors
from accy.ir import Op, Program

RULES = {**scalars.RULES, **tensors.RULES, **reductions.RULES, **control.RULES}


@in_default_mode
def to_onnx(program: Program) -> Any:
    """An `onnx.ModelProto` that has the program's inputs and outputs, flat and in their order."""
    require_extra("onnx", "accy.to_onnx")
    fuses = isinstance(program, Program) and "reciprocal" in program.math
    rules = {**RULES, "div": softmax.divide} if fuses else RULES
    return model.model(translate(program, rules, "ONNX", spreads=True))


def refusal(op: Op) -> str:
    """The reason why ONNX cannot express `op`, or an empty string if it can."""
    return inexpressible("ONNX", op)
