"""A real GPU, through NVIDIA's driver API. The bindings are imported when one is opened."""

from __future__ import annotations

import importlib
import math
import re
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from accy.backends import Code
from accy.backends.ptx import BACKEND
from accy.backends.ptx.symbols import (
    check_argument_size,
    choose_entry,
    declared_format,
    global_identifier,
    user_name,
)
from accy.ir import TARGETS, AccyError, Array, Format, GpuTarget, Target
from accy.runtime.device import Buffer, Device, Dispatch, Module, Param, out_of_memory
from accy.tensor.dlpack import GpuArray

# An error that is not here has the kind "driver".
_KINDS = {
    "CUDA_ERROR_ASSERT": "assertion",
    "CUDA_ERROR_ILLEGAL_ADDRESS": "out_of_bounds",
    "CUDA_ERROR_INVALID_ADDRESS_SPACE": "out_of_bounds",
    "CUDA_ERROR_MISALIGNED_ADDRESS": "misaligned",
    "CUDA_ERROR_LAUNCH_TIMEOUT": "timeout",
    "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES": "bad_launch",
    "CUDA_ERROR_OUT_OF_MEMORY": "out_of_memory",
    "CUDA_ERROR_INVALID_PTX": "bad_ptx",
    "CUDA_ERROR_INVALID_IMAGE": "bad_ptx",
    "CUDA_ERROR_NO_BINARY_FOR_GPU": "unsupported",
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": "unsupported",
}
_POISONING = ("assertion", "out_of_bounds", "misaligned", "timeout")
_LOG_BYTES = 16_384
_DECLARED_GLOBAL = re.compile(r"\.(?:global|const)\s+(?:\.align\s+\d+\s+)?\.(\w+)\s+([\w$]+)")


class _Context:
    """A GPU's primary context, which PyTorch and others share. It outlives all that is in it."""

    def __init__(self, driver: Any, ordinal: int) -> None:
        self.driver = driver
        self.call("cuInit", 0)
        count = self.call("cuDeviceGetCount")
        if not 0 <= ordinal < count:
            raise AccyError("no_device", f"there is no GPU {ordinal}; the driver sees {count}")
        self.gpu = self.call("cuDeviceGet", ordinal)
        self.handle = self.call("cuDevicePrimaryCtxRetain", self.gpu)
        weakref.finalize(self, driver.cuDevicePrimaryCtxRelease, self.gpu).atexit = False

    def call(self, function: str, *arguments: Any) -> Any:
        """What a driver function gives after its status: nothing, a value or a list of them."""
        status, *results = getattr(self.driver, function)(*arguments)
        if status != self.driver.CUresult.CUDA_SUCCESS:
            kind = _KINDS.get(status.name, "driver")
            advice = "; the GPU cannot be used again in this process" * (kind in _POISONING)
            raise AccyError(kind, f"{function} failed with {status.name}{advice}")
        return results[0] if len(results) == 1 else results

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make it current on the calling thread, and then put back whatever was."""
        self.call("cuCtxPushCurrent", self.handle)
        try:
            yield
        finally:
            self.driver.cuCtxPopCurrent()

    def run(self, function: str, *arguments: Any) -> Any:
        with self.current():
            return self.call(function, *arguments)

    def attribute(self, name: str) -> int:
        attribute = getattr(self.driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.call("cuDeviceGetAttribute", attribute, self.gpu))

    def release(self, function: str, handle: Any) -> None:
        # Launches may still be using it. After a fault nothing can be released, and the fault
        # stays for the next call to report.
        with suppress(AccyError), self.current():
            self.call("cuCtxSynchronize")
            self.call(function, handle)


class _Owned:
    """Memory or a module, released at the latest when the last reference to it goes."""

    def __init__(self, context: _Context, releaser: str, handle: Any) -> None:
        self.handle = handle
        self.release = weakref.finalize(self, context.release, releaser, handle)
        self.release.atexit = False


@dataclass(frozen=True)
class _Memory:
    address: int
    owner: _Owned | GpuArray


@dataclass
class _Function:
    handle: Any
    module: _Owned
    param_sizes: tuple[int, ...] | None = None
    dynamic_shared_limit: int = 0


def _open(ordinal: int) -> _Context:
    try:
        return _Context(importlib.import_module("cuda.bindings.driver"), ordinal)
    except ImportError:
        reason = "cuda-bindings is not installed"
    except RuntimeError:
        reason = "no NVIDIA driver is installed"
    except AccyError as error:
        reason = error.message
    raise AccyError("no_device", f"cuda is not available: {reason}. emu runs PTX with no GPU.")


class CudaDevice(Device):
    """Launches are queued on the default stream, so a fault surfaces at a later call."""

    backend = BACKEND

    def __init__(self, target: Target | None = None, ordinal: int = 0) -> None:
        self.name = f"cuda:{ordinal}" if ordinal else "cuda"
        self.ordinal = ordinal
        self._context = context = _open(ordinal)
        major, minor = (context.attribute(f"COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR"))
        sm = 10 * major + minor
        runnable = [t for t in TARGETS.values() if isinstance(t, GpuTarget) and t.sm <= sm]
        if not runnable:
            raise AccyError("no_device", f"GPU {ordinal} is sm_{sm}; accy needs sm_75 or later")
        if target is not None and not (isinstance(target, GpuTarget) and target.sm <= sm):
            raise AccyError(
                "unsupported", f"GPU {ordinal} is sm_{sm}, and cannot run {target.name}"
            )
        target = target or max(runnable, key=lambda each: each.sm)
        # Some GPUs have less shared memory than the older architecture whose code they run.
        room = context.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.target = replace(target, max_shared_bytes=min(room, target.max_shared_bytes))

    def synchronize(self) -> None:
        self._context.run("cuCtxSynchronize")

    def borrow(self, array: GpuArray) -> Buffer:
        if array.ordinal != self.ordinal:
            return super().borrow(array)
        return Buffer(self, array.format, math.prod(array.shape), _Memory(array.address, array))

    def lend(self, buffer: Buffer) -> tuple[int, int]:
        self._check(buffer)
        return self.ordinal, buffer.storage.address

    def _alloc(self, format: Format, count: int) -> _Memory:
        nbytes = max(1, count * format.nbytes)  # the driver refuses 0
        if nbytes >= 2**63:
            raise out_of_memory(format, count)
        pointer = self._context.run("cuMemAlloc", nbytes)
        return _Memory(int(pointer), _Owned(self._context, "cuMemFree", pointer))

    def _upload(self, buffer: Buffer, array: Array) -> None:
        if buffer.count:
            address = buffer.storage.address
            self._context.run("cuMemcpyHtoD", address, array.ctypes.data, buffer.nbytes)

    def _download(self, buffer: Buffer) -> Array:
        array = np.empty(buffer.count, buffer.format.dtype)
        if buffer.count:
            address = buffer.storage.address
            self._context.run("cuMemcpyDtoH", array.ctypes.data, address, buffer.nbytes)
        return array

    def _copy(self, to: Buffer, at: int, source: Buffer, start: int, count: int) -> None:
        size = to.format.nbytes
        destination, origin = to.storage.address + at * size, source.storage.address + start * size
        if abs(destination - origin) >= count * size:
            self._context.run("cuMemcpyDtoD", destination, origin, count * size)
            return
        # The driver promises nothing for ranges that overlap.
        between = self.alloc(to.format, count)
        self._copy(between, 0, source, start, count)
        self._copy(to, at, between, 0, count)
        self.free(between)

    def _free(self, buffer: Buffer) -> None:
        if isinstance(buffer.storage.owner, _Owned):
            buffer.storage.owner.release()

    def _load(self, code: Code) -> tuple[_Function, Mapping[str, Buffer]]:
        module = self._compile(code.text)
        handle = self._context.run("cuModuleGetFunction", module.handle, code.entry.encode())
        globals = {
            op.attrs["name"]: self._global(
                module, global_identifier(code.entry, op.attrs["name"]), op.result.format
            )
            for op in code.kernel.body.walk()
            if op.name == "global"
        }
        return _Function(handle, module), globals

    def _load_text(self, text: str, entry: str | None) -> Module:
        module = self._compile(text)
        code = re.sub(r"//[^\n]*|/\*.*?\*/|\"[^\"\n]*\"", " ", text, flags=re.S)
        entry = choose_entry(re.findall(r"\.entry\s+([\w$]+)", code), entry)
        context = self._context
        with context.current():
            handle = context.call("cuModuleGetFunction", module.handle, entry.encode())
            sizes = self._param_sizes(handle)
            attribute = context.driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
            shared = context.call("cuFuncGetAttribute", attribute, handle)
        globals = {}
        for type, symbol in _DECLARED_GLOBAL.findall(code):
            with suppress(AccyError):  # the driver does not export every variable
                globals[user_name(symbol)] = self._global(module, symbol, declared_format(type))
        params = tuple(Param(str(i), None) for i in range(len(sizes)))
        function = _Function(handle, module, sizes)
        return Module(self, user_name(entry), params, function, globals, static_shared_bytes=shared)

    def _param_sizes(self, function: Any) -> tuple[int, ...]:
        """The driver gives no count: it refuses the index after the last."""
        driver = self._context.driver
        sizes: list[int] = []
        while True:
            try:
                status, _, size = driver.cuFuncGetParamInfo(function, len(sizes))
            except RuntimeError:
                raise AccyError("unsupported", "PTX text needs a driver for CUDA 12.4") from None
            if status != driver.CUresult.CUDA_SUCCESS:
                return tuple(sizes)
            sizes.append(size)

    def _compile(self, text: str) -> _Owned:
        option = self._context.driver.CUjit_option
        log = bytearray(_LOG_BYTES)
        options = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        image = text.removeprefix("\ufeff").encode() + b"\0"
        try:
            handle = self._context.run("cuModuleLoadDataEx", image, 2, options, [log, len(log)])
        except AccyError as error:
            words = log.partition(b"\0")[0].decode(errors="replace").strip()
            raise AccyError(error.kind, f"{error.message}\n{words}".strip()) from None
        return _Owned(self._context, "cuModuleUnload", handle)

    def _global(self, module: _Owned, symbol: str, format: Format) -> Buffer:
        pointer, nbytes = self._context.run("cuModuleGetGlobal", module.handle, symbol.encode())
        storage = _Memory(int(pointer), module)
        return Buffer(self, format, nbytes // format.nbytes, storage, is_borrowed=True)

    def _launch(self, dispatch: Dispatch) -> None:
        module, context = dispatch.module, self._context
        values = [
            np.array(arg.storage.address, np.uint64) if isinstance(arg, Buffer) else np.array(arg)
            for arg in dispatch.args
        ]
        if module.loaded.param_sizes is not None:
            for param, value, size in zip(
                module.params, values, module.loaded.param_sizes, strict=True
            ):
                check_argument_size(module.name, param.name, value.nbytes, size)
        pointers = np.array([value.ctypes.data for value in values], np.uint64)
        shape = *dispatch.grid, *dispatch.block, dispatch.shared_bytes
        with context.current():
            self._allow_shared(module.loaded, dispatch.shared_bytes)
            arguments = pointers.ctypes.data if values else 0
            context.call("cuLaunchKernel", module.loaded.handle, *shape, 0, arguments, 0)

    def _allow_shared(self, function: _Function, nbytes: int) -> None:
        """A function must ask before it can have more than 48 KB in all."""
        context = self._context
        if nbytes <= function.dynamic_shared_limit:
            return
        attributes = context.driver.CUfunction_attribute
        limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        context.call("cuFuncSetAttribute", function.handle, limit, nbytes)
        function.dynamic_shared_limit = nbytes
