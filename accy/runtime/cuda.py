"""A real GPU, through NVIDIA's driver API."""

from __future__ import annotations

import ctypes
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from accy.backends import Code
from accy.backends.ptx import BACKEND
from accy.backends.ptx.entries import check_argument_size, choose_entry, declared_format
from accy.backends.ptx.symbols import global_identifier, user_name
from accy.ir import TARGETS, AccyError, Array, Format, GpuTarget, Target
from accy.ptx_kernel import Descriptor
from accy.runtime.device import Device, out_of_memory
from accy.runtime.driver import Owned, open_context
from accy.runtime.handles import Buffer, Dispatch, Module, Param
from accy.tensor.dlpack import GpuArray

_LOG_BYTES = 16_384
_DECLARED_GLOBAL = re.compile(r"\.(?:global|const)\s+(?:\.align\s+\d+\s+)?\.(\w+)\s+([\w$]+)")
# Cooperative groups find their grid's barrier through these registers.
_GRID_BARRIER = re.compile(r"%envreg[12]\b")
_TENSOR_MAP_BYTES = 128


# For each of a module's globals by its user's name, its symbol and its format.
_Symbols: TypeAlias = Mapping[str, tuple[str, Format]]


@dataclass(frozen=True)
class _Memory:
    address: int
    owner: Owned | GpuArray


@dataclass
class _Function:
    handle: Any
    module: Owned
    param_sizes: tuple[int, ...] | None = None
    dynamic_shared_limit: int = 0
    may_sync_grid: bool = False


class CudaDevice(Device):
    """Launches are queued on the default stream, so a fault surfaces at a later call."""

    backend = BACKEND
    host_cost = 0

    def __init__(self, target: Target | None = None, ordinal: int = 0) -> None:
        self.name = f"cuda:{ordinal}" if ordinal else "cuda"
        self.ordinal = ordinal
        self._context = context = open_context(ordinal)
        self.gpu = context.describe()
        sm = self.gpu.sm
        runnable = [t for t in TARGETS.values() if isinstance(t, GpuTarget) and t.runs_on(sm)]
        if not runnable:
            raise AccyError("no_device", f"GPU {ordinal} is sm_{sm}; accy needs sm_75 or later")
        if target is not None and not (isinstance(target, GpuTarget) and target.runs_on(sm)):
            raise AccyError(
                "unsupported", f"GPU {ordinal} is sm_{sm}, and cannot run {target.name}"
            )
        target = target or max(runnable, key=lambda each: each.sm)
        # Some GPUs have less shared memory than the older architecture whose code they run.
        room = context.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.target = replace(target, max_shared_bytes=min(room, target.max_shared_bytes))

    def synchronize(self) -> None:
        self._context.run("cuCtxSynchronize")

    def time(self, work: Callable[[], object]) -> float:
        """The GPU's seconds from before all that `work` queues until after it, idle ones too."""
        context = self._context
        start, end = (
            Owned(context, "cuEventDestroy", context.run("cuEventCreate", 0)) for _ in range(2)
        )
        context.run("cuEventRecord", start.handle, 0)
        work()
        with context.current():
            context.call("cuEventRecord", end.handle, 0)
            context.call("cuEventSynchronize", end.handle)
            return float(context.call("cuEventElapsedTime", start.handle, end.handle)) / 1000

    def load_binary(self, cubin: bytes, entry: str) -> Module:
        """An entry of assembled code. As with PTX text, its parameters have only sizes."""
        return self._untyped(self._image(cubin), entry, {})

    def borrow(self, array: GpuArray) -> Buffer:
        if array.ordinal != self.ordinal:
            return super().borrow(array)
        return Buffer(self, array.format, math.prod(array.shape), _Memory(array.address, array))

    def _borrow_in_place(self, array: Array | GpuArray) -> Buffer:
        if isinstance(array, GpuArray) and array.ordinal == self.ordinal:
            return self.borrow(array)
        return super()._borrow_in_place(array)

    def lend(self, buffer: Buffer) -> tuple[int, int]:
        self._check(buffer)
        return self.ordinal, buffer.storage.address

    def clear(self, buffer: Buffer) -> None:
        """Unlike an upload, this does not wait for earlier launches."""
        self._check(buffer)
        if buffer.count:
            self._context.run("cuMemsetD8", buffer.storage.address, 0, buffer.nbytes)

    def _alloc(self, format: Format, count: int) -> _Memory:
        nbytes = max(1, count * format.nbytes)  # the driver refuses 0
        if nbytes >= 2**63:
            raise out_of_memory(format, count)
        pointer = self._context.run("cuMemAlloc", nbytes)
        return _Memory(int(pointer), Owned(self._context, "cuMemFree", pointer))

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
        if isinstance(buffer.storage.owner, Owned):
            buffer.storage.owner.release()

    def _load(self, code: Code) -> tuple[_Function, Mapping[str, Buffer]]:
        module = self._compile(code.text)
        handle = self._context.run("cuModuleGetFunction", module.handle, code.entry.encode())
        symbols = {
            op.attrs["name"]: (global_identifier(code.entry, op.attrs["name"]), op.result.format)
            for op in code.kernel.body.walk()
            if op.name == "global"
        }
        return _Function(handle, module), self._globals(module, symbols)

    def _load_text(self, text: str, entry: str | None) -> Module:
        module = self._compile(text)
        code = re.sub(r"//[^\n]*|/\*.*?\*/|\"[^\"\n]*\"", " ", text, flags=re.S)
        entry = choose_entry(re.findall(r"\.entry\s+([\w$]+)", code), entry)
        symbols = {
            user_name(symbol): (symbol, declared_format(type))
            for type, symbol in _DECLARED_GLOBAL.findall(code)
        }
        loaded = self._untyped(module, entry, symbols)
        loaded.loaded.may_sync_grid = bool(_GRID_BARRIER.search(code))
        return loaded

    def _untyped(self, module: Owned, entry: str, symbols: _Symbols) -> Module:
        context = self._context
        with context.current():
            found = context.ask("NOT_FOUND", "cuModuleGetFunction", module.handle, entry.encode())
            if found is None:
                raise AccyError("no_kernel", f"there is no entry {entry!r}")
            (handle,), sizes = found, list[int]()
            # The driver gives no count: it refuses the index after the last.
            while info := context.ask("INVALID_VALUE", "cuFuncGetParamInfo", handle, len(sizes)):
                sizes.append(info[1])
            attribute = context.driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
            shared = context.call("cuFuncGetAttribute", attribute, handle)
        params = tuple(Param(str(i), None) for i in range(len(sizes)))
        function, globals = _Function(handle, module, tuple(sizes)), self._globals(module, symbols)
        return Module(self, user_name(entry), params, function, globals, static_shared_bytes=shared)

    def _compile(self, text: str) -> Owned:
        return self._image(text.removeprefix("\ufeff").encode() + b"\0")

    def _image(self, image: bytes) -> Owned:
        option = self._context.driver.CUjit_option
        log = bytearray(_LOG_BYTES)
        options = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        try:
            handle = self._context.run("cuModuleLoadDataEx", image, 2, options, [log, len(log)])
        except AccyError as error:
            words = log.partition(b"\0")[0].decode(errors="replace").strip()
            raise AccyError(error.kind, f"{error.message}\n{words}".strip()) from None
        return Owned(self._context, "cuModuleUnload", handle)

    def _globals(self, module: Owned, symbols: _Symbols) -> dict[str, Buffer]:
        """Those that the driver exports, which one declared inside a function is not."""
        context, buffers = self._context, {}
        with context.current():
            for name, (symbol, format) in symbols.items():
                arguments = module.handle, symbol.encode()
                if found := context.ask("NOT_FOUND", "cuModuleGetGlobal", *arguments):
                    storage, count = _Memory(int(found[0]), module), found[1] // format.nbytes
                    buffers[name] = Buffer(self, format, count, storage, is_borrowed=True)
        return buffers

    def _launch(self, dispatch: Dispatch) -> None:
        module, context = dispatch.module, self._context
        values = [
            np.array(arg.storage.address + arg.offset, np.uint64)
            if isinstance(arg, Buffer)
            else np.array(arg)
            for arg in dispatch.args
        ]
        for descriptor in dispatch.descriptors:
            values[descriptor.at] = self._tensor_map(descriptor, values[descriptor.at], dispatch)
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
            launch = module.loaded.handle, *shape, 0, arguments
            if module.loaded.may_sync_grid and self._is_resident(dispatch):
                answer = context.ask("INVALID_VALUE", "cuLaunchCooperativeKernel", *launch)
            else:
                answer = context.ask("INVALID_VALUE", "cuLaunchKernel", *launch, 0)
            if answer is None:
                raise AccyError(
                    "bad_launch", f"the driver refuses block={dispatch.block} for {module.name}"
                )

    def _is_resident(self, dispatch: Dispatch) -> bool:
        """Whether all its blocks fit on the GPU at once. If not, a grid's barrier traps."""
        context, function = self._context, dispatch.module.loaded.handle
        shape = math.prod(dispatch.block), dispatch.shared_bytes
        each = context.call("cuOccupancyMaxActiveBlocksPerMultiprocessor", function, *shape)
        return math.prod(dispatch.grid) <= int(each) * context.attribute("MULTIPROCESSOR_COUNT")

    def _tensor_map(self, descriptor: Descriptor, address: Array, dispatch: Dispatch) -> Array:
        driver, layout = self._context.driver, descriptor.layout(dispatch.args)
        types = driver.cuuint64_t, driver.cuuint64_t, driver.cuuint32_t, driver.cuuint32_t
        with self._context.current():
            encoded = self._context.call(
                "cuTensorMapEncodeTiled",
                driver.CUtensorMapDataType(descriptor.type),
                len(descriptor.box),
                int(address),
                # The driver wants an array of strides even where it reads none.
                *([type(x) for x in each or [0]] for type, each in zip(types, layout, strict=True)),
                driver.CUtensorMapInterleave(0),
                driver.CUtensorMapSwizzle(descriptor.swizzle),
                driver.CUtensorMapL2promotion(0),
                driver.CUtensorMapFloatOOBfill(0),
            )
        return np.frombuffer(ctypes.string_at(encoded.getPtr(), _TENSOR_MAP_BYTES), np.uint8)

    def _allow_shared(self, function: _Function, nbytes: int) -> None:
        """A function must ask before it can have more than 48 KB in all."""
        context = self._context
        if nbytes <= function.dynamic_shared_limit:
            return
        attributes = context.driver.CUfunction_attribute
        limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        context.call("cuFuncSetAttribute", function.handle, limit, nbytes)
        function.dynamic_shared_limit = nbytes
