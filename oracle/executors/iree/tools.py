"""IREE's compiler and runner, each in its own process, since its code may write out of bounds.

A reproducer holds a copy of all that follows this docstring.
"""

import subprocess
import tempfile
from collections.abc import Sequence
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np

FLAGS = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-input-demote-f64-to-f32=false",
]
SECONDS = 60
ELEMENTS = {"bool": "i1", "bfloat16": "bf16", "float8_e4m3fn": "f8E4M3FN", "float8_e5m2": "f8E5M2"}


def compile_module(text: str) -> bytes:
    from iree.compiler import compile_str

    return bytes(compile_str(text, input_type="stablehlo", extra_args=FLAGS))


def run_module(binary: bytes, inputs: Sequence[Any], types: Sequence[Any]) -> list[Any]:
    """`types` has the dtype and the shape of each result."""
    tool = distribution("iree-base-runtime").locate_file("iree/_runtime_libs/iree-run-module")
    command = [str(tool), "--device=local-sync", "--module=main.vmfb", "--function=main"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "main.vmfb").write_bytes(binary)
        for at, x in enumerate(inputs):
            Path(folder, f"x{at}.bin").write_bytes(x.tobytes())
            plain = f"{'f' if x.dtype.kind == 'f' else 'i'}{8 * x.dtype.itemsize}"
            spelled = "x".join([*map(str, x.shape), ELEMENTS.get(x.dtype.name, plain)])
            command.append(f"--input={spelled}=@x{at}.bin")
        command += [f"--output=@y{at}.bin" for at in range(len(types))]
        subprocess.run(command, cwd=folder, check=True, capture_output=True, timeout=SECONDS)
        return [
            np.frombuffer(Path(folder, f"y{at}.bin").read_bytes(), dtype).reshape(shape)
            for at, (dtype, shape) in enumerate(types)
        ]
