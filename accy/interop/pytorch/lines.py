"""The user's line in a stack that passes through PyTorch."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

import torch

from accy.ir import Source

_OWN = (Path(__file__).parents[3] / name for name in ("accy", "oracle", "properties"))
_PACKAGES = Path(torch.__file__).parent, *_OWN
_LIBRARIES = (*(f"{folder}{os.sep}" for folder in _PACKAGES), contextlib.__file__)


def _user_line(frames: Iterable[tuple[FrameType, int]]) -> Source | None:
    """The first of `frames` that is neither PyTorch's nor accy's."""
    lines = (Source(frame.f_code.co_filename, line) for frame, line in frames)
    return next((line for line in lines if not line.file.startswith(_LIBRARIES)), None)


def current_line() -> Source | None:
    return _user_line(traceback.walk_stack(sys._getframe()))


def line_of(error: BaseException) -> Source | None:
    return _user_line(reversed(list(traceback.walk_tb(error.__traceback__))))
