"""Ops that a target lacks, rewritten as kernel IR.

Every back end implements the *core*, and `is_core` is its definition. Any other op is expanded
into the core, unless the back end claims it as native because it gives the same bits.
"""

from accy.expand.core import is_core
from accy.expand.driver import expand

__all__ = ["expand", "is_core"]
