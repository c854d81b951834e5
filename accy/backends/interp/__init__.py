"""The interpreter: kernel IR on NumPy lanes, always sanitized."""

from accy.backends.interp.backend import BACKEND
from accy.backends.interp.folding import evaluate

__all__ = ["BACKEND", "evaluate"]
