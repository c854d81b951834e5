"""The structures that native code and Python share.

Each thread of the host runs one block at a time, and has a `WORKER` of its own. Each warp of the
block has a frame, in which every register has a slot for its 32 values and one for its taint: a
bit for each lane. A predicate is also a bit for each lane.
"""

from __future__ import annotations

from enum import IntEnum
from typing import Any

import numpy as np

from accy.ir import WARP

MOST_WARPS = 32
ALL_LANES = 2**WARP - 1
# A block's shared memory is followed in chunks of this many bytes, for the sake of `wgmma`.
CHUNK_BITS = 4
# Global memory is locked and saved in pages of this many bits.
PAGE_BITS = 12
# The taint of the bytes that an unfinished copy writes.
UNFINISHED = 0x80
MOST_PENDING = 64
# What a shadow cell has room for. The highest such time is that of an unfinished copy.
TIME_BITS = 27
SPACES = {"global": 1, "const": 1, "shared": 2, "local": 4, "param": 8, None: 15}


class Status(IntEnum):
    """Why native code has returned. It can go on after `PAUSED`, `UNMAPPED` and `LOG_FULL`."""

    DONE = 0
    PAUSED = 1
    UNMAPPED = 2
    LOG_FULL = 3
    # A store has reached a buffer that was taken to be only read.
    UNSHADOWED = 4
    # The rest leave the launch to the reference engine.
    FAULT = 5
    UNINITIALIZED = 6
    OUT_OF_BOUNDS = 7
    RACE = 8
    DIVERGENCE = 9
    LONG_LOOP = 10
    NO_ROOM = 11


def _words(names: str, *vectors: tuple[Any, ...]) -> np.dtype[Any]:
    """The `vectors` come first, where they are aligned."""
    return np.dtype([*vectors, *((name, np.int64) for name in names.split())])


# `base` is a generic address, and the other addresses are the host's, or 0. Each thread's part of
# local memory is `stride` after the last. `clean` has in each byte the taint that stands for none.
# A cell of `shadow` stands for 2**`shift` bytes.
REGION = _words(
    "base nbytes space alignment stride data taint clean covered shadow shift chunks "
    "pages saved_data saved_taint"
)
PAGE = np.dtype([("is_locked", np.int32), ("state", np.int32)])
# A page's shadow is cleared when it is first read or written. Before its first write it is saved,
# unless it is blank: all zeros, and all uninitialised.
UNUSED, READ, SAVED, BLANK = range(4)
# When each chunk was last written, and last read by a `wgmma`.
CHUNK = _words("written read")
# An unfinished `cp.async`.
COPY = _words("region offset nbytes thread group")
# A run of bytes of global memory, and the number of the access that used it.
LOGGED = _words("access region start end")
# What `accesses.locate` has found for one warp. If all its lanes access one address, `step` is 0,
# and if each follows the last, their bytes. Otherwise it is -1.
LOCATED = _words("region lanes step", ("offsets", np.int64, WARP), ("padding", np.int64, 5))
# A place at which lanes can wait, and the record that follows it.
NODE = _words("record", ("lanes", np.uint32, MOST_WARPS))
# As `execution.warpgroups` keeps it for each warp. Here all of a block's warps run together.
WGMMA_REGISTER = _words("accumulates multiplies written accessed shape")

WORKER = _words(
    # The record to go on from, and the address that no region has, with the kind of access.
    "record status unmapped is_write budget externals "
    # `shared` is the address of a `SHARED`, and `block` the number of the current one.
    "shared block_count chunk block chunk_end grid_x grid_y is_structured trips "
    "frames frame_bytes warp_count "
    "nodes node_states node_count queued loop_trips "
    "regions region_count located "
    # The taint and the shadow of the block's own memory.
    "own_taint own_taint_bytes own_shadow own_shadow_bytes "
    "log log_end log_limit "
    # Each barrier, fence and commit advances `now`, and accesses are stamped with it.
    "now block_time start_time "
    "copies copy_mask first_copy end_copy copy_groups "
    # What was written before `proxy_time` may be read by a `wgmma`, and what one has read before
    # `reusable_time` may be written.
    "proxy_fence proxy_time wgmma_fence last_wgmma finished_time reusable_time wgmma_groups "
    "wgmma_registers",
    ("commit_times", np.int64, MOST_PENDING),
    ("warp_times", np.int64, MOST_WARPS),
    # For each warp: the lanes that run now, those that barriers wait for, and those that exist.
    ("active", np.uint32, MOST_WARPS),
    ("awaited", np.uint32, MOST_WARPS),
    ("existing", np.uint32, MOST_WARPS),
    # A bit for each warp that has an active lane, and for each that the latest access has located.
    ("active_warps", np.uint32),
    ("located_warps", np.uint32),
)
SHARED = _words("next_block")
