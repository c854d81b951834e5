"""What `trace` records, and what tells one program from another."""

import os
import subprocess
import sys

import pytest

import accy
from accy.tensor import as_function

X = accy.spec(accy.f32, row=2, col=3)

SOURCE = """
import accy

def loss(params, xs, rate=0.5):
    def body(carry, x):
        return {"h": accy.tanh(carry["h"] * rate + x * params["w"])}, x.max()
    last, ys = accy.scan(body, {"h": params["b"]}, xs, axis="row")
    return last["h"].sum() + ys.sum()

col = accy.spec(accy.f32, col=3)
specs = {"w": col, "b": col}, accy.spec(accy.f32, row=2, col=3)
program = accy.trace(accy.value_and_grad(loss), *specs)
"""


def traced(source):
    names = {}
    exec(source, names)
    return names["program"]


def test_ports_are_named_by_parameters_and_paths():
    def model(params, xs, *more):
        return {"y": xs[0].transpose("col", "row"), "n": 1}

    program = accy.trace(model, {"w1": X, "deep": {"b": X}}, [X, X], X)
    names = ["params.w1", "params.deep.b", "xs.0", "xs.1", "more.0"]
    assert (program.name, [port.name for port in program.inputs]) == ("model", names)
    assert list(map(str, program.outputs)) == ["result.y: f32[col=3, row=2]", "result.n: i32[]"]


def test_keys_that_spell_the_same_path_get_different_ports():
    program = accy.trace(lambda p: p[1] + p["1"], {1: X, "1": X})
    assert len({port.name for port in program.inputs}) == 2


def test_transforms_keep_the_names_of_parameters():
    assert [port.name for port in traced(SOURCE).inputs] == ["params.w", "params.b", "xs"]


def test_a_printed_program_parses_to_the_same_fingerprint():
    program = traced(SOURCE)
    assert accy.parse(str(program)).fingerprint == program.fingerprint


def test_a_program_replayed_op_by_op_has_the_same_fingerprint():
    program, b = traced(SOURCE), accy.Builder()
    values = {var: b.input(var.format, var.shape) for var in program.body.params}
    for op in program.body.ops:
        results = b.emit(op.name, *map(values.get, op.operands), regions=op.regions, **op.attrs)
        values.update(zip(op.results, results, strict=True))
    replayed = b.finish([values[var] for var in program.body.yields], like=program)
    assert replayed.fingerprint == program.fingerprint


def test_a_program_traced_as_a_function_is_itself():
    program = traced(SOURCE)
    assert accy.trace(as_function(program), *program.arguments.build(program.inputs)) == program


def test_another_process_gives_the_same_fingerprint_and_code():
    summary = (
        "(program.fingerprint, [k.code for k in accy.compile(program, target='sm_90').kernels])"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", f"{SOURCE}print({summary})"],
        env={**os.environ, "PYTHONHASHSEED": "1"},
        text=True,
    )
    assert printed.strip() == str(eval(summary, {"accy": accy, "program": traced(SOURCE)}))


def test_a_constant_in_a_scan_body_changes_the_fingerprint():
    assert traced(SOURCE.replace("0.5", "0.25")).fingerprint != traced(SOURCE).fingerprint


def test_traced_values_are_unhashable():
    with pytest.raises(TypeError, match="unhashable"):
        accy.trace(lambda x: {x}, X)
