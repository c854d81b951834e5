"""Convert a launch to its reference program, to judge results that were computed elsewhere."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from accy.ir import Array, Program, Type, require
from accy.tensor.positional import constant, nodes, reshape, vars_of
from accy.tensor.regions import run
from accy.tracing import Trace
from oracle.judge.launches import LaunchJudge
from oracle.judge.outcomes import Trial
from properties import Launch, choose_inputs


def as_program(launch: Launch, inputs: Sequence[Array] | None) -> Program:
    """The reference as a program. Unless it already was one, it is valid only for `inputs`."""
    require(
        inputs is not None or isinstance(launch.reference, Program),
        "bad_operand",
        f"the reference of {launch.name} is not a program, so a subject needs inputs=",
    )
    arrays = choose_inputs(launch, kinds=["random"])[0].arrays if inputs is None else inputs
    bench = LaunchJudge(Trial(launch, tuple(arrays), launch.name, launch.name), launch, ())
    reference, positions = bench.as_reference()
    fixed, ports = bench.arrays, tuple(map(launch.port, launch.outputs))
    with Trace("graph", by_user=False) as trace:
        params = nodes([trace.parameter(Type(port.format, port.shape)) for port in launch.inputs])
        given = dict(zip(launch.input_positions, params, strict=True))
        operands = [
            reshape(given[at] if at in given else constant(fixed[at]), port.shape)
            for at, port in zip(positions, reference.inputs, strict=True)
        ]
        results = zip(run(reference.body, operands), ports, strict=True)
        body = trace.finish(vars_of([reshape(x, port.shape) for x, port in results]))
    program = Program.of(launch.name, body, reference.math | launch.math)
    return replace(program, inputs=launch.inputs, outputs=ports)
