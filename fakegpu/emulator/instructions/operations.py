"""What a row tells the native engine of its instruction. One that tells nothing is not run there.

Operations that are equal, and whose operands have the same types, share their machine code.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

from accy.arithmetic import Lanes

if TYPE_CHECKING:
    from fakegpu.emulator.instructions.fragments import Layout
    from fakegpu.emulator.instructions.operands import Input
    from fakegpu.emulator.parsing.syntax import Register


@dataclass(frozen=True)
class Compute:
    """`function` gives the results of each lane from its inputs. `name` identifies it."""

    name: str
    function: Callable[..., Sequence[Lanes]] = field(compare=False)


@dataclass(frozen=True)
class Move:
    """Each input goes to one result."""


@dataclass(frozen=True)
class Transfer:
    """A weak load or store of elements of `type`, one for each result or input.

    With an `order`, it moves rows of 8×8 matrices, and that permutes the bytes of each matrix.
    """

    is_load: bool
    type: str
    is_noncoherent: bool = False
    order: tuple[int, ...] = ()


@dataclass(frozen=True)
class Copy:
    """A `cp.async` to the first pointer from the second. Its input says how much to read."""

    nbytes: int


@dataclass(frozen=True)
class Group:
    """Commits the unfinished copies or matmuls, or waits for all but `pending` groups, or both."""

    of: Literal["copies", "matmuls"]
    commits: bool
    pending: int | None


@dataclass(frozen=True)
class Collective:
    """An exchange in a warp, whose last input is the member mask. `function` is the row's own."""

    kind: Literal["shuffle", "vote", "reduction", "barrier"]
    name: str = ""
    function: Callable[..., Lanes] = field(compare=False, default=lambda: None)


@dataclass(frozen=True)
class SharedOperand:
    """An operand of a `wgmma` that a descriptor locates, with `rows` along m or n."""

    type: str
    rows: int
    is_transposed: bool


@dataclass(frozen=True)
class Matmul:
    """The inputs are those of `a`, `b` and `c`, and then for a `wgmma` whether to add `c`."""

    a: Layout | SharedOperand
    b: Layout | SharedOperand
    c: Layout
    is_negated: bool = False


# A `fault` is one whenever it is reached.
Marker: TypeAlias = Literal["nothing", "fault", "barrier", "proxy fence", "wgmma fence"]
Kind: TypeAlias = Compute | Move | Transfer | Copy | Group | Collective | Matmul | Marker


class Operation(NamedTuple):
    kind: Kind
    inputs: Sequence[Input] = ()
    results: Sequence[Register] = ()
