"""Whether a launch writes its outputs, found by running it again on other contents."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from accy.ir import AccyError, Array, Type
from accy.runtime.interp import SanitizedDevice
from oracle.judge.comparison import Comparison
from oracle.judge.launches.references import Reference
from oracle.judge.outcomes import Trial
from oracle.truth.enclosure import bits_of
from properties import INPUT_KINDS, Launch, choose_inputs, values
from properties.launches import as_arrays


def was_written(
    launch: Launch, inputs: Sequence[Array], position: int, device: SanitizedDevice
) -> Array | None:
    """Which elements of a buffer change when it starts with other values; None if that fails."""
    other = _starting_otherwise(launch, inputs, position)
    try:
        after = _run(other, (), device)[position]
    except AccyError:
        return None
    return np.asarray(bits_of(after) != bits_of(np.asarray(other.args[position])))


def is_never_written(trial: Trial, launch: Launch, position: int, device: SanitizedDevice) -> bool:
    """For an output that has kept its contents. A store may be conditional, or change no bit.

    So it must keep any contents on any inputs, and the reference must not say that it should.
    """
    written = was_written(launch, trial.inputs, position, device)
    if written is None or written.any() or _changes_on_other_inputs(launch, position, device):
        return False
    other = _starting_otherwise(launch, trial.inputs, position)
    arrays = as_arrays(other, other.arguments())
    allowed = Reference(replace(trial, inputs=()), other, arrays).allowed
    return (
        not allowed or Comparison(allowed[launch.outputs.index(position)], arrays[position]).failed
    )


def _starting_otherwise(launch: Launch, inputs: Sequence[Array], position: int) -> Launch:
    """The launch on these inputs, with every element of one buffer changed beforehand."""
    args = launch.arguments(inputs)
    old, format = args[position], launch.types[position].format
    new = values.ordinary(np.random.default_rng(0), format, old.size).reshape(old.shape)
    # In place, so that the arguments that share its storage change too.
    old[...] = np.where(bits_of(new) == bits_of(old), values.nudged(format, new, 1), new)
    return replace(launch, args=args)


@functools.lru_cache(maxsize=16)
def _changes_on_other_inputs(launch: Launch, position: int, device: SanitizedDevice) -> bool:
    port, args = launch.port(position), list(launch.args)
    args[position] = Type(port.format, port.shape)
    return any(_changes(replace(launch, args=args), position, device))


def _changes(launch: Launch, position: int, device: SanitizedDevice) -> Iterator[bool]:
    for kind in INPUT_KINDS:
        inputs = choose_inputs(launch, kinds=[kind])[0].arrays
        before = launch.arguments(inputs)[position]
        try:
            yield _run(launch, inputs, device)[position].tobytes() != before.tobytes()
        except AccyError:
            # The user may have given inputs because the kernel does not take these.
            continue


def _run(launch: Launch, inputs: Sequence[Array], device: SanitizedDevice) -> dict[int, Array]:
    with device.collecting():
        return launch.buffers_after(device, inputs)
