"""The interface of every device. Arguments are checked here, so all refuse in the same words."""

from __future__ import annotations

import itertools
import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from accy.backends import Backend, Code
from accy.host.float_mode import in_default_mode
from accy.host.memory import no_room, require_free, room_for
from accy.ir import (
    AccyError,
    Array,
    BufferType,
    Format,
    FormatLike,
    Kernel,
    Target,
    Type,
    as_format,
)
from accy.ir.launches import Extents, as_block, as_grid
from accy.ir.verifier import static_shared_bytes
from accy.passes.lowering import lower
from accy.ptx_kernel import PtxKernel
from accy.runtime.arguments import (
    Update,
    argument_error,
    as_scalar,
    in_argument,
    memory_of,
    require_count,
    rounded_if_f32,
    write_back,
    wrong_format,
)
from accy.runtime.handles import Buffer, Dispatch, Module, Param, View
from accy.runtime.views import allocations, in_place, layouts_of
from accy.tensor.arrays import admit, contiguous
from accy.tensor.dlpack import GpuArray
from accy.tile.definition import is_tile

_HANDLES = {Buffer: "a buffer from alloc, or an array for run", Module: "a module from load"}


class Device(ABC):
    """Allocates, copies and launches. A subclass supplies the methods with an underscore."""

    name: str
    target: Target
    backend: ClassVar[Backend]
    # How many bytes of the host's memory a byte of a buffer takes.
    host_cost: ClassVar[int] = 1
    # Whether a parameter with no type is a bare pointer, as it is in another compiler's kernel.
    takes_pointers: ClassVar[bool] = True
    _failed_assertion: AccyError | None = None

    def __repr__(self) -> str:
        return f"<accy device {self.name} for {self.target.name}>"

    def alloc(self, format: FormatLike, count: int) -> Buffer:
        """Uninitialised memory for `count` elements."""
        format = as_format(format)
        if not isinstance(count, numbers.Integral) or count < 0:
            raise AccyError("bad_shape", f"cannot allocate {count!r} elements")
        count = int(count)
        try:
            require_free(count * format.nbytes * self.host_cost)
            return Buffer(self, format, count, self._alloc(format, count))
        except MemoryError:
            raise out_of_memory(format, count) from None

    def upload(self, buffer: Buffer, array: Array) -> None:
        """Fill `buffer` from an array of its format and size, read in C order."""
        self._check(buffer)
        array = np.asarray(admit(array))
        if array.size != buffer.count:
            raise AccyError(
                "shape_mismatch",
                f"the array has {array.size} elements, but the buffer {buffer.count}. "
                "Allocate one of the array's size.",
            )
        self._upload(buffer, contiguous(self._admit(array, buffer.format)).reshape(-1))

    def clear(self, buffer: Buffer) -> None:
        """Set every bit to zero."""
        self._check(buffer)
        self.upload(buffer, np.zeros(buffer.count, buffer.format.dtype))

    def download(self, buffer: Buffer) -> Array:
        """A fresh flat array with the contents, after all earlier launches."""
        self._check(buffer)
        self._raise_failed_assertion()
        with room_for("a download", buffer.nbytes):
            return self._download(buffer)

    def wrap(self, array: Array) -> Buffer:
        """A buffer that holds `array`. A device that works in host memory makes no copy."""
        buffer = self.alloc(array.dtype, array.size)
        self.upload(buffer, array)
        return buffer

    def unwrap(self, buffer: Buffer) -> Array:
        """As `download`, but a device that works in host memory makes no copy."""
        return self.download(buffer)

    def borrow(self, array: GpuArray) -> Buffer:
        """A buffer that holds `array`. The GPU that it is on makes no copy."""
        return self.wrap(np.asarray(array))

    def lend(self, buffer: Buffer) -> tuple[int, int] | None:
        """The GPU's ordinal and the address, if other libraries can use `buffer` where it lies."""
        return None

    def copy(
        self, to: Buffer, source: Buffer, count: int | None = None, *, at: int = 0, start: int = 0
    ) -> None:
        """Copy `count` elements, by default all, from `source[start:]` to `to[at:]`."""
        self._check(to)
        self._check(source)
        count = source.count - start if count is None else count
        if not all(isinstance(number, numbers.Integral) for number in (count, at, start)):
            raise AccyError("bad_shape", "count, at and start must be ints")
        if to.format is not source.format:
            raise AccyError("format_mismatch", f"cannot copy {source.format} to {to.format}")
        if min(count, at, start) < 0 or at + count > to.count or start + count > source.count:
            raise AccyError("out_of_bounds", f"a copy of {count} elements overruns a buffer")
        if count:
            self._copy(to, at, source, start, count)

    def free(self, buffer: Buffer) -> None:
        self._check(buffer)
        if buffer.is_borrowed:
            raise AccyError("bad_handle", "this buffer belongs to a module, and cannot be freed")
        buffer.is_live = False
        self._free(buffer)
        buffer.storage = None

    @in_default_mode
    def load(self, kernel: Kernel | PtxKernel | Code | str, *, entry: str | None = None) -> Module:
        """Make a kernel ready to launch. A GPU takes PTX text too, with its `entry`."""
        if isinstance(kernel, str):
            return self._load_text(kernel, entry)
        if isinstance(kernel, PtxKernel):
            return _named(self._load_text(kernel.text, kernel.entry), kernel)
        if not isinstance(kernel, Kernel | Code):
            raise AccyError("no_kernel", f"a {type(kernel).__name__} is not a kernel")
        code = kernel if isinstance(kernel, Code) else lower(kernel, self.target, self.backend)
        if code.language != self.backend.language:
            raise AccyError("unsupported", f"{self.name} does not run {code.language} code")
        loaded, globals = self._load(code)
        module = self._module(code.kernel, loaded, globals)
        return replace(module, measured=code.measured, is_tile=is_tile(kernel))

    def _module(self, kernel: Kernel, loaded: Any, globals: Mapping[str, Buffer]) -> Module:
        params = tuple(map(Param, kernel.param_names, (var.type for var in kernel.body.params)))
        return Module(
            self,
            kernel.name,
            params,
            loaded,
            globals,
            kernel.grid,
            kernel.block,
            static_shared_bytes(kernel.body.walk()),
            is_tile=is_tile(kernel),
        )

    @in_default_mode
    def launch(
        self,
        module: Module,
        *,
        grid: Extents | None = None,
        block: Extents | None = None,
        args: Sequence[Any] = (),
        shared_bytes: int = 0,
    ) -> None:
        """Start a kernel on buffers and numbers. A fault may surface only at `synchronize`."""
        dispatch = self.prepare(module, grid, block, args, shared_bytes)
        try:
            with self._with_scratch(dispatch) as complete:
                self._launch(complete)
        except MemoryError as error:
            raise no_room(f"a launch of {module.name}", error) from None
        except AccyError as error:
            if not (module.is_tile and error.kind == "assertion"):
                raise
            self._failed_assertion = self._failed_assertion or error

    @contextmanager
    def _with_scratch(self, dispatch: Dispatch) -> Iterator[Dispatch]:
        """The launch, with any global memory that the kernel needs for itself."""
        foreign, args = dispatch.module.foreign, list(dispatch.args)
        if not (foreign and foreign.scratch_bytes):
            yield dispatch
            return
        scratch = self.alloc(np.uint8, foreign.scratch_bytes * math.prod(dispatch.grid))
        args[len(foreign.params)] = scratch
        try:
            yield replace(dispatch, args=tuple(args))
        finally:
            self.free(scratch)

    @in_default_mode
    def prepare(
        self,
        module: Module,
        grid: Extents | None,
        block: Extents | None,
        args: Sequence[Any],
        shared_bytes: int = 0,
    ) -> Dispatch:
        """Check a launch without starting it."""
        self._check(module, Module)
        args = _completed(module, args)
        grid = module.grid if grid is None else grid
        block = module.block if block is None else block
        if grid is None or block is None:
            missing = "grid" if grid is None else "block"
            raise AccyError(
                "bad_launch", f"{module.name} has no default {missing}; pass {missing}="
            )
        if module.is_tile and as_block(block) != module.block:
            raise AccyError("bad_launch", f"{module.name} is a tile kernel; leave block= out")
        own_bytes = module.foreign.shared_bytes if module.foreign else 0
        room = self.target.max_shared_bytes - module.static_shared_bytes - own_bytes
        if not isinstance(shared_bytes, numbers.Integral) or not 0 <= shared_bytes <= room:
            raise AccyError("bad_launch", f"shared_bytes={shared_bytes!r} is not from 0 to {room}")
        checked = []
        for param, arg in zip(module.params, args, strict=False):
            try:
                checked.append(self._argument(param.type, arg))
            except AccyError as error:
                raise argument_error(f"{param.name!r} of {module.name}", error) from None
        checked += [np.int64(args[position].count) for position in module.measured]
        shared_bytes = own_bytes + int(shared_bytes)
        if module.foreign:
            x, y, z = as_grid(grid)
            grid = x * module.foreign.blocks_per_program, y, z
        return Dispatch(module, as_grid(grid), as_block(block), tuple(checked), shared_bytes)

    def synchronize(self) -> None:
        """Wait for all launches, and raise the fault of one that failed."""
        self._raise_failed_assertion()

    def _raise_failed_assertion(self) -> None:
        """A tile kernel's assert surfaces as late as on a GPU, on every device."""
        error, self._failed_assertion = self._failed_assertion, None
        if error is not None:
            raise error

    def module_global(self, module: Module, name: str) -> Buffer:
        """A buffer over the module's own storage for a global."""
        self._check(module, Module)
        if name not in module.globals:
            known = ", ".join(map(repr, module.globals)) or "none"
            raise AccyError(
                "no_module_symbol", f"{module.name} has no global {name!r}; it has {known}"
            )
        return module.globals[name]

    @in_default_mode
    def run(
        self,
        kernel: Kernel | PtxKernel | Code | Module | str,
        *,
        grid: Extents | None = None,
        block: Extents | None = None,
        args: Sequence[Any] = (),
        shared_bytes: int = 0,
        entry: str | None = None,
    ) -> None:
        """Load, launch and wait. Arrays among `args` are copied in, and updated in place.

        Another compiler's kernel gets each array as it lies in memory. accy's own get its elements
        in C order.
        """
        module = kernel if isinstance(kernel, Module) else self.load(kernel, entry=entry)
        names = [f"{param.name!r} of {module.name}" for param in module.params]
        is_foreign = self.takes_pointers and all(param.type is None for param in module.params)
        _require_arity(module, args)
        with ExitStack() as temporaries:
            passed = list(args)
            for at, arg in enumerate(args):
                with in_argument(names[at]):
                    passed[at] = given = in_place(arg)
                    if isinstance(given, GpuArray):
                        # `admit` leaves an array on its GPU only if it is in C order.
                        passed[at] = self._borrow_in_place(given if is_foreign else admit(arg))
            passed = list(_completed(module, passed)[: len(args)])
            shared = {}
            for allocation in allocations(passed, layouts_of(passed)) if is_foreign else ():
                shared[allocation] = whole = self._temporary(allocation.filled(), temporaries)
                covered = allocation.covered(list(allocation.arrays))
                for at, (array, layout) in allocation.arrays.items():
                    with in_argument(names[at]):
                        format, view = as_format(array.dtype), View(whole, layout.offset, covered)
                    passed[at] = Buffer(self, format, array.size, whole.storage, view=view)
            keys, arrays = _arrays_among(module, passed)
            buffers = {}
            for key, (name, array) in arrays.items():
                with in_argument(f"{name!r} of {module.name}"):
                    buffers[key] = self._temporary(array, temporaries)
            passed = [buffers.get(key, arg) for key, arg in zip(keys, passed, strict=True)]
            self.launch(module, grid=grid, block=block, args=passed, shared_bytes=shared_bytes)
            self.synchronize()
            with room_for(f"the results of {module.name}"):
                changes = [x.changes(self.download(whole), names) for x, whole in shared.items()]
                updates = [Update(*arrays[key], self.download(buffers[key])) for key in arrays]
                write_back(module.name, updates)
                for array, result in itertools.chain(*changes):
                    array[...] = result

    def _temporary(self, array: Array, lifetime: ExitStack) -> Buffer:
        buffer = self.alloc(array.dtype, array.size)
        lifetime.callback(self.free, buffer)
        self.upload(buffer, array)
        return buffer

    def _borrow_in_place(self, array: Array | GpuArray) -> Buffer:
        """A buffer through which a kernel's writes reach a GPU's array."""
        raise AccyError(
            "bad_operand",
            f"it is on a GPU, where {self.name} cannot update it as it lies. Copy it to the host.",
        )

    def _check(self, handle: Buffer | Module, kind: type[Buffer | Module] = Buffer) -> None:
        if not isinstance(handle, kind):
            raise AccyError("bad_handle", f"a {type(handle).__name__} is not {_HANDLES[kind]}")
        if handle.device is not self:
            raise AccyError("bad_handle", "this handle is from another device")
        if isinstance(handle, Buffer) and not handle.is_live:
            raise AccyError("bad_handle", "this buffer has been freed")

    def _argument(self, type: Type | BufferType | None, arg: Any) -> Buffer | np.generic:
        if isinstance(type, Type):
            return as_scalar(type.format, arg)
        if type is None and isinstance(arg, np.generic | int | float):
            return self._untyped_scalar(arg)
        self._check(arg)
        if type is not None and arg.format is not type.format:
            raise AccyError("format_mismatch", wrong_format(arg.format, type.format))
        if type is not None and type.size not in (None, arg.count):
            raise AccyError(
                "shape_mismatch",
                f"it has {arg.count} elements, but must have {type.size}. "
                "Pass that many, or leave the size out of k.buffer.",
            )
        buffer: Buffer = arg
        return buffer

    def _untyped_scalar(self, arg: np.generic | int | float) -> np.generic:
        if not isinstance(arg, np.generic):
            raise AccyError("bad_operand", f"say its format, as in np.int32({arg!r})")
        return arg

    def _admit(self, array: Array, format: Format) -> Array:
        """`array` as it will be stored in a buffer of `format`."""
        if as_format(array.dtype) is not format:
            raise AccyError("format_mismatch", wrong_format(as_format(array.dtype), format))
        return array

    def _load_text(self, text: str, entry: str | None) -> Module:
        raise AccyError("unsupported", f"{self.name} runs kernels, not text. Use emu or cuda.")

    @abstractmethod
    def _alloc(self, format: Format, count: int) -> Any:
        """The storage for a new buffer."""

    @abstractmethod
    def _upload(self, buffer: Buffer, array: Array) -> None:
        """`array` is flat, contiguous, and of the buffer's format and size."""

    @abstractmethod
    def _download(self, buffer: Buffer) -> Array: ...

    @abstractmethod
    def _copy(self, to: Buffer, at: int, source: Buffer, start: int, count: int) -> None: ...

    @abstractmethod
    def _free(self, buffer: Buffer) -> None: ...

    @abstractmethod
    def _load(self, code: Code) -> tuple[Any, Mapping[str, Buffer]]:
        """What `Module.loaded` will hold, and a borrowed buffer over each module global."""

    @abstractmethod
    def _launch(self, dispatch: Dispatch) -> None: ...


def out_of_memory(format: Format, count: int) -> AccyError:
    return AccyError("out_of_memory", f"there is no room for {count:,} elements of {format}")


def _arrays_among(
    module: Module, args: Sequence[Any]
) -> tuple[list[Hashable], dict[Hashable, tuple[str, Array]]]:
    """The memory of each argument, if it has any; and a name and an array for each memory."""
    keys: list[Hashable] = []
    arrays: dict[Hashable, tuple[str, Array]] = {}
    for param, arg in zip(module.params, args, strict=False):
        keys.append(key := memory_of(arg, param.type))
        # Of several views of the same elements, one that can be written stands for all.
        if key and (key not in arrays or arg.flags.writeable):
            arrays[key] = param.name, arg
    return keys, arrays


def _named(module: Module, kernel: PtxKernel) -> Module:
    """Add the names and types that the kernel's compiler reported to a module of PTX text."""
    if len(module.params) != len(kernel.params) + kernel.hidden:
        raise AccyError("bad_ptx", f"{kernel.entry} does not have its kernel's parameters")
    params = (
        *(Param(name, None) for name in kernel.param_names),
        *module.params[len(kernel.params) :],
    )
    block = kernel.block or module.block
    return replace(module, name=kernel.name, params=params, block=block, foreign=kernel)


def _completed(module: Module, args: Sequence[Any]) -> Sequence[Any]:
    """An argument for each parameter but the lengths, with those that foreign code hides."""
    _require_arity(module, args)
    if not (foreign := module.foreign):
        return args
    args = [rounded_if_f32(x.format, arg) for x, arg in zip(foreign.params, args, strict=True)]
    return [*foreign.typed(args), *[np.uint64(0)] * foreign.hidden]


def _require_arity(module: Module, args: Sequence[Any]) -> None:
    foreign, given = module.foreign, module.params[: len(module.params) - len(module.measured)]
    names = foreign.param_names if foreign else [param.name for param in given]
    if not isinstance(args, list | tuple):
        raise AccyError("bad_arity", f"args is a {type(args).__name__}, but must be a list")
    require_count(module.name, names, args)
