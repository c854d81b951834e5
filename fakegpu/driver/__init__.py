"""A stand-in for NVIDIA's driver, `libcuda.so.1`, which runs kernels on the emulator."""
