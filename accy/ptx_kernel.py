"""Another compiler's kernel: PTX text, with what a caller must know to launch it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from accy.errors import AccyError, require
from accy.ir.formats import Format, as_format, u16
from accy.ir.freedoms import Freedoms, Math, as_freedoms
from accy.ir.functions import Dim3
from accy.ir.launches import as_block

# It goes last, so that the stored text is still PTX and keeps its line numbers.
_TRAILER = "\n// accy kernel "
_FORMAT = 1


class PtxParam(NamedTuple):
    """`format` is a number's, or that of the elements behind a pointer; None if it is unknown.

    PTX tells neither a pointer from a 64-bit integer, nor signed from unsigned.
    """

    name: str
    format: Format | None
    is_pointer: bool = False


class Descriptor(NamedTuple):
    """The parameter `at` takes a buffer, and the kernel gets a tensor map of that.

    The tensor's extents follow it, and then its strides in elements. Those and the `box` run from
    the outermost axis. `type` and `swizzle` are the driver's numbers.
    """

    at: int
    type: int
    swizzle: int
    box: tuple[int, ...]

    def layout(self, args: Sequence[Any]) -> tuple[list[int], list[int], list[int], list[int]]:
        """The extents, the strides, the box and the element strides, as the driver takes them."""
        rank, size = len(self.box), args[self.at].format.nbytes
        numbers = [int(each) for each in reversed(args[self.at + 1 : self.at + 1 + 2 * rank])]
        require(numbers[0] == 1, "bad_operand", "the last stride of a tensor descriptor must be 1")
        return numbers[rank:], [size * x for x in numbers[1:rank]], [*self.box[::-1]], [1] * rank


@dataclass(frozen=True)
class PtxKernel:
    """The kernel that its author calls `name`, and that is the `entry` of the module in `text`.

    A launch gives it `shared_bytes` of dynamic shared memory besides any that it asks for, and
    `hidden` null pointers after its `params`. `math` has the freedoms that a judge allows it.

    Triton's kernels may need more. Each of a grid's programs is `blocks_per_program` blocks along
    x, and the first hidden pointer is to `scratch_bytes` for each block.
    """

    name: str
    text: str = field(repr=False)
    entry: str
    params: tuple[PtxParam, ...] = field(repr=False)
    block: Dim3 | None = None
    shared_bytes: int = 0
    hidden: int = 0
    math: Freedoms = frozenset()
    blocks_per_program: int = 1
    scratch_bytes: int = 0
    descriptors: tuple[Descriptor, ...] = field(default=(), repr=False)
    grid = None

    @property
    def param_names(self) -> tuple[str, ...]:
        return tuple(param.name for param in self.params)

    def with_math(self, math: Math) -> PtxKernel:
        return replace(self, math=as_freedoms(math))

    def typed(self, args: Sequence[Any]) -> list[Any]:
        """`args`, one for each of `params`, with each number as a NumPy scalar of its format."""
        typed = []
        for param, arg in zip(self.params, args, strict=True):
            try:
                typed.append(_typed(param, arg))
            except AccyError as error:
                where = f"argument {param.name!r} of {self.name}"
                raise AccyError(error.kind, f"{where}: {error.message}") from None
        return typed

    def __str__(self) -> str:
        """PTX that `parse` reads back."""
        params = [(name, format and format.name, is_ptr) for name, format, is_ptr in self.params]
        record = {**vars(self), "format": _FORMAT, "params": params, "math": sorted(self.math)}
        del record["text"]
        # Most kernels have none of these, and their text is a part of their identity.
        for name in ("blocks_per_program", "scratch_bytes", "descriptors"):
            if record[name] == getattr(PtxKernel, name):
                del record[name]
        return f"{self.text}{_TRAILER}{json.dumps(record)}\n"

    @staticmethod
    def parse(stored: str) -> PtxKernel:
        text, found, last = stored.rpartition(_TRAILER)
        require(found, "bad_file", f"its last line does not start with {_TRAILER.strip()!r}")
        try:
            record = json.loads(last)
            version = record.pop("format")
            require(version == _FORMAT, "bad_file", f"its format is {version!r}, not {_FORMAT}")
            record["params"] = tuple(
                PtxParam(name, format and as_format(format), bool(is_pointer))
                for name, format, is_pointer in record["params"]
            )
            record["block"] = record["block"] and as_block(record["block"])
            record["descriptors"] = tuple(
                Descriptor(at, type, swizzle, tuple(box))
                for at, type, swizzle, box in record.get("descriptors", ())
            )
            kernel = PtxKernel(text=text, **record).with_math(record["math"])
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise AccyError("bad_file", f"its last line is damaged: {error}") from None
        names = kernel.name, kernel.entry
        counts = [
            kernel.shared_bytes,
            kernel.hidden,
            kernel.blocks_per_program,
            kernel.scratch_bytes,
        ]
        counts += [number for *head, box in kernel.descriptors for number in (*head, *box)]
        is_sound = all(isinstance(each, str) for each in (*names, *kernel.param_names))
        is_sound &= all(type(each) is int and 0 <= each < 2**20 for each in counts)
        is_sound = (
            is_sound
            and kernel.hidden >= bool(kernel.scratch_bytes)
            and all(
                box and at + 2 * len(box) < len(kernel.params) and kernel.params[at].is_pointer
                for at, *_, box in kernel.descriptors
            )
        )
        require(is_sound, "bad_file", "its last line is damaged")
        return kernel


def _may_point_to(declared: Format, found: Format) -> bool:
    """Real code mixes signs, keeps flags in bytes, and keeps 16-bit floats in `unsigned short`."""
    if declared.nbytes != found.nbytes or declared.is_float:
        return found is declared
    return not found.is_float or declared is u16


def _typed(param: PtxParam, arg: Any) -> Any:
    arg = arg[()] if isinstance(arg, np.ndarray) and not (arg.ndim or param.is_pointer) else arg
    format, is_number = param.format, isinstance(arg, int | float | np.generic)
    if param.is_pointer:
        if isinstance(arg, int | np.integer) and arg == 0:
            return np.uint64(0)
        require(not is_number, "bad_operand", "it is a pointer, and takes an array or 0")
        found = (
            as_format(arg.dtype) if isinstance(arg, np.ndarray) else getattr(arg, "format", None)
        )
        if format is not None and isinstance(found, Format) and not _may_point_to(format, found):
            advice = f"Convert it, x.astype(accy.{format}.dtype), or pass its bits with x.view."
            raise AccyError("format_mismatch", f"it is {found}, but must be {format}. {advice}")
        return arg
    if format is None or not is_number:
        return arg
    if isinstance(arg, np.generic) and arg.dtype == format.dtype:
        return arg
    number = arg.item() if isinstance(arg, np.generic) else arg
    if not isinstance(number, int | float):
        return arg
    if format.is_integer:
        require(isinstance(number, int), "format_mismatch", f"it must be an integer, not {arg!r}")
        fits = -(2 ** (format.bits - 1)) <= number < 2**format.bits
        require(fits, "bad_number", f"{number} does not fit {format.bits} bits")
    bits = number % 2**format.bits if format.is_integer else format.encode(number)
    return format.unsigned.dtype.type(bits).view(format.dtype)
