"""PyTorch's "cuda" device under `accy emulate`: tensors in host memory, and its ops on the CPU."""

from fakegpu.session.gpu import driver


def install() -> None:
    if driver().machine.gpus:
        from fakegpu.torch_cuda import api, callbacks

        api.install()
        callbacks.install()
