"""Running a PyTorch function on fake tensors, and making a program of the trace."""

import contextlib
import inspect
import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from accy.interop.pytorch.dispatch import Importer
from accy.interop.pytorch.dtypes import cast
from accy.interop.pytorch.isolation import Snapshot, isolated
from accy.interop.pytorch.lines import line_of
from accy.interop.pytorch.nesting import map_tensors, plain
from accy.interop.pytorch.tensors import Tensors
from accy.ir import AccyError, Math, Port, Program, as_freedoms, f64, flatten, i1, i64, verify
from accy.tensor.positional import Node, vars_of
from accy.tensor.programs import input_names, output_names, program_name
from accy.tracing import Trace, prune

_NUMBER_FORMATS = {bool: i1, int: i64, float: f64}


class Imported(NamedTuple):
    """A program, with the real objects and tensors that its trace met."""

    program: Program
    snapshot: Snapshot
    tensors: Tensors


def import_function(fn: Callable[..., Any], examples: tuple[Any, ...], math: Math) -> Imported:
    freedoms = as_freedoms(math)
    leaves, arguments = flatten(plain(examples, _argument))
    names = input_names(_with_signature(fn), arguments)
    with Trace("graph") as trace:
        tensors, snapshot = Tensors(trace), Snapshot()
        fakes = map_tensors(tensors.input, examples)
        importer = Importer(tensors, snapshot)
        on_cpu = all(x.device.type == "cpu" for x in leaves)
        try:
            with _settings(on_cpu), isolated(fn, examples, snapshot, tensors), importer:
                # The function may return a module's own container, which is about to be restored.
                returned = plain(fn(*fakes))
        except Exception as error:
            line = line_of(error)
            if refusal := tensors.refusal or (error if isinstance(error, AccyError) else None):
                raise refusal.at(line) from None
            message = f"PyTorch cannot trace the function: {type(error).__name__}: {error}"
            raise AccyError("bad_function", message, line) from error
        if tensors.refusal:
            raise tensors.refusal
        tensors.check_constants()
        outputs, results = flatten(plain(returned, lambda x: _result(tensors, x)))
        if not outputs:
            raise AccyError("no_result", "the function returns no tensor. End it with: return y")
        body = trace.finish(vars_of(outputs))
    inputs = tuple(map(Port.of, names, body.params))
    ports = tuple(map(Port.of, output_names(results), body.yields))
    name = program_name(type(fn) if isinstance(fn, torch.nn.Module) else fn)
    program = prune(Program(name, body, freedoms, inputs, ports, arguments, results))
    verify(program)
    return Imported(program, snapshot, tensors)


def _argument(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        raise AccyError("bad_operand", "an example is a NumPy array. Use torch.from_numpy(x).")
    return leaf if isinstance(leaf, torch.Tensor) else None


def _result(tensors: Tensors, leaf: Any) -> Node | None:
    if isinstance(leaf, torch.Tensor):
        return tensors.read(leaf)
    if type(leaf) in _NUMBER_FORMATS:
        return cast(leaf, _NUMBER_FORMATS[type(leaf)])
    if isinstance(leaf, np.ndarray | np.generic | complex):
        raise AccyError(
            "bad_operand", f"the function returns a {type(leaf).__name__}, not a tensor"
        )
    return None


def _with_signature(fn: Any) -> Any:
    """The function whose parameters name the inputs. PyTorch's built-in functions have none."""
    fn = fn.forward if isinstance(fn, torch.nn.Module) else fn
    try:
        if callable(fn):
            inspect.signature(fn)
    except ValueError:
        return lambda *args: None
    return fn


@contextlib.contextmanager
def _settings(on_cpu: bool) -> Iterator[None]:
    """Steer PyTorch away from the opaque kernels of oneDNN, cuDNN and fused GPU attention."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.backends.mkldnn.flags(enabled=False, allow_tf32=None))
        if not on_cpu:
            stack.enter_context(torch.backends.cudnn.flags(enabled=False))
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        # The trace belongs to this thread, so a backward pass must run on it too.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        # An op's error is raised to the user, who needs no log of it as well.
        log = logging.getLogger("torch._subclasses.fake_tensor")
        stack.callback(setattr, log, "disabled", log.disabled)
        log.disabled = True
        yield
