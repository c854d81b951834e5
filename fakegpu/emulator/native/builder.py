"""The text of one LLVM function, with structured control flow. An address is a 64-bit integer."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from accy.arithmetic import Lanes
from accy.ir import Array
from fakegpu.emulator.native import externals
from fakegpu.emulator.native.state import WORKER
from fakegpu.emulator.native.values import Value, llvm_type

SYMBOL = "main"


class Builder:
    """A function of `arity` addresses, which returns one. The first is that of a worker."""

    def __init__(self, arity: int) -> None:
        self.arguments = [Value(self, f"%a{i}", np.dtype(np.int64)) for i in range(arity)]
        self._numbers = itertools.count()
        self._globals: dict[str, None] = {}
        self._entry: list[str] = []
        self._lines: list[str] = []
        self.worker: Any = Fields(self.arguments[0], WORKER)

    def text(self) -> str:
        arguments = ", ".join(each.typed for each in self.arguments)
        head = f"define i64 @{SYMBOL}({arguments}) nounwind {{"
        return "\n".join([*self._globals, head, *self._entry, *self._lines, "unreachable", "}"])

    def emit(self, instruction: str, dtype: DTypeLike, lanes: int = 0) -> Value:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return Value(self, name, np.dtype(dtype), lanes)

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def constant(self, value: Any, dtype: DTypeLike, lanes: int = 0) -> Lanes:
        """`value` is a number, or has one for each lane."""
        array = np.asarray(value, dtype)
        bits = np.dtype(bool if array.dtype == bool else f"u{array.itemsize}")
        element = llvm_type(bits)
        numbers = [f"{element} {int(x)}" for x in array.view(bits).ravel()]
        if array.ndim:
            return Value(self, f"<{', '.join(numbers)}>", bits, array.size).view(array.dtype)
        name = f"splat ({numbers[0]})" if lanes else numbers[0].partition(" ")[2]
        return Value(self, name, bits, lanes).view(array.dtype)

    def cast(self, x: Any, dtype: DTypeLike, lanes: int = 0) -> Lanes:
        if not isinstance(x, Value):
            return self.constant(x, dtype, lanes)
        return x.astype(dtype).spread(lanes)

    def intrinsic(self, name: str, first: Value, *others: Value) -> Value:
        """Its result has the type of its first argument."""
        arguments = first, *others
        self._globals[f"declare {first.type} @{name}({', '.join(x.type for x in arguments)})"] = (
            None
        )
        call = f"call {first.type} @{name}({', '.join(x.typed for x in arguments)})"
        return self.emit(call, first.dtype, first.lanes)

    def call(self, function: Value, *arguments: Value) -> Value:
        """A function that returns no word leaves the result undefined."""
        callee = self.pointer(function).removeprefix("ptr ")
        return self.emit(f"call i64 {callee}({', '.join(x.typed for x in arguments)})", np.int64)

    def external(self, name: str) -> Value:
        return self.load(self.worker.externals + 8 * externals.NAMES.index(name), np.int64)

    def table(self, integers: Array) -> Value:
        """The address of a constant array of int32."""
        name, numbers = f"@t{next(self._numbers)}", ", ".join(f"i32 {x}" for x in integers.flat)
        self._globals[f"{name} = private constant [{integers.size} x i32] [{numbers}]"] = None
        return self.emit(f"ptrtoint ptr {name} to i64", np.int64)

    def scratch(self, nbytes: int) -> Value:
        return self.emit(f"ptrtoint ptr {self._allocate(f'[{nbytes} x i8]')} to i64", np.int64)

    def pointer(self, address: Value) -> str:
        return f"ptr {self.emit(f'inttoptr {address.typed} to ptr', np.int64).name}"

    def load(self, address: Value, dtype: DTypeLike, lanes: int = 0) -> Value:
        type = llvm_type(np.dtype(dtype), lanes)
        return self.emit(f"load {type}, {self.pointer(address)}, align 1", dtype, lanes)

    def store(self, address: Value, value: Lanes) -> None:
        self.do(f"store {value.typed}, {self.pointer(address)}, align 1")

    def atomic(self, operation: str, address: Value, value: Value) -> Value:
        operands = f"{self.pointer(address)}, {value.typed}"
        return self.emit(f"atomicrmw volatile {operation} {operands} acq_rel", value.dtype)

    def variable(self, initial: Value) -> Variable:
        variable = Variable(self, self._allocate(initial.type), initial)
        variable.set(initial)
        return variable

    def leave(self, result: Lanes) -> None:
        self.do(f"ret {self.cast(result, np.int64).typed}")
        self._start(self._label())

    @contextmanager
    def when(self, condition: Value, *, is_rare: bool = False) -> Iterator[None]:
        after = self._label()
        self._go_on_if(condition, after, is_rare=is_rare)
        yield
        self.do(f"br label %{after}")
        self._start(after)

    @contextmanager
    def repeat(self) -> Iterator[Loop]:
        loop = Loop(self, self._label(), self._label())
        self.do(f"br label %{loop.head}")
        self._start(loop.head)
        yield loop
        self.do(f"br label %{loop.head}")
        self._start(loop.end)

    @contextmanager
    def counting(self, stop: Lanes, step: int = 1) -> Iterator[Value]:
        counter = self.variable(self.constant(0, np.int64))
        with self.repeat() as loop:
            loop.leave_unless((i := counter.get()) < stop)
            counter.set(i + step)
            yield i

    @contextmanager
    def each_bit(self, mask: Lanes) -> Iterator[Value]:
        left = self.variable(mask)
        with self.repeat() as loop:
            loop.leave_unless((bits := left.get()) != 0)
            left.set(bits & (bits - 1))
            yield bits.lowest_bit()

    def _go_on_if(self, condition: Value, otherwise: str, *, is_rare: bool = False) -> None:
        following = self._label()
        weights = ', !prof !{!"branch_weights", i32 1, i32 1000}' * is_rare
        self.do(f"br {condition.typed}, label %{following}, label %{otherwise}{weights}")
        self._start(following)

    def _allocate(self, type: str) -> str:
        name = f"%v{next(self._numbers)}"
        self._entry.append(f"{name} = alloca {type}, align 64")
        return name

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    def _start(self, label: str) -> None:
        self._lines.append(f"{label}:")


class Loop:
    def __init__(self, builder: Builder, head: str, end: str) -> None:
        self._builder, self.head, self.end = builder, head, end

    def leave_unless(self, condition: Value) -> None:
        self._builder._go_on_if(condition, self.end)


class Variable:
    def __init__(self, builder: Builder, name: str, like: Value) -> None:
        self._builder, self._name, self._like = builder, name, like

    def get(self) -> Value:
        like = self._like
        return self._builder.emit(f"load {like.type}, ptr {self._name}", like.dtype, like.lanes)

    def set(self, value: Lanes) -> None:
        value = self._builder.cast(value, self._like.dtype, self._like.lanes)
        self._builder.do(f"store {value.typed}, ptr {self._name}")


class Fields:
    """A structure in memory, whose fields are attributes. One that is an array is a vector."""

    def __init__(self, address: Value, dtype: np.dtype[Any]) -> None:
        vars(self).update(_address=address, _dtype=dtype)

    def address(self, name: str) -> Value:
        address: Value = self._address + self._dtype.fields[name][1]
        return address

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        dtype = self._dtype[name]
        return self._address.builder.load(self.address(name), dtype.base, sum(dtype.shape))

    def __setattr__(self, name: str, value: Lanes) -> None:
        builder, dtype = self._address.builder, self._dtype[name]
        builder.store(self.address(name), builder.cast(value, dtype.base, sum(dtype.shape)))
