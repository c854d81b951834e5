"""Programs from PyTorch functions and modules. PyTorch is imported on first use."""

from collections.abc import Callable
from typing import Any

from accy.host.extras import require_extra
from accy.ir import Math, Program
from accy.tracing import step


@step
def from_torch(fn: Callable[..., Any], /, *examples: Any, math: Math = "strict") -> Program:
    """The program that `fn` computes, for arguments with the types and nesting of `examples`.

    Parameters, buffers and other tensors that `fn` reaches become constants. An argument that
    holds no tensor is fixed at its example's value, and the program takes None in its place.
    """
    require_extra("torch", "accy.from_torch")
    from accy.interop.pytorch.importing import import_function
    from accy.interop.pytorch.originals import TorchFunction

    program = import_function(fn, examples, math).program
    return program.with_original(torch_function=TorchFunction(fn, examples))
