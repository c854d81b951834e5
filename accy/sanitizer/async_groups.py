"""The groups in which bulk copies and warpgroup matmuls are committed and waited for."""

from __future__ import annotations

from dataclasses import dataclass, field

from accy.sanitizer.clocks import Agent


@dataclass
class Groups:
    """Those of one thread or warpgroup. A wait may be for only the first of the `agents`."""

    agents: tuple[Agent, ...]
    _commits: list[int] = field(default_factory=list)

    def commit(self, time: int) -> None:
        self._commits.append(time)

    def finished_before(self, pending: int) -> int:
        """The time below which all has finished, once only the last `pending` groups may not be."""
        return self._commits[-pending - 1] if pending < len(self._commits) else 0
