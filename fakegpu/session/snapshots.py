"""The memory that a launch touched, as it was beforehand, in arrays that a case can store.

| Array | Has a row for each | Which holds |
|---|---|---|
| `allocations` | allocation | its address and its bytes |
| `pages` | page of 4,096 bytes | its allocation's row, and its number in that |
| `data`, `uninitialized` | page | its bytes, and a bit for each that was never written |
| `variables` | variable of the module, in the order of their names | its address |
| `sample` | block that ran, if not all did | its number |
| `cluster` | axis, if the launch gave a cluster's extents | its extent |
| `cooperative` | launch, if it was cooperative | 1 |
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from accy.host.memory import LAZY_BYTES, room_for
from accy.ir import Array, require
from accy.ir.launches import as_grid
from accy.sanitizer import PAGE, UNINITIALIZED, Storage, Window, new_storage
from fakegpu.emulator import EmulatedDevice
from fakegpu.session.calls import Call, Execution, load

# The type of each array, and the shape of its rows.
_ARRAYS = {
    "allocations": (np.int64, (2,)),
    "pages": (np.int64, (2,)),
    "data": (np.uint8, (PAGE,)),
    "uninitialized": (np.uint8, (PAGE // 8,)),
    "variables": (np.int64, ()),
    "sample": (np.int64, ()),
    "cluster": (np.int64, ()),
    "cooperative": (np.int64, ()),
}
_LAST_ADDRESS = 1 << 60


def capture(execution: Execution) -> dict[str, Array]:
    pages, data, flags = [], [], []
    for row, storage in enumerate(execution.before.values()):
        is_window = isinstance(storage, Window)
        numbers = storage.pages if is_window else range(_page_count(storage.nbytes))  # type: ignore[attr-defined]
        pages += [(row, number) for number in numbers]
        span = slice(0, min(len(numbers) * PAGE, storage.data.size))
        padding = 0, len(numbers) * PAGE - span.stop
        taint = storage.taint_of(span)
        unwritten = np.zeros(span.stop, bool) if taint is None else taint == UNINITIALIZED
        data.append(np.pad(storage.data[span], padding))
        flags.append(np.packbits(np.pad(unwritten, padding)))
    arrays = {
        "allocations": [(address, each.nbytes) for address, each in execution.before.items()],
        "pages": pages,
        "data": np.concatenate(data) if data else [],
        "uninitialized": np.concatenate(flags) if flags else [],
        "variables": [address for _, address in sorted(execution.call.variables.items())],
        "sample": execution.call.sample,
        "cluster": execution.call.cluster or (),
        "cooperative": [1] * execution.call.is_cooperative,
    }
    return {
        name: np.asarray(arrays[name], dtype).reshape(-1, *row)
        for name, (dtype, row) in _ARRAYS.items()
    }


def replay(emulator: EmulatedDevice, call: Call, snapshot: Mapping[str, Array]) -> None:
    """Launch it again. The variables, the sample and the attributes are the snapshot's."""
    module, variables = load(emulator, call.kernel)
    addresses = snapshot["variables"].tolist()
    _require(len(addresses) == len(variables), "it does not have the module's variables")
    call = replace(
        call,
        variables=dict(zip(sorted(variables), addresses, strict=True)),
        sample=tuple(snapshot["sample"].tolist()),
        cluster=as_grid(snapshot["cluster"].tolist()) if snapshot["cluster"].size else None,
        is_cooperative=bool(snapshot["cooperative"].any()),
    )
    with room_for("the saved memory"):
        allocations = _restored(snapshot)
    Execution(call, allocations).run(emulator, module)


def require_well_formed(snapshot: Mapping[str, Array], call: Call) -> None:
    _require(snapshot.keys() == _ARRAYS.keys(), f"it must have the arrays {', '.join(_ARRAYS)}")
    for name, (dtype, row) in _ARRAYS.items():
        array = snapshot[name]
        fits = array.dtype == dtype and array.ndim and array.shape[1:] == row
        _require(fits, f"{name} has the wrong type or shape")
        is_in_range = dtype is np.uint8 or ((array >= 0) & (array < _LAST_ADDRESS)).all()
        _require(is_in_range, f"{name} has a number that is out of range")
    (rows, numbers), sizes = snapshot["pages"].T, snapshot["allocations"][:, 1]
    counts = {len(snapshot[name]) for name in ("pages", "data", "uninitialized")}
    _require(len(counts) == 1, "pages, data and uninitialized differ in length")
    is_inside = (rows < len(sizes)).all() and (numbers < -(-sizes[rows] // PAGE)).all()
    _require(is_inside, "a page lies outside its allocation")
    # So a small file cannot ask for much memory.
    is_whole = np.bincount(rows, minlength=len(sizes)) * PAGE >= sizes
    _require((is_whole | (sizes >= LAZY_BYTES)).all(), "an allocation lacks some of its pages")
    sample = snapshot["sample"].tolist()
    is_sample = sample == sorted(set(sample)) and max(sample, default=0) < math.prod(call.grid)
    _require(is_sample, "the sample is not of the grid's blocks")


def _restored(snapshot: Mapping[str, Array]) -> dict[int, Storage]:
    allocations = snapshot["allocations"].tolist()
    storages = [new_storage(nbytes) for _, nbytes in allocations]
    rows = zip(snapshot["pages"].tolist(), snapshot["data"], snapshot["uninitialized"], strict=True)
    for (row, number), data, flags in rows:
        storage, start = storages[row], number * PAGE
        length = min(PAGE, storage.nbytes - start)
        storage.data[start : start + length] = data[:length]
        taint = np.unpackbits(flags)[:length] * np.uint8(UNINITIALIZED)
        storage.set_taint(slice(start, start + length), taint)
    return {address: each for (address, _), each in zip(allocations, storages, strict=True)}


def _page_count(nbytes: int) -> int:
    return -(-nbytes // PAGE)


def _require(condition: object, problem: str) -> None:
    require(condition, "bad_file", f"the saved memory is damaged: {problem}")
