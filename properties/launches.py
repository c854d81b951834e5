"""A kernel with all that it takes to run it, so that it can be checked like a program."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np

from accy.backends.ptx.entries import read_entry
from accy.ir import (
    AccyError,
    Array,
    BufferType,
    Constant,
    Format,
    Freedoms,
    Kernel,
    Math,
    Number,
    Port,
    Program,
    Shape,
    Type,
    as_format,
    require,
)
from accy.ir.launches import Extents, as_block, as_grid
from accy.ptx_kernel import PtxKernel
from accy.runtime.arguments import in_argument, require_count
from accy.runtime.device import Device
from accy.runtime.views import Layout, in_place, laid_out, layouts_of
from accy.tensor.dlpack import GpuArray
from accy.tracing import as_number, step
from properties import references


@runtime_checkable
class Spec(Protocol):
    """An argument whose values the checker chooses, such as `accy.spec(accy.f32, n=64)`."""

    @property
    def format(self) -> Format: ...

    @property
    def shape(self) -> Shape: ...


Argument: TypeAlias = Spec | Array | np.generic | Number


class _Unlisted(tuple[int, ...]):
    """The outputs of a launch that lists none. Its inputs are among them."""


@dataclass(frozen=True, eq=False)
class Launch:
    """A kernel, its launch shape and its arguments, which are specs, arrays or numbers.

    The specs are the launch's inputs; for an output, that is what it holds beforehand. `outputs`
    are the positions of the buffers to judge, by default all but the `scratch` ones, which the
    kernel may use as it likes. It must write each listed output, and change no other buffer.

    A `reference` says what the outputs must be. A function takes every argument, and returns an
    array for each output. A `Program` takes the arguments that are not outputs, or all of them if
    the kernel works in place. It may leave out all the scalars. A PyTorch module becomes such a
    program, and so does a function if some argument is a PyTorch tensor or a JAX array.

    A kernel from another compiler is a `PtxKernel`, or the text of a module with one entry. It gets
    each array as it lies in memory. `layouts` records that, and is for saved cases to give.
    """

    kernel: Kernel | PtxKernel
    _: KW_ONLY
    grid: Extents | None = None
    block: Extents | None = None
    args: Sequence[Argument] = ()
    outputs: Sequence[int] = ()
    reference: Program | Callable[..., Any] | None = None
    shared_bytes: int = 0
    scratch: Sequence[int] = ()
    layouts: Sequence[Layout | None] = ()

    @step
    def __post_init__(self) -> None:
        kernel = read_entry(self.kernel) if isinstance(self.kernel, str) else self.kernel
        object.__setattr__(self, "kernel", kernel)
        if not isinstance(kernel, Kernel | PtxKernel):
            raise AccyError(
                "no_kernel", f"a {type(kernel).__name__} is not a kernel. Use k.define."
            )
        grid = kernel.grid if self.grid is None else self.grid
        block = kernel.block if self.block is None else self.block
        if grid is None or block is None:
            missing = "grid" if grid is None else "block"
            raise AccyError("bad_launch", f"{self.name} has no default {missing}; pass {missing}=")
        given, args = self.args, _checked(kernel, self.args)
        settled = {
            "grid": as_grid(grid),
            "block": as_block(block),
            "args": args,
            "layouts": _layouts(kernel, args, self.layouts),
            "outputs": _outputs(_types(kernel, args), self.outputs, self.scratch),
            "scratch": tuple(self.scratch),
        }
        for field, value in settled.items():
            object.__setattr__(self, field, value)
        reference = self.reference
        is_function = callable(reference) and not isinstance(reference, Program)
        if is_function and references.is_in_framework(reference, given):
            object.__setattr__(self, "reference", self._imported(reference, given))

    def _imported(self, function: Any, given: Sequence[Any]) -> Program:
        blanks = [np.zeros(port.shape, port.format.dtype) for port in self.inputs]
        is_fixed = all(x.ndim for x in blanks)
        message = f"the reference of {self.name} is traced, so its scalars cannot be specs"
        require(is_fixed, "bad_reference", message)
        examples = as_arrays(self, self.arguments(blanks))
        return references.imported(function, given, examples, self.outputs)

    def __repr__(self) -> str:
        return f"<Launch of {self.name!r} grid={self.grid} block={self.block}>"

    @property
    def name(self) -> str:
        return self.kernel.name

    @property
    def math(self) -> Freedoms:
        return self.kernel.math

    def with_math(self, math: Math) -> Launch:
        return replace(self, kernel=self.kernel.with_math(math))

    @functools.cached_property
    def types(self) -> list[Type | BufferType]:
        """Of each parameter."""
        return _types(self.kernel, self.args)

    @property
    def lists_outputs(self) -> bool:
        return not isinstance(self.outputs, _Unlisted)

    @property
    def input_positions(self) -> tuple[int, ...]:
        """Where the specs are among the arguments."""
        return tuple(position for position, arg in enumerate(self.args) if isinstance(arg, Spec))

    @property
    def inputs(self) -> tuple[Port, ...]:
        return tuple(map(self.port, self.input_positions))

    def port(self, position: int) -> Port:
        """The name, format and shape of an argument."""
        shape = getattr(self.args[position], "shape", ())
        format = self.types[position].format
        axes = tuple(map(str, range(len(shape))))
        return Port(self.kernel.param_names[position], format, axes, shape)

    def arguments(self, inputs: Sequence[Array] = ()) -> list[Any]:
        """Fresh arguments for `Device.run`, with `inputs` in place of the specs."""
        given: list[Any] = list(self.args)
        for position, array in zip(self.input_positions, inputs, strict=True):
            given[position] = array
        return laid_out(list(map(_fresh, self.types, given)), self.layouts)

    def without_writes_to_outputs(
        self, before: Sequence[Array], after: Mapping[int, Array]
    ) -> dict[int, Array]:
        """`after`, less the changes to other buffers where they overlap an output or scratch."""
        if not self.layouts:
            return dict(after)
        own = {*self.outputs, *self.scratch}
        views = laid_out([after.get(at, x) for at, x in enumerate(before)], self.layouts)
        for at in own:
            if self.layouts[at]:
                views[at][...] = before[at]
        return {at: x if at in own else views[at] for at, x in after.items()}

    def run(self, device: Device, inputs: Sequence[Array] = ()) -> list[Array]:
        """What the outputs hold after one launch on `device`."""
        buffers = self.buffers_after(device, inputs)
        return [buffers[position] for position in self.outputs]

    def buffers_after(self, device: Device, inputs: Sequence[Array] = ()) -> dict[int, Array]:
        """By position, what every buffer holds after one launch on `device`."""
        args = self.arguments(inputs)
        device.run(
            self.kernel, grid=self.grid, block=self.block, args=args, shared_bytes=self.shared_bytes
        )
        return {at: args[at] for at, type in enumerate(self.types) if isinstance(type, BufferType)}


def as_arrays(launch: Launch, arguments: Sequence[Any]) -> tuple[Array, ...]:
    """Its `arguments` as a saved case holds them, where a scalar too is an array."""
    return tuple(map(_as_array, launch.types, arguments))


def settings_of(launch: Launch) -> dict[str, Any]:
    """What a saved case holds of it, beside the kernel and the arguments."""
    settings = {name: getattr(launch, name) for name in ("grid", "block", "shared_bytes")}
    scratch = {"scratch": launch.scratch} if launch.scratch else {}
    rows = [each and [each.allocation, each.offset, *each.strides] for each in launch.layouts]
    layouts = {"layouts": [row or [] for row in rows]} if rows else {}
    return {**settings, "outputs": tuple(launch.outputs), **scratch, **layouts}


def layouts_in(settings: Mapping[str, Any]) -> list[Layout | None]:
    """The inverse of `settings_of`, for the layouts."""
    rows = settings.get("layouts", ())
    return [Layout(row[0], row[1], tuple(row[2:])) if row else None for row in rows]


def _layouts(
    kernel: Kernel | PtxKernel, args: Sequence[Any], given: Sequence[Layout | None]
) -> tuple[Layout | None, ...]:
    """Empty if each array needs only a buffer of its own, as it does for accy's own kernels."""
    layouts = tuple(given or layouts_of(args)) if isinstance(kernel, PtxKernel) else ()
    if not any(layouts):
        return ()
    fits = len(layouts) == len(args) and all(
        not layout or isinstance(arg, np.ndarray | Spec)
        for layout, arg in zip(layouts, args, strict=False)
    )
    require(fits, "bad_operand", "the layouts do not fit the launch's arguments")
    return layouts


def _as_array(type: Type | BufferType, arg: Any) -> Array:
    if getattr(arg, "dtype", None) == type.format.dtype:
        return np.asarray(arg, order="C")
    return Constant.full(Type(type.format), as_number(arg)).array.copy()


def _fresh(type: Type | BufferType, arg: Any) -> Any:
    if isinstance(type, BufferType):
        return np.array(arg, type.format.dtype, order="C")
    return arg[()] if isinstance(arg, np.ndarray) else arg


def _types(kernel: Kernel | PtxKernel, args: Sequence[Any]) -> list[Type | BufferType]:
    """PTX says little of its parameters, so theirs are the types of the arguments."""
    if isinstance(kernel, Kernel):
        return [param.type for param in kernel.body.params]
    types: list[Type | BufferType] = []
    for param, arg in zip(kernel.params, args, strict=True):
        if not isinstance(arg, np.ndarray | np.generic | Spec):
            raise AccyError(
                "bad_operand",
                f"argument {param.name!r} of {kernel.name} must be a spec, an array or a NumPy "
                f"scalar, not {type(arg).__name__}",
            )
        format = arg.format if isinstance(arg, Spec) else as_format(arg.dtype)
        is_buffer = arg.shape or (param.is_pointer and isinstance(arg, np.ndarray | Spec))
        types.append(BufferType(format, None) if is_buffer else Type(format))
    return types


def _checked(kernel: Kernel | PtxKernel, args: Sequence[Argument]) -> tuple[Argument, ...]:
    names = kernel.param_names
    require_count(kernel.name, names, args)
    args = list(map(_on_host, args))
    if isinstance(kernel, PtxKernel):
        return tuple(kernel.typed(args))
    for name, param, arg in zip(names, kernel.body.params, args, strict=True):
        with in_argument(f"{name!r} of {kernel.name}"):
            _check_argument(param.type, arg)
    return tuple(args)


def _on_host(arg: Any) -> Any:
    """An array or another library's tensor, as a NumPy array with the same strides."""
    # A JAX array has a `format` too, which is its layout.
    if isinstance(arg, Spec) and isinstance(arg.format, Format):
        return arg
    array = in_place(arg)
    return np.asarray(array) if isinstance(array, GpuArray) else array


def _check_argument(wanted: Type | BufferType, arg: Argument) -> None:
    if isinstance(arg, np.ndarray | Spec):
        found = Type(as_format(arg.dtype) if isinstance(arg, np.ndarray) else arg.format, arg.shape)
        is_buffer = isinstance(wanted, BufferType)
        fits = wanted.size in (None, found.size) if is_buffer else not found.shape
        complaint = f"it is {found}, but must be {wanted}"
        require(found.format is wanted.format, "format_mismatch", complaint)
        require(fits, "shape_mismatch", complaint)
    elif isinstance(wanted, BufferType):
        raise AccyError("bad_operand", f"it must be a spec or an array, not {type(arg).__name__}")
    else:
        wanted.format.encode(as_number(arg))


def _outputs(
    types: Sequence[Type | BufferType], outputs: Sequence[int], scratch: Sequence[int]
) -> tuple[int, ...]:
    buffers = [i for i, type in enumerate(types) if isinstance(type, BufferType)]
    for name, given in ("outputs", outputs), ("scratch", scratch):
        if not isinstance(given, tuple | list) or any(each not in buffers for each in given):
            raise AccyError(
                "bad_operand", f"{name}={given!r} must list positions of buffers, from {buffers}"
            )
    if not outputs or isinstance(outputs, _Unlisted):
        return _Unlisted(each for each in buffers if each not in scratch)
    both = sorted(set(outputs) & set(scratch))
    require(not both, "bad_operand", f"{both} cannot be among both outputs= and scratch=")
    return tuple(outputs)
