"""A device for testing host code: it runs no kernel, but calls a host function of that name."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from accy.arithmetic import convert
from accy.backends import Code
from accy.ir import AccyError, Array, Format, Kernel, Target, as_format, as_target
from accy.ptx_kernel import PtxKernel
from accy.runtime.device import Device
from accy.runtime.handles import Buffer, Dispatch, Module, Param
from fakegpu.references import LIBRARY, Reference

_Method = TypeVar("_Method", bound=Callable[..., Any])

_ONE = (1, 1, 1)


@dataclass(frozen=True)
class Call:
    """A call of the device interface, with its arguments by name."""

    method: str
    arguments: Mapping[str, Any]


def _recorded(method: _Method) -> _Method:
    signature = inspect.signature(method)

    @functools.wraps(method)
    def record(self: TableDevice, *args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(self, *args, **kwargs).arguments
        del arguments["self"]
        self.calls.append(Call(method.__name__, arguments))
        return method(self, *args, **kwargs)

    return cast(_Method, record)


class TableDevice(Device):
    """Looks each launch's name up in `references`, and rounds what it stores.

    It knows the kernel library already. `globals` gives each module's globals, by module and then
    by name. `calls` lists every call so far, refused ones too; `run` is the calls it stands for.
    """

    name = "table"
    takes_pointers = False  # A reference gets each array's elements, not the memory around them.

    def __init__(
        self,
        references: Mapping[str, Reference | Callable[..., Any]] | None = None,
        *,
        globals: Mapping[str, Mapping[str, ArrayLike]] | None = None,
        target: Target | str = "sm_90",
    ) -> None:
        self.target = as_target(target)
        self.calls: list[Call] = []
        self._references = {
            name: entry if isinstance(entry, Reference) else Reference(entry)
            for name, entry in {**LIBRARY, **(references or {})}.items()
        }
        self._globals = {
            module: {name: np.array(contents) for name, contents in declared.items()}
            for module, declared in (globals or {}).items()
        }

    alloc = _recorded(Device.alloc)
    upload = _recorded(Device.upload)
    download = _recorded(Device.download)
    copy = _recorded(Device.copy)
    free = _recorded(Device.free)
    launch = _recorded(Device.launch)
    synchronize = _recorded(Device.synchronize)
    module_global = _recorded(Device.module_global)

    @_recorded
    def load(self, kernel: Kernel | PtxKernel | Code | str, *, entry: str | None = None) -> Module:
        """The module for a name, or for a kernel's name. A kernel's body is never lowered."""
        if isinstance(kernel, Code):
            kernel = kernel.kernel
        if isinstance(kernel, str):
            reference = self._find(kernel)
            params = tuple(Param(name, None) for name in _parameter_names(kernel, reference))
            return Module(self, kernel, params, reference, self._storage(kernel, {}), _ONE, _ONE)
        if not isinstance(kernel, Kernel):
            return super().load(kernel, entry=entry)
        reference = self._find(kernel.name)
        _check_fits(kernel, reference)
        ops = kernel.body.walk()
        declared = {op.attrs["name"]: op.attrs["value"].array for op in ops if op.name == "global"}
        return self._module(kernel, reference, self._storage(kernel.name, declared))

    def _find(self, name: str) -> Reference:
        if name not in self._references:
            known = ", ".join(map(repr, sorted(self._references)))
            raise AccyError("no_kernel", f"the table has no kernel {name!r}; it has {known}")
        return self._references[name]

    def _storage(self, module: str, declared: Mapping[str, Array]) -> dict[str, Buffer]:
        buffers = {}
        for name, array in {**declared, **self._globals.get(module, {})}.items():
            format = as_format(array.dtype)
            storage = array.astype(format.dtype).ravel()
            buffers[name] = Buffer(self, format, array.size, storage, is_borrowed=True)
        return buffers

    def _untyped_scalar(self, arg: np.generic | int | float) -> np.generic:
        # With no format to give it, a Python number reaches the reference as it was passed.
        return cast(np.generic, arg)

    def _admit(self, array: Array, format: Format) -> Array:
        return _rounded(array, format)

    def _alloc(self, format: Format, count: int) -> Array:
        return np.zeros(count, format.dtype)

    def _upload(self, buffer: Buffer, array: Array) -> None:
        buffer.storage[:] = array

    def _download(self, buffer: Buffer) -> Array:
        return np.array(buffer.storage)

    def _copy(self, to: Buffer, at: int, source: Buffer, start: int, count: int) -> None:
        to.storage[at : at + count] = source.storage[start : start + count]

    def _free(self, buffer: Buffer) -> None:
        pass

    def _load(self, code: Code) -> tuple[Any, Mapping[str, Buffer]]:
        module = self.load(code)
        return module.loaded, module.globals

    def _launch(self, dispatch: Dispatch) -> None:
        module, args = dispatch.module, dispatch.args
        reference: Reference = module.loaded
        written = _written(dispatch, reference)
        storage = {name: buffer.storage for name, buffer in module.globals.items()}
        offered = {"globals": storage, "grid": dispatch.grid, "block": dispatch.block}
        options = {name: offered[name] for name in _options(reference)}
        values = [self._download(arg) if isinstance(arg, Buffer) else arg for arg in args]
        results = _results(module.name, reference.fn(*values, **options), written)
        for buffer, result in zip(written, results, strict=True):
            self._upload(buffer, result)


def _options(reference: Reference) -> list[str]:
    """What a reference takes by keyword. A kernel's own parameter may well be called `grid`."""
    return [
        name
        for name, param in inspect.signature(reference.fn).parameters.items()
        if name == "globals" or (name in ("grid", "block") and param.kind is param.KEYWORD_ONLY)
    ]


def _parameter_names(kernel: str, reference: Reference) -> list[str]:
    params = inspect.signature(reference.fn).parameters.values()
    if any(param.kind is param.VAR_POSITIONAL for param in params):
        raise AccyError(
            "bad_arity", f"the reference for {kernel!r} takes *args. Name each of its parameters."
        )
    positional = (p for p in params if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
    return [p.name for p in positional if p.default is p.empty and p.name != "globals"]


def _check_fits(kernel: Kernel, reference: Reference) -> None:
    options = dict.fromkeys(_options(reference))
    try:
        inspect.signature(reference.fn).bind(*kernel.param_names, **options)
    except TypeError:
        names = ", ".join(kernel.param_names)
        raise AccyError(
            "bad_arity", f"the reference for {kernel.name!r} must take its arguments ({names})"
        ) from None


def _written(dispatch: Dispatch, reference: Reference) -> list[Buffer]:
    buffers = {i: arg for i, arg in enumerate(dispatch.args) if isinstance(arg, Buffer)}
    if reference.writes is None:
        return list(buffers.values())[-1:]
    for position in reference.writes:
        if position not in buffers:
            raise AccyError(
                "bad_arity",
                f"the reference for {dispatch.module.name!r} writes argument {position}, "
                "which is not a buffer",
            )
    return [buffers[position] for position in reference.writes]


def _results(kernel: str, returned: Any, written: list[Buffer]) -> list[Array]:
    """What a reference returned, as it will be stored. Nothing is, unless all of it fits."""
    who = f"the reference for {kernel!r}"
    if returned is None:
        returned = ()
    elif len(written) == 1 and not isinstance(returned, tuple):
        returned = (returned,)
    if not isinstance(returned, tuple | list) or len(returned) != len(written):
        raise AccyError(
            "bad_arity", f"{who} must return an array for each buffer it writes: {len(written)}"
        )
    results = []
    for buffer, result in zip(written, map(np.asarray, returned), strict=True):
        if result.size != buffer.count:
            raise AccyError(
                "shape_mismatch",
                f"{who} gave {result.size} elements for a buffer of {buffer.count}",
            )
        results.append(_rounded(result, buffer.format).ravel())
    return results


def _rounded(array: Array, format: Format) -> Array:
    source = as_format(array.dtype)
    if source is format:
        return array
    with np.errstate(all="ignore"):
        return np.asarray(convert(array.astype(source.dtype), format))
