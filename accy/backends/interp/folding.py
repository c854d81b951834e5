"""One op evaluated on arrays, for the constant folder."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from accy import kernel as k
from accy.arithmetic import scalar_function
from accy.backends.interp.backend import BACKEND
from accy.backends.interp.launch import Launch, run
from accy.backends.interp.pure import ELEMENTARY
from accy.backends.interp.routine import Routine, prepare
from accy.expand import expand
from accy.ir import Array, Format, Target, Type, as_format, infer
from accy.ir.nodes import Attrs
from accy.kernel.values import emit
from accy.sanitizer import Storage


def evaluate(
    name: str, operands: Sequence[Array], attrs: Mapping[str, Any], target: Target
) -> Array:
    """An elementwise op on arrays that broadcast, with the bits that a kernel would compute."""
    operands = np.broadcast_arrays(*operands)
    formats = tuple(as_format(x.dtype) for x in operands)
    (result,), attrs = infer(name, "kernel", [Type(format) for format in formats], attrs)
    shape, count = operands[0].shape, operands[0].size
    if not count:
        return np.empty(shape, result.format.dtype)
    if name not in ELEMENTARY and not attrs.get("approx"):
        with np.errstate(all="ignore"):
            flat = [x.reshape(-1) for x in operands]
            return np.array(scalar_function(name, formats[0], attrs)(*flat)).reshape(shape)
    out, *inputs = (Storage(count * format.nbytes) for format in (result.format, *formats))
    for storage, x in zip(inputs, operands, strict=True):
        storage.upload(x.ravel())
    routine = _routine(name, (result.format, *formats), attrs, target)
    run(Launch(routine, (count, 1, 1), (1, 1, 1), [out, *inputs], {}))
    return out.download(result.format.dtype).reshape(shape)


@functools.lru_cache(maxsize=256)
def _routine(name: str, formats: tuple[Format, ...], attrs: Attrs, target: Target) -> Routine:
    @k.define(*map(k.buffer, formats), name=name)
    def kernel(out: k.Buffer, *inputs: k.Buffer) -> None:
        i = k.block_id()
        out[i] = emit(name, *(x[i] for x in inputs), **attrs)

    return prepare(expand(kernel, target, BACKEND.is_native), target)
