"""The tile gallery gives its known answers on every device, and the teaching kernels are right."""

import functools
import runpy
from pathlib import Path

import pytest

import fakegpu
import oracle
from oracle.cli.show import text

EXAMPLES = Path(__file__).parents[2] / "examples"
SUMS = "[11, 22, 33, 44]; 129 elements in two blocks end with [128, 129]"
NARROW = "[1.125, 0.3125, 2, 6, -1.125, 240, 448, 0]"
UP = "1.00000012"
ANSWERS = {
    "vadd": SUMS,
    "vadd_hinted": SUMS,
    "collatz": str([0, 1, 7, 2, 5, 8, 16, 3] + [16] * 8),
    "table": "[11, 11.5, 12, 12.5, 13, 13.5, 14, 14.5, "
    "9.75, 8.75, 5.75, 0.75, -6.25, -15.25, -26.25, -39.25]",
    "narrowed": f"stored {NARROW}, there and back {NARROW}",
    "interval": f"down [1, 1, 1, {UP}], up [{UP}, {UP}, {UP}, {UP}]",
    "scratch": "[3, 6, 9, 12, 15, 18, 21, 24]",
    "shapes": "192 values; [0]=64, [4]=72, [63]=59, [72]=32; the last 128 sum to 8128",
    "symbols": "tbl_a holds [1, 1.5, 2, 2.5, 3, 3.5, 4, 4.5]; tbl_c is refused as no_module_symbol",
    "guarded": "[2, 3, 4, 5, 6, 7, 8, 9]; a lane of 1000 is refused as assertion",
}


@functools.cache
def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def test_the_gallery_from_its_references():
    gallery = example("gallery")
    assert dict(gallery["lines"](fakegpu.TableDevice(gallery["REFERENCES"]))) == ANSWERS


# Not on cuda, which a failed assert would leave unusable for the other tests.
@pytest.mark.parametrize("name", ["interp", "cpu", "emu"])
def test_the_gallery_from_its_bodies(name, capfd, monkeypatch):
    monkeypatch.setattr("sys.argv", ["gallery.py", "--on", name])
    example("gallery")["main"]()
    lines = "".join(f"{kernel}: {answer}\n" for kernel, answer in ANSWERS.items())
    assert capfd.readouterr().out == f"{example('gallery')['vadd'].text()}\n{lines}"


@pytest.mark.parametrize("name", ["matmul_launch", "softmax_launch"])
def test_the_teaching_kernels_pass_the_oracle(name):
    assert oracle.check(example("tiles")[name], on=["cpu"]).ok


def test_show_prints_a_tile_kernel_at_each_stage():
    path = f"{EXAMPLES / 'gallery.py'}::vadd"
    assert text(path, "tile", None, None) == example("gallery")["vadd"].text()
    assert text(path, "kernel", None, None).startswith("accy 1 kernel\n")
    assert ".entry vadd" in text(path, "ptx", None, None)
