"""False alarms and misses of the accuracy standard, `assert_close` and "twice eager's error".

python -m benchmarks.accuracy [--seeds 400,401,402] [--only GPT-2,MLP] [--results FILE.jsonl]

The model's constants were tuned on seeds below 400. `assert_close` compares with eager PyTorch in
the same dtype. The last rule compares largest errors, each against eager PyTorch in f64.
"""

import argparse
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from operator import attrgetter
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table

from benchmarks.accuracy.programs import HARD_KINDS, NETWORKS, TOP_1
from benchmarks.accuracy.trials import DTYPES, NARROW_LAYER_NORM, RULES, Experiment, Trial


def _run(options: argparse.Namespace, earlier: Sequence[Trial]) -> Iterator[list[Trial]]:
    """The trials on each set of inputs that is not among the `earlier` ones."""
    done = {(x.network, x.direction, x.format, x.seed, x.kind) for x in earlier}
    seeds = [int(seed) for seed in options.seeds.split(",")]
    programs = [*itertools.product(NETWORKS, ("forward", "backward")), (TOP_1, "forward")]
    for (network, direction), format in itertools.product(programs, options.formats.split(",")):
        sets = [(seed, "near tie" if network is TOP_1 else "normal") for seed in seeds]
        sets += [(seeds[0], kind) for kind in HARD_KINDS]
        sets = [each for each in sets if (network.name, direction, format, *each) not in done]
        if sets and (not options.only or network.name in options.only.split(",")):
            experiment = Experiment(network, direction, format)
            yield from (list(experiment.trials(*each)) for each in sets)


def _table(title: str, trials: Sequence[Trial], *fields: str) -> Table:
    """How many results each rule rejects."""
    table = Table("", "trials", *RULES, "accy inconclusive", title=title)
    keys: list[Callable[[Trial], str]] = [*map(attrgetter, fields), lambda x: "all"]
    for key in keys:
        for name in dict.fromkeys(map(key, trials)):
            chosen = [trial for trial in trials if key(trial) == name]
            rejected = (sum(x.rejected[i] for x in chosen) for i in range(len(RULES)))
            inconclusive = sum(x.verdict == "inconclusive" for x in chosen)
            table.add_row(name, *map(str, (len(chosen), *rejected, inconclusive)))
        table.add_section()
    return table


def _tables(trials: Sequence[Trial]) -> Iterator[Table]:
    right = [x for x in trials if x.is_right and x.kind == "normal"]
    yield _table("Right results rejected", right, "format", "network", "implementation")
    hard = [x for x in trials if x.kind != "normal"]
    yield _table("Right results rejected on hard inputs", hard, "kind")
    planted = [x for x in trials if not x.is_right and x.implementation != NARROW_LAYER_NORM]
    yield _table("f32 bugs caught", [x for x in planted if x.format == "f32"], "implementation")
    narrow = [x for x in planted if x.format != "f32"]
    yield _table("16-bit bugs caught", narrow, "format", "network", "implementation")
    found = [x for x in trials if x.implementation == NARROW_LAYER_NORM]
    yield _table(f"Rejections of {NARROW_LAYER_NORM}", found, "network")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", default="400,401,402", help="hard inputs use the first")
    parser.add_argument("--only", help="the programs to run")
    parser.add_argument("--formats", default=",".join(DTYPES))
    parser.add_argument("--results", type=Path, help="add each trial to this file, and resume it")
    options = parser.parse_args()
    torch.set_num_threads(1)
    trials = []
    if options.results and options.results.exists():
        trials = [Trial(**json.loads(line)) for line in options.results.read_text().splitlines()]
    for more in _run(options, trials):
        trials += more
        if options.results:
            with options.results.open("a") as file:
                file.writelines(json.dumps(asdict(x)) + "\n" for x in more)
        for x in more:
            if x.is_right and x.verdict == "failed":
                print("False alarm:", x, flush=True)
    Console(width=120).print(*_tables(trials))


if __name__ == "__main__":
    main()
