"""Ten small tile kernels, each with a host reference. Every device prints the same lines.

python examples/gallery.py              # the table device, which runs the references
python examples/gallery.py --on emu     # or interp, cpu, cuda: the kernels' own bodies
"""

import argparse
import contextlib
import io

import numpy as np

import accy
import fakegpu
from accy import f8e4m3, f32, f64, i32
from accy import tile as t

TABLE_A = 1 + np.arange(8) / 2
TABLE_B = -(np.arange(8) ** 2 + 0.25)


@t.define(t.cells(f64, 128), t.cells(f64, 128), t.cells(f64, 128))
def vadd(a, b, out):
    out.store(a.load() + b.load())


@t.define(t.cells(f64, 128), t.cells(f64, 128), t.cells(f64, 128))
def vadd_hinted(a, b, out):
    out.store(a.load(latency={"sm_86": 3}) + b.load(), latency={"sm_86": 5})


@t.define(t.cells(i32, 8), t.cells(i32, 16))
def collatz(x, out):
    def step(carry):
        n, steps = carry
        t.break_if((n == 1).all(), carry)
        following = accy.select(n % 2 == 0, n // 2, 3 * n + 1)
        return accy.select(n == 1, n, following), steps + (n != 1).astype(i32)

    _, steps = t.loop(step, (x.load(other=1), t.full(i32, 0, 8)))
    out.store(t.cat(steps, steps.max().broadcast(8)))


@t.define(t.cells(f64, 8), t.cells(f64, 8))
def guarded(x, out):
    lanes = x.load()
    t.assert_(lanes < 1000, "every lane must be below 1000")
    t.print("guarded: the lanes sum to {}", lanes.sum())
    out.store(lanes + 1)


@t.define(t.cells(f64, 8), t.pointer(f64, 16))
def table(x, out):
    lanes = t.iota(i32, 8)
    first = t.module_global("tbl_a", TABLE_A)
    second = t.module_global("tbl_b", TABLE_B, align=256)
    (out + lanes).store((first + lanes).load() + x.load())
    (out + 8 + lanes).store((second + lanes).load() + x.load())


@t.define(t.cells(f8e4m3, 8), t.cells(f64, 8), t.cells(f64, 16))
def narrowed(stored, wide, out):
    out.store(t.cat(stored.load(), wide.load().astype(f8e4m3)).astype(f64))


@t.define(t.cells(f32, 4), t.cells(f32, 4), t.cells(f32, 8))
def interval(a, b, out):
    x, y = a.load(), b.load()
    out.store(t.cat(accy.add(x, y, rounding="down"), accy.add(x, y, rounding="up")))


@t.define(t.cells(f64, 8), t.cells(f64, 8))
def scratch(x, out):
    lanes = x.load()
    place = t.scratch(f64, 12, align=8) + 4 + t.iota(i32, 8)
    place.store(lanes + lanes)
    out.store(place.load() + lanes)


@t.define(t.cells(f64, 128), t.pointer(f64, 192))
def shapes(x, out):
    values = x.load()
    matrix = values.reshape(16, 8)
    joined = t.cat(matrix.extract((1, 0), (8, 4)), matrix.extract((0, 0), (8, 4)), axis=0)
    (out + t.iota(i32, 64)).store(joined.reshape(64))
    (out + 64 + t.iota(i32, 128)).store(values.reshape(4, 4, 8).permute(1, 0, 2).reshape(128))


KERNELS = vadd, vadd_hinted, collatz, guarded, table, narrowed, interval, scratch, shapes


def collatz_reference(x, out):
    def steps(n):
        return 0 if n == 1 else 1 + steps(3 * n + 1 if n % 2 else n // 2)

    counts = [steps(n) for n in x]
    return counts + [max(counts)] * 8


def guarded_reference(x, out):
    if not (x < 1000).all():
        raise accy.AccyError("assertion", "every lane must be below 1000")
    print(f"guarded: the lanes sum to {x.sum():.17g}")
    return x + 1


def interval_reference(a, b, out):
    exact, nearest = a.astype(np.float64) + b, a + b
    below = np.where(nearest > exact, np.nextafter(nearest, -np.inf), nearest)
    return np.r_[below, np.where(nearest < exact, np.nextafter(nearest, np.inf), nearest)]


def shapes_reference(x, out):
    matrix = x.reshape(16, 8)
    return np.r_[matrix[8:, :4].flat, matrix[:8, :4].flat, x.reshape(4, 4, 8).swapaxes(0, 1).flat]


REFERENCES = {
    "vadd": lambda a, b, out: a + b,
    "vadd_hinted": lambda a, b, out: a + b,
    "collatz": collatz_reference,
    "guarded": guarded_reference,
    "table": lambda x, out, globals: np.r_[globals["tbl_a"] + x, globals["tbl_b"] + x],
    "narrowed": lambda stored, wide, out: np.concatenate([stored, wide.astype(stored.dtype)]),
    "interval": interval_reference,
    "scratch": lambda x, out: 3 * x,
    "shapes": shapes_reference,
}


def run(device, kernel, *inputs, count, grid=1):
    out = np.zeros(count, kernel.body.params[-1].format.dtype)
    device.run(kernel, grid=grid, args=[*inputs, out])
    return out


def listed(values):
    return f"[{', '.join(f'{value:.9g}' for value in values)}]"


def refusal(action):
    try:
        action()
    except accy.AccyError as error:
        return error.kind
    return "nothing"


def adds(device, kernel):
    short = run(device, kernel, np.arange(1.0, 5), np.arange(10.0, 50, 10), count=4)
    long = run(device, kernel, np.arange(129.0), np.ones(129), count=129, grid=2)
    return f"{listed(short)}; 129 elements in two blocks end with {listed(long[-2:])}"


def lines(device):
    """Each kernel's name and answer. The assert comes last, as it leaves a real GPU unusable."""
    yield "vadd", adds(device, vadd)
    yield "vadd_hinted", adds(device, vadd_hinted)
    yield "collatz", listed(run(device, collatz, np.arange(1, 9, dtype=np.int32), count=16))
    yield "table", listed(run(device, table, np.full(8, 10.0), count=16))
    wide = np.array([1.1, 0.3, 2, 6, -1.1, 240, 448, 0])
    both = run(device, narrowed, wide.astype(f8e4m3.dtype), wide, count=16)
    yield "narrowed", f"stored {listed(both[:8])}, there and back {listed(both[8:])}"
    small = np.exp2([-30, -25, -24, -23]).astype(np.float32)
    ends = run(device, interval, np.ones(4, np.float32), small, count=8)
    yield "interval", f"down {listed(ends[:4])}, up {listed(ends[4:])}"
    yield "scratch", listed(run(device, scratch, np.arange(1.0, 9), count=8))
    moved = run(device, shapes, np.arange(128.0), count=192)
    picked = ", ".join(f"[{i}]={moved[i]:g}" for i in (0, 4, 63, 72))
    yield "shapes", f"{moved.size} values; {picked}; the last 128 sum to {moved[64:].sum():g}"
    module = device.load(table)
    contents = listed(device.download(device.module_global(module, "tbl_a")))
    unknown = refusal(lambda: device.module_global(module, "tbl_c"))
    yield "symbols", f"tbl_a holds {contents}; tbl_c is refused as {unknown}"
    with contextlib.redirect_stdout(io.StringIO()):
        passed = run(device, guarded, np.arange(1.0, 9), count=8)
        failed = refusal(lambda: run(device, guarded, np.full(8, 1000.0), count=8))
    yield "guarded", f"{listed(passed)}; a lane of 1000 is refused as {failed}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--on", default="table", metavar="DEVICE")
    name = parser.parse_args().on
    try:
        device = fakegpu.TableDevice(REFERENCES) if name == "table" else accy.device(name)
    except accy.AccyError as error:
        parser.error(str(error))
    print(vadd.text())
    for kernel, answer in lines(device):
        print(f"{kernel}: {answer}")


if __name__ == "__main__":
    main()
