"""The backward ops of other frameworks, derived from their forward ops."""

from collections.abc import Callable

from accy.tensor.positional import Node
from accy.tensor.regions import build
from accy.tensor.transforms.backward import backward, or_zeros
from accy.tensor.transforms.forward import forward
from accy.tensor.transforms.tangents import Dual


def vjp(function: Callable[[Node], Node], x: Node, cotangent: Node) -> Node:
    """The gradient of `x`, given that of `function(x)`."""
    region = build([x.type], lambda xs: [function(xs[0])])

    def linearised(tangents: list[Node]) -> list[Node]:
        return [forward(region, [Dual(x, tangents[0])], [True], apart=True)[0].tangent_or_zeros()]

    _, (gradient,) = backward(build([x.type], linearised), [None], [cotangent])
    return or_zeros(gradient, x.var)
