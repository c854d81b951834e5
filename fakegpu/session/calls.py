"""A launch as a driver sees it: parameters as bytes, and allocations that keep their addresses."""

from __future__ import annotations

import bisect
import copy
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from accy.arithmetic import Lanes
from accy.backends.ptx.symbols import user_name
from accy.ir import Dim3
from accy.ptx_kernel import PtxKernel, PtxParam
from accy.runtime.handles import Dispatch, Module, Param
from accy.sanitizer import Access, AccessLog, Memory, Storage, Window
from fakegpu.emulator import EmulatedDevice
from fakegpu.emulator.execution.spaces import Piece, Region, Space
from fakegpu.emulator.parsing.syntax import Variable

_UNNAMED = "<unnamed buffer>"


@dataclass(frozen=True)
class Call:
    """`kernel` names every parameter of its entry, and `args` has the bytes of each.

    `variables` has the address of each of the module's, by its name in the PTX. `sample` has the
    numbers of the blocks to run, if not all.
    """

    kernel: PtxKernel
    grid: Dim3
    block: Dim3
    shared_bytes: int
    args: tuple[bytes, ...]
    variables: Mapping[str, int] = field(default_factory=dict)
    sample: tuple[int, ...] = ()
    cluster: Dim3 | None = None
    is_cooperative: bool = False

    def words(self) -> Iterator[tuple[PtxParam, int]]:
        """Each value that could be a pointer. One in a struct is named after its offset."""
        for param, arg in zip(self.kernel.params, self.args, strict=True):
            for at in range(0, len(arg) - 7, 8):
                member = param if len(arg) == 8 else PtxParam(f"{param.name}.<byte {at}>", None)
                yield member, int.from_bytes(arg[at : at + 8], "little")


def load(emulator: EmulatedDevice, kernel: PtxKernel) -> tuple[Module, dict[str, Storage]]:
    """The kernel, and apart from it the module's variables, for the caller to give addresses."""
    module = emulator.load(kernel.text, entry=kernel.entry)
    variables = {variable.name: each.storage for variable, each in module.loaded.storage.items()}
    return replace(module, loaded=replace(module.loaded, storage={}), globals={}), variables


class Execution:
    """One call on `allocations`, which are by address.

    Afterwards, `before` has what each allocation that it touched held beforehand, and `logs`
    what it did there.
    """

    def __init__(self, call: Call, allocations: Mapping[int, Storage]) -> None:
        self.call, self.allocations = call, dict(sorted(allocations.items()))
        self.before: dict[int, Storage] = {}
        self.logs: dict[Storage, AccessLog] = {}

    def run(self, emulator: EmulatedDevice, module: Module) -> None:
        call = self.call
        named = replace(
            module,
            name=call.kernel.name,
            params=tuple(Param(name, None) for name in call.kernel.param_names),
            loaded=replace(
                module.loaded,
                layout=self._layout,
                sample=call.sample,
                cluster=call.cluster,
                is_cooperative=call.is_cooperative,
                logs=self.logs,
            ),
            foreign=None,
        )
        args = [np.void(each) for each in call.args]
        shape = {"grid": call.grid, "block": call.block}
        emulator.launch(named, **shape, args=args, shared_bytes=call.shared_bytes)

    def pointers(self) -> Iterator[tuple[PtxParam, int, int]]:
        """Each pointer among the arguments, with its allocation's address and its offset in it."""
        starts = list(self.allocations)
        for param, word in self.call.words():
            if at := bisect.bisect(starts, word):
                start = starts[at - 1]
                if word - start <= self.allocations[start].nbytes:
                    yield param, start, word - start

    def _layout(self, dispatch: Dispatch) -> tuple[Space, dict[Variable, int]]:
        """An allocation is named after its variable, or else the lowest pointer into it."""
        variables = self.call.variables
        names = {at: (PtxParam(user_name(name), None), 0) for name, at in variables.items()}
        for param, start, offset in sorted(self.pointers(), key=lambda each: each[2]):
            names.setdefault(start, (param, offset))
        regions = []
        for address, storage in self.allocations.items():
            param, offset = names.get(address, (PtxParam(_UNNAMED, None), 0))
            memory = Memory.of(param.name, storage)
            memory.origin = offset
            itemsize = param.format.nbytes if param.is_pointer and param.format else 0
            regions.append(Region(memory, itemsize))
        declared = dispatch.module.loaded.variables
        space = _Mapped(list(self.allocations), regions, self.before)
        return space, {each: variables[each.name] for each in declared}


class _Mapped(Space):
    """An address belongs to the nearest allocation, so a stray one is reported against that."""

    def __init__(self, bases: list[int], regions: list[Region], before: dict[int, Storage]) -> None:
        self.name, self.regions, self.bases, self._before = "global", regions, bases, before
        spans = zip(itertools.pairwise(bases), regions, strict=False)
        self._borders = np.array(
            [(a + region.memory.allocation.storage.nbytes + b) // 2 for (a, b), region in spans],
            np.int64,
        )

    def pieces(self, who: Access, addresses: Lanes) -> Iterator[Piece]:
        if not self.regions:
            yield from super().pieces(who, addresses)
        low, high = self._borders.searchsorted([addresses.min(), addresses.max()], "right")
        if low == high:
            self._touch(low)
            yield Piece(self.name, self.regions[low], None, addresses - self.bases[low])
            return
        slots = self._borders.searchsorted(addresses, "right")
        for slot in np.unique(slots):
            self._touch(slot)
        yield from self._split(addresses, slots)

    def _touch(self, slot: int) -> None:
        address, storage = self.bases[slot], self.regions[slot].memory.allocation.storage
        if isinstance(storage, Window):  # which ends a launch with the earlier contents
            self._before[address] = storage
        elif address not in self._before:
            self._before[address] = copy.deepcopy(storage)
