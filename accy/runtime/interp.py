"""The interpreter as a device."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from accy.backends import Code
from accy.backends.interp import BACKEND
from accy.backends.interp.launch import Launch, run
from accy.backends.interp.routine import prepare
from accy.ir import TARGETS, AccyError, Array, Format, Target
from accy.runtime.device import Device
from accy.runtime.handles import Buffer, Dispatch
from accy.sanitizer import Findings, Storage


class SanitizedDevice(Device):
    """A device whose buffers are `Storage`, and so know which of their bytes were written."""

    host_cost = 2
    _found: Findings | None = None

    @contextlib.contextmanager
    def collecting(self) -> Iterator[Findings]:
        """Inside the `with`, races and uses of uninitialised values are collected, not raised.

        Each launch runs to its end, unless it has a fault that cannot be passed, such as an access
        out of bounds. An enclosing `collecting` also gets what this one finds.
        """
        outer, found = self._found, Findings()
        self._found = found
        try:
            yield found
        finally:
            self._found = outer
            if outer is not None:
                outer.add(found.errors, found.benign.elements())

    def _alloc(self, format: Format, count: int) -> Storage:
        return Storage(count * format.nbytes)

    def _upload(self, buffer: Buffer, array: Array) -> None:
        buffer.storage.upload(array)

    def _download(self, buffer: Buffer) -> Array:
        storage: Storage = buffer.storage
        return storage.download(buffer.format.dtype)

    def _copy(self, to: Buffer, at: int, source: Buffer, start: int, count: int) -> None:
        size = to.format.nbytes
        to.storage.copy_from(source.storage, at * size, start * size, count * size)

    def _free(self, buffer: Buffer) -> None:
        """Dropping the storage is enough."""


class InterpreterDevice(SanitizedDevice):
    """Runs kernel IR on NumPy, for any target. A launch raises its own fault.

    With `tracks_exemptions` it also works out where another device may differ from it.
    """

    name = "interp"
    backend = BACKEND

    def __init__(self, target: Target | None = None, *, tracks_exemptions: bool = False) -> None:
        self.target = target or TARGETS["sm_90"]
        self.tracks_exemptions = tracks_exemptions

    def exemptions(self, buffer: Buffer) -> Array:
        """Each element's taint, as in `accy.sanitizer.taint`. Uploading clears it."""
        self._check(buffer)
        if not self.tracks_exemptions:
            raise AccyError("unsupported", "this device was made without tracks_exemptions=True")
        storage: Storage = buffer.storage
        taint = None
        if storage.taint is not None:
            taint = storage.read_taint(np.arange(buffer.count), buffer.format.nbytes)
        return np.zeros(buffer.count, np.uint8) if taint is None else taint.astype(np.uint8)

    def _load(self, code: Code) -> tuple[Any, Mapping[str, Buffer]]:
        routine = prepare(code.kernel, code.target)
        globals = {}
        for op in routine.listing.fixed:
            if op.name == "global":
                buffer = globals[op.attrs["name"]] = self.wrap(op.attrs["value"].array)
                buffer.is_borrowed = True
        return routine, globals

    def _launch(self, dispatch: Dispatch) -> None:
        module = dispatch.module
        arguments = [arg.storage if isinstance(arg, Buffer) else arg for arg in dispatch.args]
        globals = {name: buffer.storage for name, buffer in module.globals.items()}
        shape = dispatch.grid, dispatch.block
        launch = Launch(module.loaded, *shape, arguments, globals, dispatch.shared_bytes)
        run(launch, self.tracks_exemptions, self._found)
