"""Ops of kernels: ids, memory, vectors, synchronisation, warps and tensor cores.

Threads of a block are numbered x fastest, then y, then z; each 32 in that order are a warp.
An index has any integer format, counts elements, is read by its own sign, and never wraps.
"""

from __future__ import annotations

from typing import Literal, TypeAlias

from accy import limits
from accy.errors import AccyError, require
from accy.ir.formats import Format, bf16, f16, f32, f64, i1, i32, i64, u32
from accy.ir.scalar_ops import constant_type, same_type
from accy.ir.table import Types, define
from accy.ir.types import BufferType, Constant, Shape, Type

Axis: TypeAlias = Literal["x", "y", "z"]
Scope: TypeAlias = Literal["block", "device", "system"]
Order: TypeAlias = Literal["relaxed", "acquire", "release", "acq_rel"]
AtomicKind: TypeAlias = Literal["add", "min", "max", "and", "or", "xor", "exchange", "cas"]
ShuffleMode: TypeAlias = Literal["index", "up", "down", "xor"]
Estimate: TypeAlias = Literal["div", "sqrt", "rsqrt", "exp2", "log2", "sin", "cos", "tanh"]

ID_OPS = ("thread_id", "block_id", "block_size", "grid_size")
# How `print` writes a float: with the digits that tell any two apart.
PRINTF_FLOATS = {f32: "%.9g", f64: "%.17g"}
_FLAG = Type(i1)


def _expect(what: str, found: Type, expected: Type) -> None:
    if found != expected:
        wrong = f"{what} is {found}, but must be {expected}"
        require(found.shape == expected.shape, "shape_mismatch", wrong)
        cure = f"Convert it: x.astype(accy.{expected.format})."
        raise AccyError("format_mismatch", f"{wrong}. {cure}")


def _id(*, axis: Axis) -> Type:
    return Type(u32)


for _name in ID_OPS:
    define(_name, "kernel", *(("tile",) if _name in ("block_id", "grid_size") else ()))(_id)


def _declared(type: BufferType, align: int) -> BufferType:
    require(type.size is None or type.size > 0, "bad_shape", "the size must be at least 1")
    power_of_two = type.format.nbytes <= align <= 1024 and align.bit_count() == 1
    require(power_of_two, "bad_attribute", f"{type.format} cannot be aligned to {align} bytes")
    return type


@define("shared", "kernel", "tile", pure=False)
def _shared(*, format: Format, size: int, name: str, align: int = 16) -> BufferType:
    """Uninitialised memory of the block: one allocation, however often the op runs."""
    return _declared(BufferType(format, size, "shared"), align)


@define("dynamic_shared", "kernel", pure=False)
def _dynamic_shared(*, format: Format, name: str, offset: int = 0) -> BufferType:
    """The launch's `shared_bytes`, which are aligned to 16, from a byte offset on."""
    if offset < 0 or offset % format.nbytes:
        raise AccyError("misaligned", f"{format} cannot start at byte {offset}")
    return BufferType(format, None, "shared")


@define("scratch", "kernel", pure=False)
def _scratch(*, format: Format, size: int, name: str, align: int = 16) -> BufferType:
    """Uninitialised memory of the thread: one allocation, however often the op runs."""
    return _declared(BufferType(format, size, "scratch"), align)


@define("global", "kernel", "tile", pure=False)
def _global(*, name: str, value: Constant, align: int = 16) -> BufferType:
    """Memory of the loaded module, which lasts from launch to launch."""
    require(name, "bad_name", "a module global needs a name")
    type = constant_type(value=value)
    limits.check("bytes in a module global", type.size * type.format.nbytes, limits.GLOBAL_BYTES)
    return _declared(BufferType(type.format, type.size), align)


def _access(index: Type, shape: Shape, mask: Type | None, aligned: bool) -> None:
    require(index.format.is_integer, "bad_format", f"an index is an integer, not {index.format}")
    require(index.shape in ((), shape), "shape_mismatch", f"{index} cannot index {list(shape)}")
    if mask is not None and mask != _FLAG:
        _expect("the mask", mask, Type(i1, shape))
    if aligned:
        whole = shape and shape[0].bit_count() == 1 and not index.shape
        require(whole, "bad_attribute", "only 2, 4, 8... adjacent lanes can be aligned")


@define("load", "kernel", pure=False)
def _load(
    buffer: BufferType,
    index: Type,
    mask: Type | None = None,
    other: Type | None = None,
    *,
    shape: Shape = (),
    aligned: bool = False,
) -> Type:
    """Reads a scalar, adjacent lanes from a scalar index, or one lane for each of a vector's.

    A mask is a scalar or has a flag for each lane; a lane that it turns off touches no memory
    and takes its value from `other`. `aligned` promises that the address is a multiple of the
    vector's size in bytes, or of 16 if that is less, so that a GPU can move it in one piece.
    """
    _access(index, shape, mask, aligned)
    result = Type(buffer.format, shape)
    require(
        (mask is None) == (other is None), "bad_arity", "give both a mask and `other`, or neither"
    )
    if other is not None:
        _expect("other", other, result)
    return result


@define("store", "kernel", pure=False)
def _store(
    buffer: BufferType, index: Type, value: Type, mask: Type | None = None, *, aligned: bool = False
) -> Types:
    """Writes where `load` would read. Lanes that share an index land in ascending order."""
    _access(index, value.shape, mask, aligned)
    _expect("the value", value, Type(buffer.format, value.shape))
    return ()


@define("prefetch", "kernel", pure=False)
def _prefetch(buffer: BufferType, index: Type) -> Types:
    """A hint that an element will be read later. It has no effect, and the index may be any."""
    _access(index, (), None, aligned=False)
    return ()


def _atomic_cell(buffer: BufferType, index: Type) -> Type:
    _access(index, (), None, aligned=False)
    require(buffer.space != "scratch", "bad_type", "atomics are for global and shared memory")
    require(buffer.format.bits >= 16, "bad_format", "atomics need a format of at least 16 bits")
    return Type(buffer.format)


@define("atomic", "kernel", pure=False)
def _atomic(
    buffer: BufferType,
    index: Type,
    value: Type,
    expected: Type | None = None,
    *,
    kind: AtomicKind,
    order: Order = "relaxed",
) -> Type:
    """Updates an element at device scope, and gives what it held.

    "min" and "max" are `minimum` and `maximum`. "cas" stores `value` if the element has the
    bits of `expected`. An `order` acts as a device fence after (acquire) or before (release).
    """
    cell = _atomic_cell(buffer, index)
    require((kind == "cas") == (expected is not None), "bad_arity", "only cas has `expected`")
    _expect("the value", value, cell)
    _expect("the expected value", expected or cell, cell)
    bitwise = kind in ("and", "or", "xor")
    require(not (bitwise and cell.format.is_float), "bad_format", f"{kind} is for integers")
    return cell


@define("atomic_load", "kernel", pure=False)
def _atomic_load(
    buffer: BufferType, index: Type, *, order: Literal["relaxed", "acquire"] = "relaxed"
) -> Type:
    return _atomic_cell(buffer, index)


@define("copy_async", "kernel", pure=False)
def _copy_async(
    to: BufferType, to_index: Type, source: BufferType, index: Type, mask: Type, *, count: int
) -> Types:
    """Starts to copy `count` elements, or zeros where `mask` is false, to shared memory.

    They make 4, 8 or 16 bytes, and both addresses are multiples of that.
    """
    spaces = (source.space, to.space) == ("global", "shared")
    require(spaces, "bad_type", "it copies from global to shared memory")
    _expect("the source", Type(source.format), Type(to.format))
    _access(to_index, (), mask, aligned=False)
    _access(index, (), mask, aligned=False)
    nbytes = count * to.format.nbytes
    require(nbytes in (4, 8, 16), "bad_attribute", f"it moves 4, 8 or 16 bytes, not {nbytes}")
    return ()


@define("copy_wait", "kernel", pure=False)
def _copy_wait(*, pending: int = 0) -> Types:
    """Waits until at most the last `pending` groups that this thread committed are unfinished."""
    require(pending >= 0, "bad_attribute", "pending cannot be negative")
    return ()


def _effect() -> Types:
    return ()


for _name in ("barrier", "warp_barrier", "copy_commit"):
    define(_name, "kernel", pure=False)(_effect)


@define("fence", "kernel", pure=False)
def _fence(*, scope: Scope) -> Types:
    return ()


@define("assert", "kernel", "tile", pure=False)
def _assert(condition: Type, *, message: str) -> Types:
    _expect("the condition", condition, _FLAG)
    return ()


@define("length", "kernel", "tile")
def _length(buffer: BufferType) -> Type:
    """The number of elements in the argument of a parameter that has no fixed size."""
    is_open = buffer.space == "global" and buffer.size is None
    require(is_open, "bad_type", f"{buffer} is not a parameter of open size")
    return Type(i64)


@define("print", "kernel", "tile", pure=False)
def _print(*values: Type, pieces: tuple[str, ...]) -> Types:
    """Prints a line: `pieces` with the values between them."""
    require(len(pieces) == len(values) + 1, "bad_arity", "it needs one {} for each value")
    for value in values:
        printable = not value.shape and (value.format.is_integer or value.format in PRINTF_FLOATS)
        require(printable, "bad_type", f"{value} is not a scalar integer, f32 or f64")
    return ()


def _lane(vector: Type, lane: int, vectors: int = 1) -> Type:
    require(vector.shape, "bad_type", f"{vector} is not a vector")
    require(0 <= lane < vectors * vector.size, "bad_attribute", f"{vector} has no lane {lane}")
    return Type(vector.format)


@define("splat", "kernel")
def _splat(x: Type, *, lanes: int) -> Type:
    _expect("the value", x, Type(x.format))
    return Type(x.format, (lanes,))


@define("pack", "kernel")
def _pack(first: Type, *rest: Type) -> Type:
    return _splat(same_type(first, *rest), lanes=1 + len(rest))


@define("extract", "kernel")
def _extract(vector: Type, *, lane: int) -> Type:
    return _lane(vector, lane)


@define("insert", "kernel")
def _insert(vector: Type, x: Type, *, lane: int) -> Type:
    _expect("the value", x, _lane(vector, lane))
    return vector


@define("permute", "kernel")
def _permute(a: Type, b: Type, *, lanes: tuple[int, ...]) -> Type:
    """Picks lanes from those of `a` followed by those of `b`."""
    for lane in (min(lanes), max(lanes)) if lanes else ():
        _lane(same_type(a, b), lane, vectors=2)
    return Type(a.format, (len(lanes),))


@define("active_mask", "kernel", pure=False)
def _active_mask() -> Type:
    """The warp's lanes that the enclosing regions enable. Not every lane need reach it."""
    return Type(u32)


@define("ballot", "kernel", pure=False)
def _ballot(predicate: Type) -> Type:
    """A bit for each lane of the warp whose predicate holds."""
    _expect("the predicate", predicate, _FLAG)
    return Type(u32)


@define("shuffle", "kernel", pure=False)
def _shuffle(value: Type, amount: Type, *, mode: ShuffleMode) -> Type:
    """Another lane's value. The amount is modulo 32; a missing lane gives the caller's own."""
    require(value.format.bits == 32 and not value.shape, "bad_type", "it moves a 32-bit scalar")
    _expect("the amount", amount, Type(u32))
    return value


@define("mma", "kernel", pure=False)
def _mma(a: Type, b: Type, c: Type) -> Type:
    """A full warp's `a @ b + c`, on fragments laid out as for PTX's `mma.sync.row.col`.

    f16 and bf16 operands make m16n8k16. f32 operands make m16n8k8, and are read as tf32: their
    low 13 bits are ignored. The sum is f32, or f16 for f16 operands.
    """
    require(a.format in (f16, bf16, f32), "bad_format", f"it takes f16 bf16 f32, not {a.format}")
    _expect("fragment a", a, Type(a.format, (16 // a.format.nbytes,)))
    _expect("fragment b", b, Type(a.format, (8 // a.format.nbytes,)))
    _expect("fragment c", c, Type(f16 if a.format is c.format is f16 else f32, (4,)))
    return c


@define("load_matrix", "kernel", pure=False)
def _load_matrix(buffer: BufferType, index: Type, *, turned: bool) -> Type:
    """A full warp reads four 8 × 8 matrices, laid out as by PTX's `ldmatrix.x4`, for `mma`.

    Each lane's index, a multiple of 8, is the start of one of the 32 rows. A lane gets two
    neighbours from a row of each matrix, or from a column if they are `turned`.
    """
    fits = buffer.space == "shared" and buffer.format in (f16, bf16)
    require(fits, "bad_type", "it reads f16 or bf16 in shared memory")
    _expect("the index", index, Type(i32))
    return Type(buffer.format, (8,))


@define("estimate", "kernel")
def _estimate(*operands: Type, function: Estimate, flush: bool = False) -> Type:
    """A GPU's own approximation: `div.full` or an `.approx` instruction, with PTX's bound."""
    require(len(operands) == 1 + (function == "div"), "bad_arity", "wrong number of operands")
    require(operands[0].format is f32, "bad_format", "it takes f32")
    return same_type(*operands)


@define("fma_pairs", "kernel")
def _fma_pairs(a: Type, b: Type, c: Type) -> Type:
    """Each lane of `a` and `b` holds two bf16. Adds to `c` the product of their high halves, and
    then that of their low halves, as by `fma`. It promises that no operand or sum is subnormal.
    """
    _expect("the pairs", same_type(a, b), Type(u32, c.shape))
    _expect("the sum", c, Type(f32, c.shape))
    return c
