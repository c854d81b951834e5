"""Inclusive scans with any associative function, in a logarithmic number of steps."""

from accy.interop.lowerings.reductions import Combine
from accy.tensor.positional import Node
from accy.tensor.windows import pad


def associative_scan(
    combine: Combine, xs: list[Node], identities: list[Node], axis: int, is_backward: bool = False
) -> list[Node]:
    for level in range(max(xs[0].shape[axis] - 1, 0).bit_length()):
        distance = -(2**level) if is_backward else 2**level
        shift = [distance if at == axis else 0 for at in range(xs[0].rank)]
        moves = shift, [-amount for amount in shift], [0] * len(shift)
        others = [pad(x, init, *moves) for x, init in zip(xs, identities, strict=True)]
        xs = combine([*xs, *others] if is_backward else [*others, *xs])
    return xs
