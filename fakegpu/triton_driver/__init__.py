"""Triton under `accy emulate`: it compiles as usual, and its PTX runs on the emulator."""

from fakegpu.session.gpu import driver


def install() -> None:
    if driver().machine.gpus:
        from fakegpu.triton_driver import backend, benchmarks

        backend.install()
        benchmarks.install()
