"""Another compiler's kernel gets arrays as they lie in memory."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided, sliding_window_view

import accy
import fakegpu
from accy.host.extras import EXTRAS

pytestmark = pytest.mark.skipif(not EXTRAS["cuda"].installed(), reason="it needs the cuda extra")

SOURCE = """
template <class T> __device__ void move(T *out, const T *x, int o0, int o1, int x0, int x1) {
    int row = threadIdx.y, col = threadIdx.x;
    out[row * o0 + col * o1] = x[row * x0 + col * x1];
}
__global__ void copy(float *out, const float *x, int o0, int o1, int x0, int x1) {
    move(out, x, o0, o1, x0, x1);
}
__global__ void copy_bytes(void *out, const void *x, int o0, int o1, int x0, int x1, int size) {
    if (size == 1) move((char *)out, (const char *)x, o0, o1, x0, x1);
    else move((short *)out, (const short *)x, o0, o1, x0, x1);
}
__global__ void distance(long *out, const float *begin, const float *end) { *out = end - begin; }
__global__ void first4(float4 *out, const float4 *x) { *out = *x; }
__global__ void bump(volatile float *out, const float *x) { out[threadIdx.x] += *x; }
"""


@pytest.fixture(scope="module")
def kernels():
    names = "copy", "copy_bytes", "distance", "first4", "bump"
    return {name: fakegpu.from_cuda(SOURCE, name) for name in names}


def steps(x):
    return [stride // x.itemsize for stride in x.strides]


@pytest.fixture
def copy(kernels):
    def run(out, x, strides=None):
        args = [out, x, *(strides or steps(out) + steps(x))]
        accy.device("emu").run(kernels["copy"], grid=1, block=out.shape[::-1], args=args)

    return run


def grid():
    return np.arange(96, dtype=np.float32).reshape(8, 12)


VIEWS = {
    "transposed": lambda a: a[:4, :3].T,
    "columns": lambda a: a[2:5, 5:9],
    "stepped": lambda a: a[1:7:2, ::3],
    "reversed": lambda a: a[6:3:-1, 9:1:-2],
    "broadcast": lambda a: np.broadcast_to(a[1, 3:7], (3, 4)),
    "windows": lambda a: sliding_window_view(a[2, 1:7], 4),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_is_read_and_written_through_its_own_strides(copy, view):
    out, x = np.zeros((3, 4), np.float32), view(grid())
    copy(out, x)
    assert out.tolist() == x.tolist()
    whole, expected = grid(), grid()
    if view(whole).flags.writeable:
        view(expected)[...] = -out
        copy(view(whole), -out)
        assert whole.tolist() == expected.tolist()


def test_views_of_one_array_share_storage(copy, kernels):
    whole, expected, out = grid(), grid(), np.zeros(1, np.int64)
    expected[:, ::2] = expected[:, 1::2]
    copy(whole[:, ::2], whole[:, 1::2])
    assert whole.tolist() == expected.tolist()
    accy.device("emu").run(kernels["distance"], grid=1, block=1, args=[out, whole[1], whole[7, 2:]])
    assert out[0] == 6 * 12 + 2


def test_a_race_between_aliased_parameters_is_found(copy):
    whole = grid()
    with pytest.raises(accy.AccyError) as caught:
        copy(whole[:, 1:], whole[:, :-1])
    assert caught.value.kind == "race"
    assert whole.tolist() == grid().tolist()


@pytest.mark.parametrize(
    ("strides", "words"),
    [
        ([4, 1, 4, 1], r"reads x\[4\]"),
        ([4, 1, 12, -1], r"reads x\[-1\]"),
        ([4, 1, 1200, 1], r"reads x\[1200\]"),
    ],
)
def test_what_lies_between_or_beside_the_elements_is_out_of_bounds(copy, strides, words):
    with pytest.raises(accy.AccyError, match=f"{words}.*, out of bounds") as caught:
        copy(np.zeros((3, 4), np.float32), VIEWS["columns"](grid()), strides)
    assert caught.value.kind == "out_of_bounds"


def test_a_view_keeps_its_alignment(kernels):
    emu, out, x = accy.device("emu"), np.zeros(4, np.float32), grid().reshape(-1)
    emu.run(kernels["first4"], grid=1, block=1, args=[out, x[4:]])
    assert out.tolist() == [4, 5, 6, 7]
    with pytest.raises(accy.AccyError, match=r"x\[0\].*, but byte 20 is not aligned to 16"):
        emu.run(kernels["first4"], grid=1, block=1, args=[out, x[5:]])


def test_a_write_needs_a_writable_view_of_the_element(copy):
    whole = grid()
    frozen = as_strided(whole, writeable=False)
    with pytest.raises(accy.AccyError, match="'out' of copy is written, but is read-only"):
        copy(frozen[:2], whole[2:4])
    assert whole.tolist() == grid().tolist()
    copy(whole[:2], frozen[2:4])
    assert whole[:2].tolist() == grid()[2:4].tolist()


@pytest.mark.extras
@pytest.mark.parametrize("name", ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"])
def test_pytorch_tensors_go_in_directly(kernels, name):
    torch = pytest.importorskip("torch")
    emu, whole = accy.device("emu"), (torch.arange(96) % 8).to(getattr(torch, name)).view(8, 12)
    out, x = whole[:3, :4], whole.requires_grad_()[4:, 5:8].T
    args = [out, x, *out.stride(), *x.stride(), x.element_size()]
    emu.run(kernels["copy_bytes"], grid=1, block=(4, 3), args=args)
    assert out.tolist() == x.tolist()
    named = accy.tensor(x, "row", "col")
    widen = accy.compile(accy.trace(lambda x: x.astype(accy.f32), named), "interp")
    assert widen(x).tolist() == x.tolist()


@pytest.mark.extras
def test_views_of_one_pytorch_tensor_share_storage(kernels):
    torch = pytest.importorskip("torch")
    out, x = torch.zeros(1, dtype=torch.int64), torch.zeros(1000)
    for views in ([x[3:5], x[900:]], [x[3:5].numpy(), x[900:].numpy()]):
        accy.device("emu").run(kernels["distance"], grid=1, block=1, args=[out.zero_(), *views])
        assert out.item() == 897


@pytest.mark.extras
def test_triton_takes_a_pointer_that_is_declared_unaligned():
    triton = pytest.importorskip("triton")
    global tl
    import triton.language as tl

    @triton.jit
    def move(out, x):
        tl.store(out + tl.arange(0, 512), tl.load(x + tl.arange(0, 512)))

    emu, out, x = accy.device("emu"), np.zeros(512, np.float32), np.arange(513, dtype=np.float32)
    with pytest.raises(accy.AccyError, match="not aligned"):
        emu.run(fakegpu.from_triton(move, "*fp32,*fp32"), grid=1, args=[out, x[1:]])
    emu.run(fakegpu.from_triton(move, "*fp32,*fp32", unaligned=["x"]), grid=1, args=[out, x[1:]])
    assert out.tolist() == x[1:].tolist()


def test_a_volatile_update_reaches_the_end_of_an_overlapping_view(kernels):
    x = np.ones(8, np.float32)
    accy.device("emu").run(kernels["bump"], grid=1, block=4, args=[x[4:], x[:5]])
    assert x.tolist() == [1] * 4 + [2] * 4
