"""The arguments of the commands that need a CUDA driver, or stand in for one."""

from collections.abc import Callable

COMMANDS: tuple[Callable[..., None], ...] = ()
