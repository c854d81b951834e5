"""The functions on tensors that are not methods: sources, joins, the loss and custom calls."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from accy.ir import AccyError, FormatLike, Number, Shape, flatten, require
from accy.tensor import positional
from accy.tensor.axes import Extents, Names, Spec, distinct, positions, spec, union
from accy.tensor.named import Operand, Tensor, as_tensor, laid_out, named, plain
from accy.tensor.reductions import accumulator
from accy.tracing import step
from accy.tracing.elementwise import exp, log


@step
def iota(format: FormatLike, axis: str, axes: Extents | None = None, /, **extents: int) -> Tensor:
    """Each element's position along `axis`: `iota(accy.i32, "col", row=2, col=3)`."""
    made = spec(format, axes, **extents)
    (along,) = positions(made.axis_names, [axis])
    return named(positional.iota(format, made.shape, along), made.axis_names)


@step
def full(
    format: FormatLike, value: Number, axes: Extents | None = None, /, **extents: int
) -> Tensor:
    """One number in every element: `full(accy.f32, 0, row=2, col=3)`."""
    made = spec(format, axes, **extents)
    return named(positional.full(format, value, made.shape), made.axis_names)


@step
def constant(array: Any, *axes: str, format: FormatLike | None = None) -> Tensor:
    """An array, with a name for each axis. Python numbers are f32, i32 or i1, or in `format`."""
    contents = positional.as_array(array, format)
    names = names_for(contents.shape, axes)
    return named(positional.constant(contents), names)


def names_for(shape: Shape, axes: Iterable[str]) -> Names:
    """`axes`, which must name each axis of an array of `shape`."""
    names = distinct(axes)
    if len(names) != len(shape):
        raise AccyError(
            "constant_size",
            f"the array has shape {list(shape)}, but its axes are named {list(names)}. "
            "Give one name for each axis.",
        )
    return names


@step
def concatenate(xs: Iterable[Tensor], axis: str) -> Tensor:
    """Join along `axis`. The other axes line up by name, as in arithmetic."""
    require(isinstance(xs, Iterable), "bad_operand", "give a list: concatenate([x, y], axis)")
    parts = [as_tensor(x) for x in xs]
    require(parts, "bad_arity", "there is nothing to concatenate")
    for part in parts:
        positions(part.axis_names, [axis])
    axes = union("concatenate", ({**part.axes, axis: 0} for part in parts))
    aligned = [laid_out(part, {**axes, axis: part.axes[axis]}) for part in parts]
    return named(positional.concatenate(aligned, list(axes).index(axis)), axes)


@step
def stop_gradient(x: Any) -> Any:
    """The same values, which derivatives take as constant. `x` may be nested."""
    leaves, tree = flatten(x)
    return tree.build(
        [
            named(positional.stop_gradient(plain(leaf)), leaf.axes)
            if isinstance(leaf, Tensor)
            else leaf
            for leaf in leaves
        ]
    )


@step
def sparse_cross_entropy(logits: Tensor, targets: Operand, axis: str) -> Tensor:
    """Minus the log of the softmax along `axis`, at the classes `targets`, which are clamped."""
    logits = as_tensor(logits)
    require(logits.format.is_float, "bad_format", f"the logits are {logits.format}, not floats")
    if isinstance(targets, Tensor) and axis in targets.axis_names:
        raise AccyError(
            "repeated_axis",
            f"the targets have the class axis {axis!r}. Give the index of each class: "
            f"targets.argmax({axis!r}).",
        )
    wide = logits.astype(accumulator(logits.format))
    # The shift cancels, so its derivative need not be built.
    shift: Tensor = stop_gradient(wide.max(axis))
    loss = log(exp(wide - shift).sum(axis)) - (wide.gather(targets, axis) - shift)
    return loss.astype(logits.format)


@step
def custom_call(target: str, version: int, operands: Any, result_spec: Any) -> Any:
    """Run the kernel that is registered for `target`. The results nest as their specs do."""
    specs, tree = flatten(result_spec)
    specs = [each.spec if isinstance(each, Tensor) else each for each in specs]
    if not specs or not all(isinstance(each, Spec) for each in specs):
        raise AccyError("bad_operand", "describe each result: accy.spec(format, **extents)")
    results = positional.emit_all(
        "custom_call",
        *(plain(as_tensor(operand)) for operand in flatten(operands)[0]),
        target=target,
        version=version,
        results=tuple(each.type for each in specs),
    )
    return tree.build([named(x, each.axes) for x, each in zip(results, specs, strict=True)])
