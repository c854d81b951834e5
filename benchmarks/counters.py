"""The workloads as sm_90 code: the assembler's spills, and what the emulator counts.

python -m benchmarks.counters [WORD...] runs the workloads whose names have any of the words.
"""

import sys
from collections.abc import Iterator

import accy
from accy.backends.ptx.assembler import assemble
from benchmarks.peers import on_numpy
from benchmarks.timing import table
from benchmarks.workloads import Workload, attentions, named, workloads


def _row(workload: Workload) -> list[str]:
    emu, math = accy.device("emu"), "fast" if workload.kind == "attention" else "strict"
    executable = accy.compile(workload.program(), emu, math=math)
    with emu.counting() as launches:
        on_numpy.check(workload, math, executable(*workload.arrays()))
    assembled = [assemble(launch.code, emu.target) for launch in executable.kernels]
    traffic = [each for counts in launches for each in counts.traffic if each.space == "global"]
    used = sum(each.used_bytes for each in traffic)
    # A copy counts only if it moves something: a kernel that starts none still waits for them.
    opcodes = {each.opcode for each in traffic}
    opcodes.update(op for counts in launches for op in counts.instructions if op.startswith("mma"))
    return [
        str(workload),
        str(len(launches)),
        str(max(count for each in assembled for count in each.registers.values())),
        str(sum(count for each in assembled for count in each.spilled_bytes.values())),
        f"{sum(each.used_bytes for each in traffic if each.width == 16) / used:.0%}",
        f"{used / (32 * sum(each.sectors for each in traffic)):.0%}",
        f"{sum(counts.bank_conflicts.total() for counts in launches):,}",
        ", ".join(name for name in ("mma", "cp.async") if any(name in op for op in opcodes)),
    ]


def _workloads(is_odd: bool) -> Iterator[Workload]:
    yield from workloads(is_odd)
    yield from (attentions(format, is_odd) for format in (accy.f16, accy.bf16))


def main(*words: str) -> None:
    heads = "", "kernels", "registers", "spills", "in 16 bytes", "bytes used", "conflicts", "uses"
    for is_odd in (False, True):
        table(heads, map(_row, named(_workloads(is_odd), words)))


if __name__ == "__main__":
    main(*sys.argv[1:])
