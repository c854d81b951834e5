"""Fuzzes `accy.load`: the text of graphs, kernels and tile kernels."""

import functools
import runpy
import tempfile
from pathlib import Path

import numpy as np

import accy
from accy import f16, f32, u32
from accy import kernel as k
from accy import tile as t
from accy.ir import verify
from accy.tile.definition import is_tile
from properties.generation import generate
from properties.programs import programs
from tests.fuzz.support import fuzz

GALLERY = Path(__file__).parents[2] / "examples" / "gallery.py"


@k.define(k.buffer(f32, 64), grid=1, block=32)
def moving(x):
    i, stage, own = k.thread_id(), k.shared(f32, 64), k.scratch(f32, 4)
    k.copy_async(stage, i, x, i)
    k.copy_commit()
    k.copy_wait(1)
    k.barrier()
    four = k.insert(k.splat(stage[i], 4), 1, k.dynamic_shared(f32, 16)[i])
    own.store(0, k.permute(four, [3, 2, 1, 0]), aligned=True)
    x.store(i, own.load(0, lanes=2, mask=i < 9)[1])


@k.define(k.buffer(u32), k.scalar(f16), math="fast")
def meeting(x, half):
    count = k.module_global("count", np.arange(3, dtype=np.uint32))
    k.while_loop(lambda _: k.atomic_load(count, 0) == 0, lambda _: k.fence())
    with k.loop(0, k.shuffle("xor", k.active_mask(), 1), 2) as i:
        k.atomic("cas", x, i, k.ballot(i > 1), expected=0)
    total = k.mma(k.splat(half, 8), k.pack(*[half] * 4), k.constant(f32, [0, 1, 2, np.nan]))
    k.print("total {}", total[0])


@t.define(t.cells(f32, 4, 4, shape=(4, 4)))
def multiplying(x):
    x.store(x.load().cumsum(0) @ t.constant(np.eye(4, dtype=np.float32)))


@functools.cache
def samples(count):
    """Some kernels, and the gallery's, with `count` generated programs."""
    kernels = moving, meeting, multiplying, *runpy.run_path(str(GALLERY))["KERNELS"]
    return [str(each).encode() for each in (*kernels, *generate(programs, count, "fuzz"))]


def read(data):
    """A file is refused with its name and a place in it, or is valid and can be written again."""
    with tempfile.NamedTemporaryFile(suffix=".accy", buffering=0) as file:
        file.write(data)
        try:
            function = accy.load(file.name)
        except accy.AccyError as error:
            refusal = error
        else:
            check_accepted(function)
            return
    assert str(refusal).startswith(file.name)
    if refusal.kind != "bad_file":
        assert 1 <= refusal.source.line <= len(data.splitlines()) + 1
        assert 1 <= refusal.column <= len(data) + 1


def check_accepted(function):
    verify(function)
    assert accy.parse(str(function)) == function
    if is_tile(function):
        verify(function.record)
        try:
            function.text(), function.bytecode()
        except accy.AccyError as error:
            if error.kind != "unsupported":
                raise


if __name__ == "__main__":
    fuzz(read, samples(100), "accy.ir", "accy.tile")
