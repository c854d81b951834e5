"""Turning the arguments of a compiled Triton kernel into a launch on the emulator."""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import triton
from triton.backends.nvidia.driver import make_tensordesc_arg
from triton.runtime import _allocation

from accy.backends.ptx.entries import read_entry
from accy.ir import WARP, AccyError, i64
from accy.ir.launches import as_grid
from accy.ptx_kernel import PtxKernel, PtxParam
from accy.runtime.handles import Module
from fakegpu.compilers.triton import labelled, param_of
from fakegpu.session import calls
from fakegpu.session.gpu import driver
from fakegpu.session.journal import refuse
from fakegpu.session.launches import launch

# A parameter, and its value as an integer or as bytes.
_Argument = tuple[PtxParam, int | bytes]


class KernelError(RuntimeError):
    """A launch that stopped or could not run, and that is already in the run's report."""


def refusal(what: str, why: str) -> KernelError:
    refuse(what, why)
    return KernelError(f"accy emulate: {what} could not run: {why}")


class Launcher:
    def __init__(self, source: Any, metadata: Any) -> None:
        self._signature, self._metadata = source.signature, metadata
        self._loaded: tuple[PtxKernel, Module, dict[str, int]] | None = None

    def __call__(self, x: int, y: int, z: int, stream: int, ptx: bytes, *rest: Any) -> None:
        _, launch_metadata, enter_hook, exit_hook, *args = rest
        if enter_hook is not None:
            enter_hook(launch_metadata)
        if min(x, y, z) > 0:
            self._launch((int(x) * self._metadata.num_ctas, int(y), int(z)), stream, ptx, args)
        if exit_hook is not None:
            exit_hook(launch_metadata)

    def _launch(self, grid: tuple[int, int, int], stream: int, ptx: bytes, args: list[Any]) -> None:
        metadata, gpu = self._metadata, driver()
        try:
            as_grid(grid)
        except AccyError as error:
            raise RuntimeError(f"Triton Error [CUDA]: invalid argument: {error}") from None
        descriptors = iter(getattr(metadata, "tensordesc_meta", None) or ())
        given = [
            each
            for (name, type), arg in zip(self._signature.items(), args, strict=True)
            for each in _flattened(str(name), type, arg, descriptors)
        ]
        scratch = None
        if nbytes := metadata.global_scratch_size * math.prod(grid):
            scratch = _allocation._allocator.get()(nbytes, metadata.global_scratch_align, 0)
        given.append((PtxParam("global_scratch", None, True), _address("scratch", scratch)))
        given.append((PtxParam("profile_scratch", None, True), 0))
        with gpu.lock:
            kernel, module, variables = self._loaded = self._loaded or self._load(ptx.decode())
            sizes = [each.nbytes for each in module.loaded.program.params]
            if len(sizes) != len(given):
                raise refusal(f"kernel {kernel.name}", "it has parameters that accy does not know")
            call = calls.Call(
                replace(kernel, params=tuple(param for param, _ in given)),
                grid,
                (metadata.num_warps * WARP, 1, 1),
                metadata.shared,
                tuple(map(_as_bytes, (value for _, value in given), sizes)),
                variables,
                cluster=(metadata.num_ctas, 1, 1) if metadata.num_ctas > 1 else None,
                is_cooperative=getattr(metadata, "launch_cooperative_grid", False),
            )
            try:
                with gpu.watch.paused():
                    work = launch(gpu.emulator, module, call, gpu.heap.storages())
            except AccyError as error:
                raise KernelError(f"accy emulate: {error.kind}: {error}") from None
            torch = sys.modules.get("torch")
            queue = gpu.stream_on(torch.cuda.current_device() if torch else 0, stream or 0)
            gpu.submit(queue, work, is_dependent=metadata.launch_pdl)

    def _load(self, text: str) -> tuple[PtxKernel, Module, dict[str, int]]:
        gpu, what = driver(), f"kernel {self._metadata.name}"
        try:
            kernel = read_entry(gpu.machine.misrounded(labelled(text)))
            module, variables = calls.load(gpu.emulator, kernel)
        except AccyError as error:
            raise refusal(what, str(error)) from None
        blocks = {name: gpu.heap.place(x, "variable", self, 0) for name, x in variables.items()}
        return kernel, module, {name: block.address for name, block in blocks.items()}


def _flattened(name: str, type: Any, arg: Any, descriptors: Iterator[Any]) -> Iterator[_Argument]:
    """The parameters that Triton's compiler makes of one argument."""
    if isinstance(type, tuple):
        for at, (own, each) in enumerate(zip(type, arg, strict=True)):
            yield from _flattened(f"{name}[{at}]", own, each, descriptors)
    elif type.startswith("tensordesc"):
        unused = [None] * (len(inspect.signature(make_tensordesc_arg).parameters) - 2)
        first, *numbers = make_tensordesc_arg(arg, next(descriptors, None), *unused)
        element = type.partition("<")[2].partition("[")[0]
        if isinstance(first, bytes):
            yield PtxParam(name, None), first
        else:
            yield param_of(name, f"*{element}"), _address(name, first)
        yield from ((PtxParam(f"{name}.{at}", i64), int(x)) for at, x in enumerate(numbers))
    elif type != "constexpr":
        param = param_of(name, type)
        if param.is_pointer:
            yield param, _address(name, arg)
        elif param.format and param.format.is_float:
            yield param, param.format.encode(float(arg))
        else:
            yield param, int(arg)


def _address(name: str, arg: Any) -> int:
    if arg is None or isinstance(arg, int):
        return arg or 0
    while isinstance(arg, triton.runtime.jit.TensorWrapper):
        arg = arg.base
    torch = sys.modules.get("torch")
    if not (torch and isinstance(arg, torch.Tensor)):
        return int(arg.data_ptr())
    from fakegpu.torch_cuda import tensors

    if tensors.place_of(arg) != tensors.HOST:
        return tensors.address_of(arg)
    if not arg.numel():
        return 0
    raise ValueError(f"Pointer argument {name!r} cannot be accessed from Triton (cpu tensor?)")


def _as_bytes(value: int | bytes, size: int) -> bytes:
    return value if isinstance(value, bytes) else (value % 256**size).to_bytes(size, "little")
