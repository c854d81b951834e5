"""The transforms as users call them: on functions of nested tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from accy.ir import AccyError, Region, Tree, flatten, require
from accy.tensor.axes import Spec, distinct, stacked_names, union
from accy.tensor.named import Tensor, as_tensor, conformed, leading, named, plain
from accy.tensor.positional import Node, full, vars_of
from accy.tensor.programs import returned
from accy.tensor.regions import build
from accy.tensor.transforms.backward import backward, or_zeros
from accy.tensor.transforms.batching import Mapped, batch
from accy.tensor.transforms.forward import forward
from accy.tensor.transforms.tangents import Dual
from accy.tracing import current_trace, step

Function = Callable[..., Any]


def _recorded(
    fn: Callable[[list[Tensor]], Any], specs: Sequence[Spec]
) -> tuple[Region, list[Tensor], Tree]:
    """The region that `fn` computes from tensors of `specs`, its results, and how they nest."""
    trace = current_trace("graph")
    with trace.scope() as scope:
        params = [Tensor(trace, trace.parameter(spec.type), spec.axis_names) for spec in specs]
        results, tree = returned(fn(params), "the function")
        return scope.finish(vars_of(map(plain, results))), results, tree


def _like(values: Sequence[Node], models: Sequence[Tensor], tree: Tree) -> Any:
    return tree.build([named(x, model.axis_names) for x, model in zip(values, models, strict=True)])


@step
def jvp(fn: Function, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """`fn(*primals)`, and how it changes as they move along `tangents`, where None is zero."""
    if not isinstance(primals, tuple | list):
        primals, tangents = (primals,), (tangents,)
    leaves, arguments = flatten(primals)
    inputs = [as_tensor(leaf) for leaf in leaves]
    duals = [
        Dual(plain(x), conformed(tangent, x.spec, "tangent_mismatch", "tangent"))
        if x.format.is_float and tangent is not None
        else Dual(plain(x))
        for x, tangent in zip(inputs, _tangent_leaves(arguments, tangents), strict=True)
    ]
    region, results, tree = _recorded(lambda xs: fn(*arguments.build(xs)), [x.spec for x in inputs])
    ys = forward(region, duals, [True] * len(results), apart=False)
    return (
        _like([y.primal for y in ys], results, tree),
        _like([y.tangent_or_zeros() for y in ys], results, tree),
    )


def _tangent_leaves(arguments: Tree, tangents: object) -> list[Any]:
    """As `Tree.leaves`, but None may stand for a whole nested argument."""
    if tangents is None:
        return [None] * len(arguments.paths())
    if arguments.kind == "leaf":
        return [tangents]
    shallow = Tree(arguments.kind, arguments.keys, (Tree(),) * len(arguments.keys))
    pairs = zip(arguments.children, shallow.leaves(tangents, "the tangents"), strict=True)
    return [leaf for child, given in pairs for leaf in _tangent_leaves(child, given)]


def value_and_grad(fn: Function, wrt: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """As `grad`, but the function gives `(value, gradient)`, or `((value, aux), gradient)`."""
    chosen = list(wrt) if isinstance(wrt, tuple | list) else [wrt]

    @functools.wraps(fn)
    @step
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        places = _places(chosen, len(args))
        leaves, tree = flatten([args[place] for place in places])
        inputs = [_differentiable(leaf) for leaf in leaves]

        def of_inputs(xs: list[Tensor]) -> Any:
            given = dict(enumerate(args)) | dict(zip(places, tree.build(xs), strict=True))
            return _with_loss_first(fn(*given.values(), **kwargs), has_aux)

        region, results, nesting = _recorded(of_inputs, [x.spec for x in inputs])
        values, gradients = _reverse(region, [plain(x) for x in inputs])
        found = _like(gradients, inputs, tree)
        gradient = tuple(found) if isinstance(wrt, tuple | list) else found[0]
        return _like(values, results, nesting), gradient

    return differentiated


def grad(fn: Function, wrt: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """A function that gives the gradient of the scalar `fn` in the argument at `wrt`, or several.

    With `has_aux`, `fn` returns `(value, aux)` and the new function `(gradient, aux)`.
    """
    both = value_and_grad(fn, wrt, has_aux)

    @functools.wraps(fn)
    def gradient_of(*args: Any, **kwargs: Any) -> Any:
        value, gradient = both(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return gradient_of


def _places(wrt: Sequence[Any], count: int) -> list[int]:
    for place in wrt:
        if not isinstance(place, int) or not -count <= place < count:
            raise AccyError(
                "bad_arity", f"wrt={place!r} is not the position of one of {count} arguments"
            )
    places = [place % count for place in wrt]
    require(len(set(places)) == len(places), "bad_arity", f"wrt={wrt} repeats an argument")
    return places


def _differentiable(leaf: object) -> Tensor:
    x = as_tensor(leaf)
    if not x.format.is_float:
        raise AccyError(
            "not_differentiable",
            f"grad is taken in floats, but the argument holds {x.spec}. "
            "Convert it with astype, or pass it as another argument.",
        )
    return x


def _with_loss_first(result: Any, has_aux: bool) -> Any:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise AccyError("bad_structure", "with has_aux the function must return (value, aux)")
    loss = result[0] if has_aux else result
    if flatten(loss)[1] != Tree():
        raise AccyError(
            "non_scalar_loss", "the function must return one scalar, or (value, aux) with has_aux"
        )
    loss = as_tensor(loss)
    if loss.shape or not loss.format.is_float:
        raise AccyError(
            "non_scalar_loss",
            f"the function returns {loss.spec}, but grad needs a float scalar, such as y.sum()",
        )
    return (loss, result[1]) if has_aux else loss


def _reverse(region: Region, inputs: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    """What `region` yields, and the gradient of the first of those."""
    wanted = [position == 0 for position in range(len(region.yields))]

    def linearised(tangents: list[Node]) -> list[Node]:
        ys = forward(region, list(map(Dual, inputs, tangents)), wanted, apart=True)
        return [ys[0].tangent_or_zeros(), *(y.primal for y in ys)]

    linear = build([x.type for x in inputs], linearised)
    seeds = [full(region.yields[0].format, 1), *[None] * len(wanted)]
    yields, cotangents = backward(linear, [None] * len(inputs), seeds)
    values = [value for value in yields[1:] if value is not None]
    return values, list(map(or_zeros, cotangents, linear.params))


def vmap(fn: Function, axis: str) -> Function:
    """A function that applies `fn` at each position of `axis`, which its results have first.

    `fn` does not see that axis. Arguments that lack it are shared.
    """

    @functools.wraps(fn)
    @step
    def mapped(*args: Any, **kwargs: Any) -> Any:
        distinct([axis])
        leaves, arguments = flatten((args, kwargs))
        inputs = {
            position: leading(x, axis)
            for position, x in enumerate(leaves)
            if isinstance(x, Tensor) and axis in x.axis_names
        }
        if not inputs:
            raise AccyError("unknown_axis", f"no argument has the axis {axis!r} to map over")
        size = union("vmap", [{axis: x.shape[0]} for x in inputs.values()])[axis]

        def of_members(xs: list[Tensor]) -> Any:
            given = dict(enumerate(leaves)) | dict(zip(inputs, xs, strict=True))
            positional, keywords = arguments.build(list(given.values()))
            return fn(*positional, **keywords)

        specs = [Spec(x.format, x.axis_names[1:], x.shape[1:]) for x in inputs.values()]
        region, results, tree = _recorded(of_members, specs)
        ys = batch(region, [Mapped(plain(x)) for x in inputs.values()], size)
        pairs = zip(ys, results, strict=True)
        return tree.build(
            [named(y.spread(size), stacked_names(axis, r.axis_names)) for y, r in pairs]
        )

    return mapped
