"""Several runs as one. The result does not depend on their order."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from accy.ir import require
from reports.model import Entry, FindingStatus, Shard
from reports.records import encode
from reports.report import Report

_MOST_SHARDS = 100_000
_OR = " | "
# Of one finding of a baseline, a replay that failed says the most, and no replay the least.
_WEIGHT = (FindingStatus.NEW, FindingStatus.KNOWN, FindingStatus.FIXED, FindingStatus.NOT_RERUN)


def merge(runs: Sequence[Report] | Mapping[str, Report]) -> Report:
    """The sum of whole runs, and of the shards of at most one. Errors call them by their keys.

    All the shards of a run give the report that it would have had unsharded.
    """
    require(runs, "bad_merge", "there are no runs to merge")
    if not isinstance(runs, Mapping):
        runs = {f"run {number}": run for number, run in enumerate(runs, 1)}
    sharded = {name: run for name, run in runs.items() if run.shards}
    shards, missing = _shards(sharded)
    parts = sorted(runs.values(), key=lambda run: (not run.shards, run.seed, _spelled(run)))
    first = parts[0]
    seeds = {seed for part in parts for seed in (part.seed, *part.other_seeds)}
    whole = Report(
        seed=first.seed,
        environment=_blended([part.environment for part in parts]),
        request=_blended([part.request for part in parts if part.shards or not sharded]),
        tables=_blended([part.tables for part in parts]),
        known=_blended([part.known for part in parts]),
        baseline=frozenset().union(*(part.baseline for part in parts)),
        shards=shards if missing else (),
        missing_shards=missing,
        other_seeds=tuple(sorted(seeds - {first.seed})),
        interrupted=any(part.interrupted for part in parts),
        is_sample=any(part.is_sample for part in parts),
    )
    for part in parts:
        whole.add(part)
    if any(part.is_qualification for part in parts):
        whole.request = {**whole.request, "command": "qualify"}
    whole.errors.sort()
    whole.earlier = _earlier([entry for part in parts for entry in part.earlier], whole)
    return whole


def _spelled(run: Report) -> str:
    facts = run.shards, run.executor_names, run.notes, run.unavailable
    return json.dumps(encode([*facts, run.environment, run.request, run.tables, run.known]))


def _shards(runs: Mapping[str, Report]) -> tuple[tuple[Shard, ...], tuple[Shard, ...]]:
    """The shards that are present, and those that are missing."""
    if not runs:
        return (), ()
    (first_name, first), *_ = runs.items()
    count, expected = first.shards[0].of, _identity(first, first.shards[0])
    message = f"{first_name} is one of {count:,} shards, and at most {_MOST_SHARDS:,} are merged"
    require(count <= _MOST_SHARDS, "bad_merge", message)
    holders: dict[Shard, str] = {}
    for name, run in runs.items():
        for shard in run.shards:
            difference = _difference(expected, _identity(run, shard))
            message = f"{first_name} and {name} are not shards of one run: {difference}"
            require(not difference, "bad_merge", message)
            message = f"shard {shard} is given twice, in {holders.get(shard)} and in {name}"
            require(shard not in holders, "bad_merge", message)
            holders[shard] = name
    every = (Shard(number, count) for number in range(1, count + 1))
    return tuple(sorted(holders)), tuple(shard for shard in every if shard not in holders)


def _identity(run: Report, shard: Shard) -> dict[str, Any]:
    return {"seed": run.seed, "the number of shards": shard.of, **encode(run.request)}


def _difference(first: Mapping[str, Any], second: Mapping[str, Any]) -> str:
    for key in {**first, **second}:
        if first.get(key) != second.get(key):
            return f"they differ in {key}, which is {first.get(key)} and {second.get(key)}"
    return ""


def _blended(values: Sequence[Any]) -> Any:
    """Merge the runs' values into one, which lists the alternatives where they differ."""
    if all(isinstance(value, Mapping) for value in values):
        keys = dict.fromkeys(key for value in values for key in value)
        return {key: _blended([each[key] for each in values if key in each]) for key in keys}
    plain = list(map(encode, values))
    if all(value == plain[0] for value in plain):
        return values[0]
    return _OR.join(sorted({text for value in plain for text in _as_text(value).split(_OR)}))


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value)) or "none"
    return "default" if value is None else str(value)


def _earlier(entries: Iterable[Entry], whole: Report) -> list[Entry]:
    def weight(entry: Entry) -> tuple[Any, ...]:
        finding = entry.finding
        return finding.signature, _WEIGHT.index(entry.status), entry.reason, finding.preference

    met = {finding.signature for finding in whole.findings}
    kept: dict[str, Entry] = {}
    for entry in sorted(entries, key=weight):
        kept.setdefault(entry.finding.signature, entry)
    return [entry for signature, entry in kept.items() if signature not in met]
