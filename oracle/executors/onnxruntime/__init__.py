"""The executor `onnxruntime`: `accy.to_onnx`, run by ONNX Runtime's CPU provider."""

from __future__ import annotations

import ctypes
import functools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from accy.host.extras import EXTRAS, require_extra
from accy.interop.onnx import refusal, to_onnx
from accy.ir import AccyError, Array, Op, Program, Target
from oracle.executors.interface import Due, Executor, SkipError
from oracle.executors.onnxruntime import deviations
from oracle.executors.onnxruntime.reproducer import script
from oracle.executors.samples import sample

_ONLY_FATAL = 4


class OnnxRuntime(Executor):
    name = "onnxruntime"
    freedoms = deviations.FREEDOMS
    ulps = deviations.ULPS
    open_cases = deviations.OPEN_CASES

    def __init__(self, target: Target | None = None) -> None:
        require_extra("onnx", "the executor onnxruntime", kind="no_device")
        self._version = f"onnxruntime {(EXTRAS['onnx'].installed() or {})['onnxruntime']}"
        self.description = f"ONNX on the CPU provider ({self._version})"

    def run(self, program: Program, inputs: Sequence[Array]) -> Sequence[Array]:
        from onnx.helper import np_dtype_to_tensor_dtype, tensor_dtype_to_np_dtype
        from onnxruntime import OrtValue

        # Its conversions from and to NumPy lack bf16 and the 8-bit floats, so bytes are passed.
        feeds = {
            f"x{at}": OrtValue.ortvalue_from_numpy_with_onnx_type(
                np.array(x, order="C"), np_dtype_to_tensor_dtype(x.dtype)
            )
            for at, x in enumerate(inputs)
        }
        try:
            results = _optimised(_numbered(program)).run_with_ort_values(None, feeds)
        except _errors() as error:
            raise _failure(str(error), _numbered(program)) from None
        return [
            np.frombuffer(
                ctypes.string_at(x.data_ptr(), x.tensor_size_in_bytes()),
                tensor_dtype_to_np_dtype(x.element_type()),
            ).reshape(x.shape())
            for x in results
        ]

    def refusal(self, op: Op) -> str:
        if op.regions or op.name == "constant":
            return ""
        return refusal(op) or _missing_kernel(sample(op))

    def reproducer(self, program: Program, inputs: Sequence[Array], due: Due | None) -> str:
        return script(to_onnx(_numbered(program)), program, inputs, due, self._version)


def _numbered(program: Program) -> Program:
    """Its inputs are called x0, x1 and so on."""
    return Program.of("program", program.body, program.math)


def _session(program: Program, *, optimises: bool) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ONLY_FATAL
    options.intra_op_num_threads = 1  # the run's own workers already fill the cores
    if not optimises:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    model = to_onnx(program).SerializeToString()
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


# The search for a fault's site loads the same single ops for one set of inputs after another.
@functools.lru_cache(maxsize=128)
def _optimised(program: Program) -> Any:
    return _session(program, optimises=True)


def _errors() -> tuple[type[Exception], ...]:
    from onnxruntime.capi import onnxruntime_pybind11_state as state

    names = "Fail InvalidArgument InvalidGraph NotImplemented RuntimeException"
    return tuple(getattr(state, name) for name in names.split())


def _failure(message: str, program: Program) -> Exception:
    """A skip if a kernel is lacking. Otherwise the error's kind tells one fault from another."""
    if lacking := re.search(r"(\w+) data type is not supported with (\w+)", message):
        return SkipError(f"ONNX Runtime's {lacking[2]} cannot combine values of {lacking[1]}")
    # A node without a kernel is a fault if the optimiser made it.
    if reason := _missing_kernel(program):
        return SkipError(reason)
    status = re.search(r": ([A-Z_]+) :", message)
    node = re.search(r"(?:while running|implementation for|find kernel for) ([\w.]+)", message)
    return AccyError(" of ".join(each[1] for each in (status, node) if each) or "failure", message)


@functools.lru_cache(maxsize=4096)
def _missing_kernel(program: Program) -> str:
    """The reason why the program does not load as it is written, if that is a lack of a kernel."""
    try:
        _session(program, optimises=False)
    except _errors() as error:
        if node := re.search(r"Could not find an implementation for (\w+)", str(error)):
            formats = dict.fromkeys(str(port.format) for port in program.inputs + program.outputs)
            return f"ONNX Runtime has no kernel of {node[1]} for {' and '.join(formats)}"
    return ""
