"""The optional extras: what each is for, whether it is installed, and how to install it."""

from __future__ import annotations

from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version

from accy.errors import AccyError


@dataclass(frozen=True)
class Extra:
    """An extra of `pyproject.toml`, and the distributions that it installs."""

    name: str
    purpose: str
    distributions: tuple[str, ...]

    @property
    def advice(self) -> str:
        return f"run `pip install '.[{self.name}]'` in accy's checkout"

    def installed(self) -> dict[str, str] | None:
        """The version of each distribution, or None if one is missing. Nothing is imported."""
        try:
            return {name: version(name) for name in self.distributions}
        except PackageNotFoundError:
            return None


_CUDA = (
    "nvidia-cuda-nvrtc",
    "nvidia-nvjitlink",
    "nvidia-cuda-runtime",
    "nvidia-cuda-crt",
    "nvidia-cuda-cccl",
)
EXTRAS = {
    extra.name: extra
    for extra in (
        Extra("jax", "StableHLO, JAX and XLA", ("jax", "jaxlib")),
        Extra("torch", "PyTorch functions and modules", ("torch",)),
        Extra("onnx", "ONNX and ONNX Runtime", ("onnx", "onnxruntime")),
        Extra("iree", "the executor iree", ("iree-base-compiler", "iree-base-runtime")),
        Extra("cuda", "CUDA C and assembling PTX", _CUDA),
        Extra("nvcc", "CUDA C with host code", ("nvidia-cuda-nvcc",)),
        Extra("triton", "Triton kernels", ("triton",)),
        Extra("tile", "assembling Tile IR", ("nvidia-cuda-tileiras",)),
        Extra("ray", "runs on many machines", ("ray",)),
    )
}


def require_extra(name: str, needed_for: str, *, kind: str = "missing_extra") -> None:
    """Refuse, with the command that installs it, unless the extra `name` is installed."""
    if not EXTRAS[name].installed():
        raise AccyError(kind, f"{needed_for} needs the extra '{name}': {EXTRAS[name].advice}.")
