"""The fake tensors that a function is traced with, and the value that each stands for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from accy.interop.pytorch.dtypes import DTYPES, to_array, to_tensor, type_of, unsupported
from accy.interop.pytorch.lines import current_line
from accy.interop.pytorch.storage import Layout, Storage
from accy.ir import AccyError, Constant, Program, Region
from accy.runtime.executable import compile
from accy.tensor.positional import Node, constant
from accy.tensor.regions import yielding
from accy.tracing import Trace


@dataclass
class _External:
    """A tensor from outside the function, with the fake that stands for it."""

    real: Any
    fake: Any
    value: Node
    is_written: bool = False


class Tensors:
    """A fake tensor has PyTorch's metadata and no data. Its storage leads to its value here."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.fake_mode = FakeTensorMode(allow_fallback_kernels=False)
        # The first refusal is kept, in case the function catches it and goes another way.
        self.refusal: AccyError | None = None
        self._storages: dict[Any, Storage] = {}
        self._externals: dict[Any, _External] = {}
        self._captured: dict[int, Any] = {}
        # Storages that would be one in PyTorch, and those of them that have missed a write.
        self._aliases: dict[Any, set[Any]] = {}
        self._stale: set[Any] = set()

    def refuse(self, reason: str, kind: str = "unsupported") -> AccyError:
        error = AccyError(kind, reason, current_line())
        self.refusal = self.refusal or error
        return error

    def input(self, example: Any) -> Any:
        """A fake for the program's next parameter."""
        fake = self._stand_in(example, Node(self.trace, self.trace.parameter(type_of(example))))
        return fake.requires_grad_(example.requires_grad)

    def fake(self, tensor: Any) -> Any:
        """The fake for `tensor`. A real tensor, such as a weight, becomes a constant."""
        if isinstance(tensor, FakeTensor) and tensor.fake_mode is self.fake_mode:
            return tensor
        if id(tensor) not in self._captured:
            has_dispatch = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
            if has_dispatch or tensor.is_meta:
                name = "tensor on the meta device" if tensor.is_meta else type(tensor).__name__
                raise unsupported(f"the function uses a {name}, whose data cannot be read")
            with torch._C.DisableTorchFunction():
                self._captured[id(tensor)] = self._stand_in(tensor, constant(to_array(tensor)))
        return self._captured[id(tensor)]

    def _stand_in(self, real: Any, value: Node) -> Any:
        # The strides decide which of `reshape` and `contiguous` return an alias, so they are kept.
        strides = real.stride() if Layout.of(real).is_one_to_one() else None
        fake = self.holding(value, strides, real.device)
        external = self._externals[fake.untyped_storage()] = _External(real, fake, value)
        self._refuse_shared_writes(external)
        return fake

    def _refuse_shared_writes(self, one: _External) -> None:
        for other in self._externals.values():
            is_written = other is not one and (one.is_written or other.is_written)
            if is_written and one.real.untyped_storage() is other.real.untyped_storage():
                raise unsupported(
                    "it writes to a tensor that shares memory with another argument or constant. "
                    "Pass a clone."
                )

    def check_constants(self) -> None:
        """NumPy can write to a tensor's memory without an op. Such a storage is not resizable."""
        for external in self._externals.values():
            maker = self.trace.producer(external.value.var, "constant")
            if maker is None or external.real.untyped_storage().resizable():
                continue
            if maker.attrs["value"] != Constant.of(to_array(external.real)):
                message = "a tensor is changed through NumPy after this use of it. Copy it."
                raise AccyError("unsupported", message, maker.source)

    def holding(self, value: Node, strides: Any = None, device: Any = "cpu") -> Any:
        """A fake with a new storage."""
        options = {"dtype": DTYPES[value.format], "device": device}
        with self.fake_mode:
            fake = (
                torch.empty(value.shape, **options)
                if strides is None
                else torch.empty_strided(value.shape, strides, **options)
            )
        self._storages[fake.untyped_storage()] = Storage(Layout.of(fake), value)
        return fake

    def bind(self, fake: Any, value: Node) -> Any:
        """Give `value` to an op's new result, and return the fake that holds it."""
        if fake.untyped_storage() in self._storages:  # A meta kernel may return its operand.
            return self.holding(value, None, fake.device)
        self._storages[fake.untyped_storage()] = Storage(Layout.of(fake), value)
        return fake

    def _storage(self, fake: Any) -> Storage:
        if fake.is_neg() or fake.untyped_storage() not in self._storages:
            raise unsupported("it reads a tensor whose value could not be traced")
        if fake.untyped_storage() in self._stale:
            raise self.refuse(
                "x[i] with a scalar tensor i is imported as a copy, so a write to it or to x "
                "cannot reach the other. Use x[i].clone(), or x[i] = x[i] + y for x[i] += y."
            )
        return self._storages[fake.untyped_storage()]

    def stand_for_view(self, copy: Any, base: Any) -> None:
        """After a write to either of the two, refuse to read the other."""
        storages = [self.fake(each).untyped_storage() for each in (copy, base)]
        group = set(storages).union(*(self._aliases.get(each, ()) for each in storages))
        self._aliases.update(dict.fromkeys(group, group))

    def read(self, tensor: Any) -> Node:
        fake = self.fake(tensor)
        nbytes = fake.untyped_storage().nbytes()
        return self._storage(fake).read(Layout.of(fake), type_of(fake).format, nbytes)

    def write(self, fake: Any, value: Node) -> None:
        if external := self._externals.get(fake.untyped_storage()):
            external.is_written = True
            self._refuse_shared_writes(external)
        storage = fake.untyped_storage()
        self._storage(fake).write(Layout.of(fake), value, storage.nbytes())
        self._stale |= self._aliases.get(storage, set()) - {storage}

    def is_written(self, real: Any) -> bool:
        fake = self._captured.get(id(real))
        return fake is not None and self._externals[fake.untyped_storage()].is_written

    def written_constants(self) -> list[Any]:
        """The captured tensors that a real call would change."""
        return [each.real for each in self._externals.values() if self.is_written(each.real)]

    def is_partial(self, fake: Any) -> bool:
        """Whether the real storage holds other elements than the fake's, or in other places."""
        external = self._externals.get(fake.untyped_storage())
        if external is None:
            return False
        real = external.real
        is_whole = real.untyped_storage().nbytes() == real.numel() * real.element_size()
        return not (is_whole and Layout.of(real).is_one_to_one())

    def _constant_region(self, fake: Any) -> Region | None:
        """The ops that compute `fake`, or None if it depends on an argument."""
        value = self.read(fake)
        cone = yielding(self.trace.scopes[0].finish(), [value.var])
        used = {*cone.yields, *(var for op in cone.walk() for var in op.operands)}
        return Region((), cone.ops, cone.yields) if used.isdisjoint(cone.params) else None

    def is_constant(self, fake: Any) -> bool:
        return self._constant_region(fake) is not None

    def evaluate(self, fake: Any) -> Any:
        """A real tensor with the contents of `fake`, or None if they depend on an argument."""
        if (region := self._constant_region(fake)) is None:
            return None
        (array,) = compile(Program.of("constant", region), "interp")()
        return to_tensor(array, type_of(fake).format)
