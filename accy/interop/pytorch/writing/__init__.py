"""Programs as PyTorch source code, much as a person would write them. Writing needs no PyTorch."""

from accy.host.float_mode import in_default_mode
from accy.interop.pytorch.writing import control, idioms, in_place, scalars, tensors
from accy.interop.pytorch.writing.code import Code, Style, is_storage_only, listed
from accy.ir import AccyError, Op, Program, f8e4m3, f8e5m2
from accy.tracing import prune

_RULES = {**scalars.RULES, **tensors.RULES, **control.RULES}
_PLAIN = Style()
_ON_ANY_DTYPE = {"bitcast", "broadcast", "constant", "convert", "reshape", "transpose"}


@in_default_mode
def to_torch(program: Program, style: Style = _PLAIN) -> str:
    """A module whose function `f` takes the program's inputs and returns its outputs, in order."""
    body = prune(program).body
    for op in body.walk():
        if reason := refusal(op):
            raise AccyError("unsupported", reason, op.source)
    tables = idioms.RULES, in_place.RULES if style.in_place else {}, _RULES
    code = Code({name: [each[name] for each in tables if name in each] for name in _RULES}, style)
    lines = [f"def f({', '.join(code[var] for var in body.params)}):"]
    for extent in style.dynamic:
        var = next(var for var in body.params if extent in var.shape)
        lines.append(f"    {code.size(extent)} = {code[var]}.shape[{var.shape.index(extent)}]")
    lines += code.body(body, lambda names: [f"return {listed(names)}"])
    imports = ["import torch", "import torch.nn.functional as F", ""]
    return "\n".join([*imports, *code.constants, "", *lines, ""])


def refusal(op: Op) -> str:
    """The reason why PyTorch cannot express `op`, or an empty string if it can."""
    if op.name not in _RULES:
        return f"PyTorch has no {op.name}"
    if (rounding := op.attrs.get("rounding", "nearest_even")) != "nearest_even":
        return f"PyTorch has no directed rounding, which {op.name} needs for {rounding=!s}"
    if op.name == "convert":
        return _refused_conversion(op)
    # Indices are converted before they are used.
    values = op.results if op.name in ("gather", "scatter") else (*op.operands, *op.results)
    for var in () if op.name in _ON_ANY_DTYPE else values:
        if is_storage_only(var.format):
            return f"PyTorch only stores and converts {var.format}"
    if op.name not in ("reduce", "scatter", "cumsum", "dot"):
        return ""
    combiner, format = op.attrs.get("op", "add"), op.result.format
    if combiner in ("add", "mul") and format.is_narrow:
        return f"PyTorch does not round each step of a {op.name} to {format}"
    is_bitwise = combiner in ("and", "or") and format.is_integer
    skips_nans = combiner in ("fmin", "fmax") and format.is_float and op.name == "scatter"
    return f"PyTorch has no {op.name} by {combiner} of {format}" if is_bitwise or skips_nans else ""


def _refused_conversion(op: Op) -> str:
    source, to, saturates = op.operands[0].format, op.result.format, op.attrs["saturate"]
    if to in (f8e4m3, f8e5m2) and saturates != (to is f8e4m3):
        return f"PyTorch's conversion to {to} {'never' if saturates else 'always'} saturates"
    if source.is_float and to.is_integer and is_storage_only(to):
        return f"PyTorch cannot clamp a float to {to}"
    return ""
