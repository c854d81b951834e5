"""A small stand-in for `cuda.bindings.driver` that keeps the driver API's documented rules.

Kernels run on the emulator. Where there is no real driver, each call is first made on the real
bindings, which convert its arguments before they find that out; so a wrong type fails here too.
"""

import contextlib
import ctypes
import functools
import itertools
import threading

import numpy as np
from cuda.bindings import driver as real

import accy
from accy.backends.ptx.symbols import user_name

_FAULTS = {
    "assertion": "ASSERT",
    "out_of_bounds": "ILLEGAL_ADDRESS",
    "misaligned": "MISALIGNED_ADDRESS",
}
# The real bindings hold a lock while they look for the driver, so a finalizer must not enter them.
_in_real_bindings = threading.Lock()


class Refused(Exception):
    pass


@functools.cache
def has_real_driver():
    try:
        real.cuInit(0)
    except RuntimeError:
        return False
    return True


def entry_point(results=0, needs_context=True):
    def decorate(method):
        def call(self, *arguments):
            if self.tries_real_bindings and _in_real_bindings.acquire(blocking=False):
                with contextlib.suppress(RuntimeError):
                    try:
                        getattr(real, method.__name__)(*arguments)
                    finally:
                        _in_real_bindings.release()
            try:
                self.require(self.is_initialized or method.__name__ == "cuInit", "NOT_INITIALIZED")
                if needs_context:
                    self.require(self.stack and self.retained, "INVALID_CONTEXT")
                    self.require(not self.fault, self.fault)
                found = method(self, *arguments)
            except Refused as refusal:
                return getattr(real.CUresult, f"CUDA_ERROR_{refusal}"), *[None] * results
            return real.CUresult.CUDA_SUCCESS, *([found] if results == 1 else found or ())

        return call

    return decorate


class MockDriver:
    CUresult, CUjit_option = real.CUresult, real.CUjit_option
    CUdevice_attribute, CUfunction_attribute = real.CUdevice_attribute, real.CUfunction_attribute

    def __init__(self, sm=90, gpus=1, shared_limit=227 * 1024):
        self.attributes = {"MAJOR": sm // 10, "MINOR": sm % 10, "OPTIN": shared_limit}
        self.gpus, self.retained, self.is_initialized, self.fault = gpus, 0, False, None
        self.emu, self.numbers = accy.device("emu"), itertools.count(1)
        self.memory, self.modules, self.shared_limits = {}, {}, {}
        self.tries_real_bindings = not has_real_driver()
        self._local = threading.local()

    @property
    def stack(self):
        return vars(self._local).setdefault("stack", [])

    def require(self, condition, error="INVALID_VALUE"):
        if not condition:
            raise Refused(error)

    def _keep(self, table, value):
        handle = next(self.numbers) << 32
        table[handle] = value
        return handle

    def _bytes(self, address, count):
        storage, start = self.memory[address >> 32 << 32].storage, address % 2**32
        self.require(0 < count <= storage.nbytes - start)
        storage.marks = None
        return storage.data[start : start + count]

    @entry_point(needs_context=False)
    def cuInit(self, flags):
        self.require(self.gpus, "NO_DEVICE")
        self.is_initialized = True

    @entry_point(1, needs_context=False)
    def cuDeviceGetCount(self):
        return self.gpus

    @entry_point(1, needs_context=False)
    def cuDeviceGet(self, ordinal):
        return real.CUdevice(ordinal)

    @entry_point(1, needs_context=False)
    def cuDeviceGetAttribute(self, attribute, gpu):
        return self.attributes[attribute.name.rpartition("_")[2]]

    @entry_point(1, needs_context=False)
    def cuDevicePrimaryCtxRetain(self, gpu):
        self.retained += 1
        return real.CUcontext(1)

    @entry_point(needs_context=False)
    def cuDevicePrimaryCtxRelease(self, gpu):
        self.retained -= 1

    @entry_point(needs_context=False)
    def cuCtxPushCurrent(self, context):
        self.stack.append(context)

    @entry_point(1, needs_context=False)
    def cuCtxPopCurrent(self):
        return self.stack.pop()

    @entry_point()
    def cuCtxSynchronize(self):
        pass

    @entry_point(1)
    def cuMemAlloc(self, nbytes):
        self.require(nbytes)
        self.require(nbytes < 2**30, "OUT_OF_MEMORY")
        return real.CUdeviceptr(self._keep(self.memory, self.emu.alloc(accy.u8, nbytes)))

    @entry_point()
    def cuMemFree(self, pointer):
        del self.memory[int(pointer)]

    @entry_point()
    def cuMemcpyHtoD(self, to, host, count):
        self._bytes(to, count)[:] = np.frombuffer(ctypes.string_at(host, count), np.uint8)

    @entry_point()
    def cuMemcpyDtoH(self, host, source, count):
        ctypes.memmove(host, self._bytes(source, count).ctypes.data, count)

    @entry_point()
    def cuMemcpyDtoD(self, to, source, count):
        self.require(abs(to - source) >= count)
        self._bytes(to, count)[:] = self._bytes(source, count)

    @entry_point(1)
    def cuModuleLoadDataEx(self, image, count, options, values):
        self.require(image.endswith(b"\0") and count == len(options) == len(values))
        try:
            module = self.emu.load(image[:-1].decode())
        except accy.AccyError as error:
            log = values[options.index(real.CUjit_option.CU_JIT_ERROR_LOG_BUFFER)]
            log[: len(error.message)] = error.message.encode()
            raise Refused("INVALID_PTX") from None
        return real.CUmodule(self._keep(self.modules, module))

    @entry_point()
    def cuModuleUnload(self, handle):
        globals = self.modules.pop(int(handle)).globals.values()
        self.memory = {at: each for at, each in self.memory.items() if each not in globals}

    @entry_point(1)
    def cuModuleGetFunction(self, handle, name):
        module = self.modules[int(handle)]
        self.require(name.decode() == module.loaded.program.function.name, "NOT_FOUND")
        return real.CUfunction(int(handle))

    @entry_point(2)
    def cuModuleGetGlobal(self, handle, name):
        module = self.modules[int(handle)]
        self.require(name.decode() in (each.name for each in module.loaded.storage), "NOT_FOUND")
        buffer = module.globals[user_name(name.decode())]
        return real.CUdeviceptr(self._keep(self.memory, buffer)), buffer.nbytes

    def _sizes(self, function):
        return [each.nbytes for each in self.modules[int(function)].loaded.program.function.params]

    @entry_point(2)
    def cuFuncGetParamInfo(self, function, index):
        self.require(index < len(self._sizes(function)))
        return 8 * index, self._sizes(function)[index]

    @entry_point(1)
    def cuFuncGetAttribute(self, attribute, function):
        assert attribute == real.CUfunction_attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
        return self.modules[int(function)].static_shared_bytes

    @entry_point()
    def cuFuncSetAttribute(self, function, attribute, nbytes):
        assert attribute.name == "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES"
        static = self.modules[int(function)].static_shared_bytes
        self.require(static + nbytes <= self.attributes["OPTIN"])
        self.shared_limits[int(function)] = nbytes

    @entry_point()
    def cuLaunchKernel(self, function, *arguments):
        *shape, shared, _stream, pointers, _extra = arguments
        module, args = self.modules[int(function)], []
        default = 48 * 1024 - module.static_shared_bytes
        self.require(shared <= self.shared_limits.get(int(function), default))
        for i, size in enumerate(self._sizes(function)):
            data = ctypes.string_at(ctypes.c_void_p.from_address(pointers + 8 * i).value, size)
            value = np.frombuffer(data, f"u{size}")[0]
            args.append(self.memory.get(int(value), value))
        try:
            self.emu.launch(module, grid=shape[:3], block=shape[3:], args=args, shared_bytes=shared)
        except accy.AccyError as error:
            self.fault = _FAULTS[error.kind]
