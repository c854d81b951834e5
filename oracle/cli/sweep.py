"""`accy sweep`: a sweep with a progress bar."""

from __future__ import annotations

from typing import cast

from rich.text import Text

from accy.ir import Rounding
from accy.runtime.devices import device_names
from oracle.cli.options import Status
from oracle.cli.screen import progress_bar, show
from oracle.executors import require_known
from oracle.sweep import sweep


def run(
    op: str,
    format: str,
    on: str,
    cases: int | None,
    rounding: str,
    math: str,
    seed: int,
    jobs: int,
    *,
    target: str | None = None,
) -> Status:
    require_known(on, device_names())
    with progress_bar("sweeping") as update:
        result = sweep(
            op,
            format,
            device=on,
            target=target,
            samples=cases,
            rounding=cast(Rounding, rounding),
            math=math,
            seed=seed,
            processes=jobs,
            progress=update,
        )
    show(Text(str(result)))
    return Status.OK if result.ok else Status.FINDINGS
