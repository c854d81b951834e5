"""Happens-before between launches, copies and the host, and the races that it leaves.

Work runs as soon as it is queued, but stays *pending* until the host has waited for it. New work
is compared with the pending work that no stream or event orders before it.
"""

from __future__ import annotations

import itertools
import re
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias
from weakref import WeakKeyDictionary

from accy.ir import AccyError, Source
from accy.sanitizer import (
    TRIGGERED,
    WAITED,
    AccessLog,
    FaultKey,
    Ranges,
    SanitizerError,
    Storage,
    Use,
    at,
)
from fakegpu.emulator.linking.decoder import Program

# The most work of one stream that is remembered, and of dependent launches that overlap.
_PENDING = 1024
_OVERLAPPED = 8
_RELEASE = re.compile(r"^(fence(?!\.proxy)|membar)|\.(release|acq_rel)\b")
_SYSTEM_WIDE = re.compile(r"\.sys\b|\.volatile(?!\.shared)")
_NUMBERS = itertools.count(1)

# For each stream, the number of the latest work that happens before some point.
Clock: TypeAlias = "Mapping[Stream, int]"


@dataclass(eq=False)
class Stream:
    """A blocking stream has the `legacy` default stream with which it takes turns.

    Its `owner` is its context.
    """

    name: str
    legacy: Stream | None = None
    owner: object = None
    clock: Clock = field(default_factory=dict)
    # Of a legacy default stream: all that its blocking streams have queued.
    blocking: Clock = field(default_factory=dict)
    # The launch that was queued last, if nothing has come after it.
    last_launch: Work | None = None


@dataclass(eq=False)
class Work:
    """A launch, a copy or a fill. `advice` is for a race in which it comes first."""

    name: str
    uses: Mapping[Storage, Mapping[Use, Ranges]]
    program: Program | None = None
    advice: str = ""
    # Whether it lets dependent launches start only after it has waited for its own.
    waits_before_trigger: bool = True
    # These are set as it is queued. It may start before the launches that it `overlaps` end.
    stream: Stream = field(init=False)
    clock: Clock = field(init=False)
    overlaps: Sequence[Work] = ()

    def __post_init__(self) -> None:
        """Pending work must not keep freed memory alive."""
        self.uses = WeakKeyDictionary(self.uses)

    @staticmethod
    def of_launch(name: str, program: Program, logs: Mapping[Storage, AccessLog]) -> Work:
        grids = [log.grid for log in logs.values() if log.grid]
        uses = {storage: log.ranges() for storage, log in logs.items() if log.grid}
        waits = not grids or grids[0].waits_before_trigger
        return Work(f"kernel {name!r}", uses, program, waits_before_trigger=waits)

    @property
    def number(self) -> int:
        return self.clock[self.stream]

    @property
    def releases(self) -> bool:
        """Whether it has a fence, and so may hand data to whoever sees one of its atomics."""
        return self._has(_RELEASE)

    @property
    def is_system_wide(self) -> bool:
        """Whether it has atomics that the host may watch while it runs."""
        return self._has(_SYSTEM_WIDE)

    def _has(self, pattern: re.Pattern[str]) -> bool:
        opcodes = itertools.chain(*self.program.opcodes) if self.program else ()
        return any(map(pattern.search, opcodes))


class Timeline:
    """The host's threads count as one, since their own locks and joins are not seen."""

    def __init__(self) -> None:
        self._pending: dict[Stream, deque[Work]] = {}

    def pending(self) -> Iterator[Work]:
        return itertools.chain(*self._pending.values())

    def submit(
        self, stream: Stream, work: Work, *, is_dependent: bool = False
    ) -> list[SanitizerError]:
        """Queue `work`, and return its races. A dependent launch may overlap the one before it."""
        previous, before = stream.last_launch, self.record(stream)
        work.stream, work.clock = stream, {**before, stream: next(_NUMBERS)}
        if is_dependent and previous:
            earlier = () if previous.waits_before_trigger else previous.overlaps
            work.overlaps = [previous, *earlier][:_OVERLAPPED]
        if previous:
            previous.overlaps = ()
        races = []
        for other, queue in self._pending.items():
            for each in reversed(queue):
                if each.number <= before.get(other, 0):
                    break
                races += _between_streams(each, work)
        for each in work.overlaps:
            if each in self._pending.get(stream, ()):
                races += _before_the_wait(each, work)
        self._pending.setdefault(stream, deque(maxlen=_PENDING)).append(work)
        self.wait(stream, work.clock)
        stream.last_launch = work if work.program else None
        return list({race.key: race for race in races}.values())

    def record(self, stream: Stream) -> Clock:
        """What an event holds if it is recorded on `stream` now."""
        self.wait(stream, {})
        return stream.clock

    def wait(self, stream: Stream, clock: Clock) -> None:
        """Order all later work of `stream` after `clock`."""
        legacy = stream.legacy
        others = legacy.clock if legacy else stream.blocking
        stream.clock, stream.last_launch = self._joined(stream.clock, others, clock), None
        if legacy:
            legacy.blocking = self._joined(legacy.blocking, stream.clock)

    def synchronize(self, clock: Clock) -> bool:
        """The host waits for `clock`. Return whether any of that was pending."""
        has_waited = False
        for stream, number in clock.items():
            queue = self._pending.get(stream, deque())
            while queue and queue[0].number <= number:
                has_waited = bool(queue.popleft())
            if not queue:
                self._pending.pop(stream, None)
        return has_waited

    def latest(self, owner: object) -> Clock:
        """All that the streams of `owner` have queued."""
        queues = (queue for stream, queue in self._pending.items() if stream.owner is owner)
        return self._joined(*(queue[-1].clock for queue in queues))

    def _joined(self, *clocks: Clock) -> Clock:
        """Streams with nothing pending are left out, so that clocks stay short."""
        joined: dict[Stream, int] = {}
        for clock in clocks:
            for stream, number in clock.items():
                if stream in self._pending and number > joined.get(stream, 0):
                    joined[stream] = number
        return joined


def _between_streams(earlier: Work, later: Work) -> list[SanitizerError]:
    first, second = earlier.stream.name, later.stream.name
    advice = earlier.advice or (
        f"Nothing orders the two: record an event on {first} after the earlier one, and make "
        f"{second} wait for it (cudaStreamWaitEvent)."
    )
    return _races(earlier, later, _unsignalled(earlier, later), advice)


def _before_the_wait(earlier: Work, later: Work) -> list[SanitizerError]:
    """Only the wait makes writes visible. But what was read before the trigger has been read."""
    early = (
        (a, b, byte)
        for a, b, byte in _unsignalled(earlier, later)
        if not b.phase & WAITED and (a.is_write or a.phase & TRIGGERED)
    )
    advice = (
        "A dependent launch may start before the kernel ahead of it ends: put this access after "
        "griddepcontrol.wait (cudaGridDependencySynchronize, or gdc_wait in Triton)."
    )
    return _races(earlier, later, early, advice)


def _unsignalled(earlier: Work, later: Work) -> list[tuple[Use, Use, int]]:
    """What the two have in common, unless they may order it themselves, with a fence and a flag."""
    common = list(_in_common(earlier, later))
    has_flag = any(a.is_atomic and a.is_write and b.is_atomic for a, b, _ in common)
    return [] if has_flag and earlier.releases else common


def _in_common(earlier: Work, later: Work) -> Iterator[tuple[Use, Use, int]]:
    """Each pair of uses, one of them a write, with the first byte that both have."""
    for storage, uses in later.uses.items():
        pairs = itertools.product(earlier.uses.get(storage, {}).items(), uses.items())
        for (a, first), (b, second) in pairs:
            if (a.is_write or b.is_write) and (byte := second.first_common(first)) is not None:
                yield a, b, byte


def _races(
    earlier: Work, later: Work, common: Iterable[tuple[Use, Use, int]], advice: str
) -> list[SanitizerError]:
    return [
        race(earlier, a, f"{later.name} on {later.stream.name}", b, byte, advice)
        for a, b, byte in common
        if not (a.is_atomic and b.is_atomic)
    ]


def race(
    earlier: Work, first: Use, who: str, second: Use, byte: int, advice: str
) -> SanitizerError:
    """Only a kernel has a name for the buffer. The key leaves out the streams, which may vary."""
    named = second if second.name or not first.name else first
    element = f"{named.name}[{(byte - named.origin) // named.size}]"
    what = "it" if first.name in ("", named.name) else f"it, as {first.name},"
    sites = [_resolved(use.site) for use in (second, first)]
    message = (
        f"{who} {second.verb} {element if named.name else f'byte {byte} of a buffer'}"
        f"{at(sites[0])}, in a race: {earlier.name} on {earlier.stream.name} {first.verb} "
        f"{what}{at(sites[1])}. {advice}"
    )
    parties = " and ".join(dict.fromkeys([earlier.name, who.partition(" on ")[0]]))
    key = FaultKey.of(parties, "race", named.name, sites)
    source = sites[0] if isinstance(sites[0], Source) else None
    return SanitizerError.of(key, AccyError("race", message, source))


def _resolved(site: Hashable) -> Hashable:
    """Finding a line of host code is slow, so such a site is a function that does it."""
    found: Hashable = site() if callable(site) else site
    return found
