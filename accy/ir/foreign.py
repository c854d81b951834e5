"""Another compiler's kernel: PTX text, with what a caller must know to launch it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from accy.ir.errors import AccyError, require
from accy.ir.formats import Format, as_format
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


@dataclass(frozen=True)
class PtxKernel:
    """The kernel that its author calls `name`, and that is the `entry` of the module in `text`.

    A launch gives it `shared_bytes` of dynamic shared memory besides any that it asks for, and
    `hidden` null pointers after its `params`. `math` has the freedoms that a judge allows it.
    """

    name: str
    text: str = field(repr=False)
    entry: str
    params: tuple[PtxParam, ...] = field(repr=False)
    block: Dim3 | None = None
    shared_bytes: int = 0
    hidden: int = 0
    math: Freedoms = frozenset()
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
            kernel = PtxKernel(text=text, **record).with_math(record["math"])
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise AccyError("bad_file", f"its last line is damaged: {error}") from None
        names, counts = (kernel.name, kernel.entry), (kernel.shared_bytes, kernel.hidden)
        is_sound = all(isinstance(each, str) for each in (*names, *kernel.param_names))
        is_sound &= all(type(each) is int and 0 <= each < 2**20 for each in counts)
        require(is_sound, "bad_file", "its last line is damaged")
        return kernel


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
        is_right = format is None or not isinstance(found, Format) or found is format
        require(is_right, "format_mismatch", f"it is {found}, but must be {format}")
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
