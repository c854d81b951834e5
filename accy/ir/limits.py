"""How large a program or kernel may be. Each limit is accepted, and one more is refused."""

from accy.ir.errors import AccyError

FILE_BYTES = 2**28
KERNEL_PARAMETERS = 256
NAME_LENGTH = 255
OPS = 200_000
NESTING = 32
RANK = 16
ELEMENTS = 2**40  # of a tensor or a buffer, and along any one axis
VECTOR_LANES = 64
TILE_ELEMENTS = 16_384


def check(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise AccyError("limit", f"too many {what}: {count:,}, where the limit is {limit:,}")
