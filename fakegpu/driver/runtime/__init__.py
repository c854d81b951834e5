"""A stand-in for the CUDA runtime, `libcudart.so.13`, made of the stand-in driver's calls."""
