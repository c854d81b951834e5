"""Triton kernels on PyTorch's streams. With an argument, it leaves out two waits."""

import sys

import torch
import triton
import triton.language as tl

IS_RIGHT = len(sys.argv) == 1


@triton.jit
def produce(x):
    tl.store(x + tl.arange(0, 128), 1.0)  # streams


@triton.jit
def consume(out, x):
    tl.store(out + tl.arange(0, 128), tl.load(x + tl.arange(0, 128)))  # streams


@triton.jit
def fill(bias):
    tl.extra.cuda.gdc_launch_dependents()
    tl.store(bias + tl.arange(0, 128), 3.0)  # dependent


@triton.jit
def add_bias(out, bias, WAITS: tl.constexpr):
    if WAITS:
        tl.extra.cuda.gdc_wait()
    tl.store(out + tl.arange(0, 128), tl.load(bias + tl.arange(0, 128)))  # dependent


x, out, bias = (torch.empty(128, device="cuda") for _ in range(3))
side = torch.cuda.Stream()
produce[(1,)](x)
if IS_RIGHT:
    side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    consume[(1,)](out, x)
torch.cuda.synchronize()

fill[(1,)](bias, launch_pdl=True)
add_bias[(1,)](out, bias, IS_RIGHT, launch_pdl=True)
torch.cuda.synchronize()

# Each of these makes the host wait for the current stream.
for wait in (lambda: x[0].item(), x.cpu, x.tolist, lambda: str(x), lambda: x[x > 0]):
    with side:
        fill[(1,)](x)
        wait()
    fill[(1,)](x)
    side.wait_event(torch.cuda.current_stream().record_event())
