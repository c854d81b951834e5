"""Running the function that a program was imported from, since a rewrite may avoid its fault."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from accy.ir import AccyError, Array, Program
from oracle.executors.interface import Executor, SkipError
from oracle.executors.pytorch import calls
from oracle.executors.subject import Original

# Dynamo keeps what it compiles on a code object, and a new one shares nothing with the user's own.
_COMPILED = """
import torch
f = torch.compile(lambda *arguments: function(*arguments), fullgraph=True, dynamic=False)
"""
_compiled: weakref.WeakKeyDictionary[Any, calls.Written] = weakref.WeakKeyDictionary()


def eager(executor: Executor, program: Program) -> Original:
    return Original(program.torch_function.function, executor=executor, call=_run_eagerly)


def compiled(executor: Executor, program: Program) -> Original:
    plain = eager(executor, program)
    return Original(plain.function, executor=executor, call=_run_compiled, uncompiled=plain)


def _run_eagerly(program: Program, inputs: Sequence[Array]) -> list[Any]:
    return _accepted(_caller(program, inputs), program.torch_function.function)


def _run_compiled(program: Program, inputs: Sequence[Array]) -> list[Any]:
    from torch._dynamo import exc

    calls.require_compiling()
    call, original = _caller(program, inputs), program.torch_function
    _accepted(call, original.function)
    try:
        new = calls.Written(_COMPILED, function=original.function)
        return call(_compiled.setdefault(original, new))
    except exc.ShortenTraceback:  # the back end's own failure
        raise
    except (exc.TorchDynamoException, exc.FailOnRecompileLimitHit) as error:
        reason = f"torch.compile cannot trace the function as one graph: {_first_line(error)}"
        raise SkipError(reason) from None


def _caller(program: Program, inputs: Sequence[Array]) -> Callable[..., list[Any]]:
    try:
        call: Callable[..., list[Any]] = program.torch_function.caller(program, inputs)
    except AccyError as error:
        raise SkipError(error.message) from None
    return call


def _accepted(call: Callable[..., list[Any]], function: Callable[..., Any]) -> list[Any]:
    """Eager PyTorch raises for inputs outside an op's domain, such as a zero divisor."""
    try:
        return call(function)
    except Exception as error:
        raise SkipError(f"eager PyTorch refuses these inputs: {_first_line(error)}") from None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
