"""Fuzzes `accy.load`: the text of graphs, kernels and tile kernels."""

import functools
import runpy
import tempfile
from pathlib import Path

import accy
from accy import tile as t
from accy.ir import verify
from properties.generation import generate
from properties.kernels import kernel_cases
from properties.programs import programs
from tests.fuzz.support import fuzz

GALLERY = Path(__file__).parents[2] / "examples" / "gallery.py"
MOST_BYTES = 8_000


@functools.cache
def samples(count):
    """The gallery's tile kernels, and the shorter of `count` programs and as many kernels."""
    kernels = [case.function.kernel for case in generate(kernel_cases, count, "fuzz")]
    tiles = runpy.run_path(str(GALLERY))["KERNELS"]
    texts = (str(each).encode() for each in (*generate(programs, count, "fuzz"), *kernels, *tiles))
    return [text for text in texts if len(text) <= MOST_BYTES]


def read(data):
    """A file is refused with its name and a place in it, or is valid and can be written again."""
    with tempfile.NamedTemporaryFile(suffix=".accy", buffering=0) as file:
        file.write(data)
        try:
            function = accy.load(file.name)
        except accy.AccyError as error:
            refusal = error
        else:
            return check_accepted(function)
    assert str(refusal).startswith(file.name)
    if refusal.kind != "bad_file":
        assert 1 <= refusal.source.line <= len(data.splitlines()) + 1
        assert 1 <= refusal.column <= len(data) + 1
    return None


def check_accepted(function):
    verify(function)
    assert accy.parse(str(function)) == function
    if t.is_tile(function):
        verify(function.record)
        try:
            function.text(), function.bytecode()
        except accy.AccyError as error:
            if error.kind != "unsupported":
                raise


if __name__ == "__main__":
    fuzz(read, samples(100), "accy.ir", "accy.tile")
