"""How large a program or kernel may be. Each limit is accepted, and one more is refused.

A GPU's own limits are with its other facts, in `launches` and `targets`.
"""

from accy.errors import AccyError

FILE_BYTES = 2**28
LIST_ITEMS = 200_000  # in a program's text
KERNEL_PARAMETERS = 256
NAME_LENGTH = 255
OPS = 200_000
NESTING = 32
RANK = 16
ELEMENTS = 2**40  # of a tensor or a buffer, and along any one axis
CONSTANT_BYTES = 2**30  # as stored: a constant of one repeated value holds it once
GLOBAL_BYTES = 2**28  # of a module global
VECTOR_LANES = 64
TILE_ELEMENTS = 16_384
PRINTED_VALUES = 32  # in a line: CUDA's printf takes no more


def check(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise AccyError("limit", f"too many {what}: {count:,}, where the limit is {limit:,}")
