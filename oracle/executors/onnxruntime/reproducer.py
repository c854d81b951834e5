"""Write a case as a script that needs only ONNX and ONNX Runtime."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from accy.ir import Array, Program
from oracle.executors import reproducer
from oracle.executors.interface import Due

_HEADER = """
import ctypes

import numpy as np
import onnx
import onnxruntime
from onnx.helper import np_dtype_to_tensor_dtype, tensor_dtype_to_np_dtype
"""
_RUN = """
model = onnx.parser.parse_model(MODEL)
for name, x in zip(CONSTANTS, inputs[len(model.graph.input) :]):
    model.graph.initializer.append(onnx.numpy_helper.from_array(x, name))
onnx.checker.check_model(model, full_check=True)

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
wrap = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type
feeds = {
    port.name: wrap(np.array(x, order="C"), np_dtype_to_tensor_dtype(x.dtype))
    for port, x in zip(model.graph.input, inputs)
}
results = [
    np.frombuffer(
        ctypes.string_at(x.data_ptr(), x.tensor_size_in_bytes()),
        tensor_dtype_to_np_dtype(x.element_type()),
    ).reshape(x.shape())
    for x in session.run_with_ort_values(None, feeds)
]
"""


def script(
    model: Any, program: Program, inputs: Sequence[Array], due: Due | None, version: str
) -> str:
    """It takes the initializers out of `model`, since ONNX's text does not keep all their bits."""
    import onnx

    constants = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    model.graph.ClearField("initializer")
    return reproducer.script(
        program,
        [*inputs, *constants.values()],
        due,
        compiler="ONNX Runtime on the CPU",
        seen_with=version,
        version='f"onnxruntime {onnxruntime.__version__}"',
        header=f'{_HEADER}\nMODEL = r"""\n{onnx.printer.to_text(model)}\n"""\n'
        f"CONSTANTS = {list(constants)}  # their values follow the inputs",
        run=_RUN,
    )
