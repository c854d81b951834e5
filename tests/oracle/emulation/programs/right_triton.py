"""PyTorch and Triton as a program uses them. test_triton.py runs this under `accy emulate`."""

import copy
import io
import threading

import numpy as np
import pytest
import torch
import triton
import triton.language as tl


@triton.jit
def twice(y, x, n, B: tl.constexpr):
    i = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(
        y + i, (2 * tl.load(x + i, mask=i < n).to(tl.float32)).to(y.dtype.element_ty), mask=i < n
    )


def double(x, y=None):
    y = torch.empty_like(x) if y is None else y
    assert (x.is_cuda, y.device.type) == (True, "cuda")
    twice[(triton.cdiv(x.numel(), 128),)](y, x, x.numel(), 128)
    return y


def check(x):
    torch.testing.assert_close(double(x).float(), 2 * x.float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e5m2, torch.int64])
def test_formats(dtype):
    check(torch.arange(7, device="cuda").to(dtype))


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(9).cuda(),
        lambda: torch.ones(9, dtype=torch.float64).to("cuda", torch.float32),
        lambda: torch.ones(9).to(device=0),
        lambda: torch.ones(9).to(torch.zeros(1, device="cuda")),
        lambda: torch.tensor([1.0, 2.0], device="cuda:0"),
        lambda: torch.as_tensor(np.ones(9, np.float32), device="cuda"),
        lambda: torch.ones(1, device="cuda").new_tensor([1.0, 2.0]),
        lambda: torch.nn.functional.one_hot(torch.arange(3, device="cuda")).float(),
        lambda: torch.nn.Linear(3, 3).cuda().weight.detach(),
        lambda: torch.nn.Linear(3, 3, device="cuda").to("cuda:0").bias.data,
        lambda: copy.deepcopy(torch.ones(9, device="cuda")),
        lambda: torch.empty(9, device="cuda").normal_(),
        lambda: torch.rand(9, device="cuda", generator=torch.Generator("cuda").manual_seed(1)),
        lambda: torch.add(torch.ones(9, device="cuda"), 1, out=torch.empty(9, device="cuda")),
        lambda: torch.add(torch.ones(9, device="cuda"), 1, out=torch.empty(0, device="cuda")),
        lambda: torch.ones(20, device="cuda").split(9)[1],
        lambda: torch.ones(9, pin_memory=True).to("cuda", non_blocking=True),
    ],
)
def test_a_tensor_on_the_gpu(make):
    check(make())


def test_a_tensor_on_the_host_is_refused_as_on_a_gpu():
    x = torch.ones(9, device="cuda")
    for host in x.cpu(), torch.ones(9), torch.ones_like(x, device="cpu"), torch.ones(9).copy_(x):
        assert (host.device.type, host.is_cuda) == ("cpu", False)
        with pytest.raises(ValueError, match="cpu tensor"):
            twice[(1,)](x, host, 9, 128)


def test_a_move_copies():
    host = torch.ones(9)
    x = host.cuda()
    double(x, x)
    x.cpu().zero_()
    assert (host.tolist(), x.tolist()) == ([1] * 9, [2] * 9)


def test_views_share_memory():
    x = torch.empty(2, 9, device="cuda")
    x[0, ::2], x[0, 1::2] = 1, 1
    double(x[0], x[1])
    assert x.tolist() == [[1] * 9, [2] * 9]


class Double(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return double(x), double(x)

    @staticmethod
    def backward(context, first, unused):
        out = torch.empty(first.shape, device="cuda")
        return double(first.contiguous(), out) + double(unused)


def test_gradients():
    host, x = torch.ones(9, requires_grad=True), torch.ones(9, device="cuda", requires_grad=True)
    Double.apply(host.cuda() + x)[0].cpu().double().sum().backward()
    torch.testing.assert_close(host.grad, torch.full((9,), 2.0))
    torch.testing.assert_close(x.grad, torch.full((9,), 2.0, device="cuda"))
    (gradient,) = torch.autograd.grad(Double.apply(x)[0].sum(), x)
    torch.testing.assert_close(gradient, x.grad)


def test_training():
    from torch.utils.checkpoint import checkpoint

    model = torch.nn.Linear(4, 4).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    with torch.autocast("cuda"):
        y = checkpoint(
            lambda x: Double.apply(model(x))[0],
            torch.ones(2, 4, device="cuda"),
            use_reentrant=False,
        )
    assert y.dtype == torch.float16
    y.sum().backward()
    optimizer.step()
    assert model.bias.grad.tolist() == [4] * 4


def test_a_custom_op():
    @torch.library.custom_op("example::double", mutates_args=(), device_types="cuda")
    def op(x: torch.Tensor) -> torch.Tensor:
        return double(x)

    assert torch.compile(lambda x: op(x))(torch.ones(3, device="cuda")).tolist() == [2] * 3


def test_a_thread():
    results = []
    thread = threading.Thread(target=lambda: results.append(double(torch.ones(2, device="cuda"))))
    thread.start()
    thread.join()
    assert results[0].tolist() == [2, 2]


def test_the_default_device():
    with torch.device("cuda"):
        check(torch.ones(9))
        assert not torch.ones(9, device="cpu").is_cuda
    assert not torch.ones(9).is_cuda


def test_saving_and_loading():
    torch.save(torch.ones(9, device="cuda"), file := io.BytesIO())
    check(torch.load(io.BytesIO(file.getvalue())))
    assert not torch.load(io.BytesIO(file.getvalue()), map_location="cpu").is_cuda


def test_streams_events_and_properties():
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    with torch.cuda.device(0), torch.cuda.stream(torch.cuda.Stream()):
        start.record()
        check(torch.ones(9, device=torch.cuda.current_device()))
        end.record()
    torch.cuda.synchronize()
    assert start.elapsed_time(end) > 0
    assert "stand-in" in torch.cuda.get_device_name() == torch.cuda.get_device_properties(0).name


def test_a_seed_repeats_numbers():
    def numbers():
        torch.manual_seed(3)
        return torch.randn(4, device="cuda").tolist()

    assert numbers() == numbers()


@triton.jit
def gather(out, pointers):
    source = tl.load(pointers + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(out + tl.program_id(0), tl.load(source))


def test_a_table_of_pointers():
    parts = [torch.full((1,), float(i), device="cuda") for i in range(3)]
    out = torch.empty(3, device="cuda")
    gather[(3,)](out, torch.tensor([each.data_ptr() for each in parts], device="cuda"))
    assert out.tolist() == [0, 1, 2]


@triton.jit
def scalars(out, pair, scale, flag, wide, nothing):
    tl.store(out, tl.where(flag, tl.load(pair[0]) * scale + pair[1] + (wide >> 40), 0))


def test_each_kind_of_argument():
    out = torch.empty(1, device="cuda")
    scalars[(1,)](out, (torch.ones(1, device="cuda"), -3), 0.5, True, 7 << 40, None)
    assert out.item() == 4.5


@triton.jit
def copy_tile(to, source):
    to.store([0, 0], source.load([0, 0]))


def test_tensor_descriptors():
    from triton.tools.tensor_descriptor import TensorDescriptor

    x, y = torch.rand(8, 16, device="cuda"), torch.empty(8, 16, device="cuda")
    copy_tile[(1,)](*(TensorDescriptor.from_tensor(each, [16, 16]) for each in (y, x)))
    assert torch.equal(x, y)


@triton.autotune(
    [triton.Config({"B": b}) for b in (128, 256)],
    key=[],
    restore_value=["x"],
    reset_to_zero=["total"],
    cache_results=True,
)
@triton.jit
def accumulate(x, total, B: tl.constexpr):
    i = tl.program_id(0) * B + tl.arange(0, B)
    value = tl.load(x + i) + 1
    tl.store(x + i, value)
    tl.atomic_add(total, tl.sum(value))


def test_autotuning_restores_and_resets():
    x, total = torch.zeros(256, device="cuda"), torch.zeros(1, device="cuda")
    accumulate[lambda meta: (256 // meta["B"],)](x, total)
    assert (x.tolist(), total.item()) == ([1] * 256, 256)


def test_a_benchmark_runs_once():
    calls = []
    assert len(triton.testing.do_bench(lambda: calls.append(1), quantiles=[0.2, 0.8])) == 2
    assert calls == [1]


def test_the_gradient_of_a_half_layer_norm_is_summed_in_f32():
    x, dy = torch.randn(2, 2000, 8, device="cuda").half()
    w = torch.ones(8, device="cuda", dtype=torch.half, requires_grad=True)
    (found,) = torch.autograd.grad(torch.nn.functional.layer_norm(x, (8,), w), w, dy)
    exact = (torch.nn.functional.layer_norm(x.double(), (8,)) * dy).sum(0)
    torch.testing.assert_close(found, exact.half())


@triton.jit
def matmul(c, a, b):
    tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)
    tl.store(c + tile, tl.dot(tl.load(a + tile), tl.load(b + tile)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_a_matmul(dtype):
    if dtype.itemsize == 1 and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no e4m3")
    a, b = torch.randint(-2, 3, (2, 64, 64), device="cuda").to(dtype)
    c = torch.empty(64, 64, device="cuda")
    matmul[(1,)](c, a, b)
    assert torch.equal(c, a.float() @ b.float())


@triton.jit
def show(x):
    tl.device_print("value", tl.load(x))


def test_a_kernel_prints(capsys):
    show[(1,)](torch.tensor([42], device="cuda"), num_warps=1)
    assert "value: 42" in capsys.readouterr().out
