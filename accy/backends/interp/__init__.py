"""The interpreter: kernel IR on NumPy lanes, always sanitized."""

from accy.backends.interp.backend import BACKEND, evaluate

__all__ = ["BACKEND", "evaluate"]
