"""The function around a kernel's body: its arguments, its memory, and loops over ids."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from accy.backends.cpu import memory, polling
from accy.backends.cpu.abi import (
    CACHE_LINE,
    JOB,
    JOB_BYTES,
    MOST_OPS_IN_CHUNK,
    SCHEDULER_BYTES,
    WORD,
    Needs,
    Run,
    Wait,
    module_globals,
    round_up,
)
from accy.backends.cpu.builder import Builder, Value, Values, constant, iota
from accy.backends.cpu.frames import keep_in_frame
from accy.backends.cpu.gangs import Gang, Ramp, gang_size
from accy.backends.cpu.prepare import prepare
from accy.backends.cpu.streams import find_streams
from accy.backends.cpu.threads import MEMORY, RUN, WORDS, Thread, suspends
from accy.backends.cpu.varying import find_varying
from accy.ir import (
    WARP,
    AccyError,
    BufferType,
    CpuTarget,
    Format,
    Kernel,
    Op,
    Target,
    Var,
    i64,
    u8,
    u32,
)
from accy.ir.launches import MAX_THREADS

_SIGNATURE = "ptr %run, ptr %memory, i32 %first, i32 %last, i32 %y, i32 %z"


def emit(kernels: Sequence[Kernel], target: Target) -> tuple[str, list[str]]:
    """One module's text, and each kernel's entry name."""
    if not isinstance(target, CpuTarget):
        raise AccyError("unsupported", f"{target.name} is not a CPU")
    parts, entries = [f'target triple = "{target.triple}"'], []
    declarations: set[str] = set()
    for position, kernel in enumerate(kernels):
        entries.append(f"k{position}_{re.sub('[^A-Za-z0-9_]', '_', kernel.name)}")
        function = _Function(prepare(kernel, target), target)
        parts.append(function.text(entries[-1]))
        declarations |= function.b.declarations
    return "\n\n".join([*parts, "\n".join(sorted(declarations))]) + "\n", entries


class _Function:
    def __init__(self, kernel: Kernel, target: CpuTarget) -> None:
        self.kernel = kernel
        self.b = Builder(target)
        self.ops = list(kernel.body.walk())
        self.values: dict[Var, Value] = {}
        self.is_resumable = any(map(suspends, self.ops))
        self.lanes = gang_size(kernel)
        self.costs = polling.find_costs(kernel)
        # A block of long threads could keep Ctrl-C waiting, so each of those pays for itself.
        # Otherwise a whole chunk of blocks is paid for at once.
        self.has_long_threads = self.costs.rest * MAX_THREADS > MOST_OPS_IN_CHUNK
        self.job = self.pointer(RUN, Run.JOB, u8)
        self.block_size = [self.word(JOB[f"block_size_{axis}"], u32) for axis in "xyz"]
        self.ahead = self.word(JOB["prefetch_bytes"], i64)
        self.block_bytes = SCHEDULER_BYTES * self.is_resumable
        self.frame_bytes = 0

    def text(self, name: str) -> str:
        b = self.b
        printed = max((len(op.operands) for op in self.named("print")), default=0)
        b.perform(f"{WORDS.name} = alloca [{printed} x i64]")
        self.read_arguments()
        self.block_bytes = self.allocate("shared", MEMORY, self.block_bytes)
        frames = b.offset(MEMORY, self.word(JOB["frames_offset"], i64))
        for op in self.named("dynamic_shared"):
            start = b.offset(MEMORY, self.word(JOB["dynamic_shared_offset"], i64))
            self.values[op.result] = b.offset(start, op.attrs["offset"], op.result.format)
        first, last = Value("%first", u32), Value("%last", u32)
        if not self.has_long_threads:
            blocks = b.resize(b.binary("sub", last, first), i64)
            threads = b.binary("mul", blocks, self.word(JOB["threads"], i64))
            polling.charge(b, b.binary("mul", threads, self.costs.rest))
        self.count(first, last, (), lambda x: self.block(x, frames))
        b.perform("ret i1 true")
        reports = self.is_resumable or any(op.name in ("assert", "print") for op in self.ops)
        needs = Needs(
            self.block_bytes,
            self.frame_bytes,
            self.lanes,
            self.is_resumable,
            reports,
            self.costs.rest,
        )
        words = ", ".join(f"i64 {word:d}" for word in needs)
        return "\n".join(
            [
                f"@{name}.needs = constant [{len(needs)} x i64] [{words}]",
                f"define i1 @{name}({_SIGNATURE}) {self.attributes()} {{",
                *(line for block in b.blocks for line in block.lines()),
                "}",
            ]
        )

    def attributes(self) -> str:
        target = self.b.target
        if self.lanes == 1 or not target.triple.startswith("x86_64"):
            return "nounwind"
        # Otherwise AVX2 gathers with a branch for each lane, which is slow to compile.
        features = ",".join(filter(None, (target.features, "+fast-gather")))
        return f'nounwind "target-features"="{features}"'

    def named(self, name: str) -> list[Op]:
        return [op for op in self.ops if op.name == name]

    def pointer(self, record: Value, offset: int, format: Format) -> Value:
        return self.b.emit(f"load ptr, {self.b.offset(record, offset)}", format, is_pointer=True)

    def word(self, offset: int, format: Format) -> Value:
        """The low bytes of one of the job's words."""
        return memory.load(self.b, self.b.offset(self.job, offset, format), constant(i64, 0))

    def read_arguments(self) -> None:
        params = self.kernel.body.params
        buffers = [param for param in params if isinstance(param.type, BufferType)]
        scalars = [param for param in params if param not in buffers]
        for position, var in enumerate(buffers):
            self.values[var] = self.pointer(RUN, Run.BUFFERS + WORD * position, var.format)
        for position, var in enumerate(scalars):
            self.values[var] = self.word(JOB_BYTES + WORD * position, var.format)
        for position, op in enumerate(module_globals(self.kernel), len(scalars)):
            offset = JOB_BYTES + WORD * position
            self.values[op.result] = self.pointer(self.job, offset, op.result.format)
        self.bind_ids("block_size", self.block_size)
        self.bind_ids("grid_size", [self.word(JOB[f"grid_size_{axis}"], u32) for axis in "xyz"])

    def bind_ids(self, name: str, ids: Values) -> None:
        self.values.update(
            {op.result: ids["xyz".index(op.attrs["axis"])] for op in self.named(name)}
        )

    def allocate(self, name: str, base: Value, start: int, copies: int = 1) -> int:
        """Place the buffers that ops of this name declare, and give the first byte left free."""
        for op in self.named(name):
            nbytes = copies * op.attrs["size"] * op.result.format.nbytes
            start = round_up(start, max(op.attrs["align"], CACHE_LINE * (nbytes >= CACHE_LINE)))
            self.values[op.result] = self.b.offset(base, start, op.result.format)
            start += nbytes
        return start

    def count(
        self, lower: Value, upper: Value, initial: Values, body: Callable[..., Values]
    ) -> Values:
        """Fold `body(id, *carries)` over a range of ids, which is never empty."""

        def trip(counter: Value, *carries: Value) -> tuple[Value, Values]:
            following = body(counter, *carries)
            counter = self.b.binary("add nuw", counter, 1)
            return self.b.compare("ult", counter, upper), (counter, *following)

        return self.b.loop((lower, *initial), trip)[1:]

    def block(self, x: Value, frames: Value) -> Values:
        """Run each thread of one block."""
        b, zero = self.b, constant(u32, 0)
        block_id = x, Value("%y", u32), Value("%z", u32)
        self.bind_ids("block_id", block_id)

        def plane(z: Value, *carries: Value) -> Values:
            return self.count(zero, self.block_size[1], carries, lambda y, *rest: row(y, z, *rest))

        def row(y: Value, z: Value, *carries: Value) -> Values:
            def step(x: Value, rank: Value, frame: Value) -> tuple[Value, Values]:
                taken = self.threads(block_id, (x, y, z), rank, frame)
                x, rank = b.binary("add", x, taken), b.binary("add", rank, taken)
                frame = b.offset(frame, self.frame_bytes) if self.is_resumable else frame
                return b.compare("ult", x, self.block_size[0]), (x, rank, frame)

            return b.loop((zero, *carries), step)[1:]

        # LLVM's time grows quickly with the depth of a nest of loops.
        if self.kernel.required_block == (1, 1, 1):
            self.threads(block_id, (zero, zero, zero), zero, frames)
        else:
            self.count(zero, self.block_size[2], (zero, frames), plane)
        return ()

    def threads(self, block_id: Values, thread_id: Values, rank: Value, frame: Value) -> Value:
        """Run the body from `thread_id` on, and give the number of threads that it took."""
        b = self.b
        self.bind_ids("thread_id", thread_id)
        sites = {op: site for site, op in enumerate(self.ops, 1)}
        if self.has_long_threads:
            polling.charge(b, self.costs.rest * self.lanes)
        thread = Thread(b, self.values, sites, block_id, rank, b.block("next"), self.costs.loops)
        thread.streams, thread.ahead = find_streams(self.kernel), self.ahead
        thread.lookups = memory.find_lookups(self.kernel)
        taken = constant(u32, 1)
        if self.lanes > 1:
            thread, taken = self.gang(thread, thread_id[0])
        used = self.allocate("scratch", frame, 0, copies=self.lanes)
        if self.is_resumable:
            used = self.resumable_body(thread, frame, used)
        else:
            self.body(thread)
        alignments = [op.attrs["align"] for op in self.named("scratch")]
        self.frame_bytes = round_up(used, max([CACHE_LINE, *alignments]))
        return taken

    def gang(self, leader: Thread, x: Value) -> tuple[Gang, Value]:
        """The gang that starts at `leader`, and its size. It ends with its row, or its warp."""
        b, lanes = self.b, iota(u32, self.lanes)
        size = b.intrinsic("umin", b.binary("sub", self.block_size[0], x), x.full(self.lanes))
        if self.is_resumable:
            rest_of_warp = b.binary("sub", x.full(WARP), b.binary("urem", leader.rank, WARP))
            size = b.intrinsic("umin", size, rest_of_warp)
        exists = b.compare("slt", lanes, b.splat(size, lanes.shape))
        varying = find_varying(self.kernel)
        ids = [op.result for op in self.named("thread_id") if op.result in varying]
        self.values.update(dict.fromkeys(ids, b.binary("add", b.splat(x, lanes.shape), lanes)))
        ramps = dict.fromkeys(ids, Ramp(x))
        return Gang(**vars(leader), exists=exists, mask=exists, varying=varying, ramps=ramps), size

    def body(self, thread: Thread) -> None:
        thread.region(self.kernel.body, *(self.values[param] for param in self.kernel.body.params))

    def resumable_body(self, thread: Thread, frame: Value, used: int) -> int:
        """Go to where the thread stands, if it is ready. Gives the bytes of `frame` then used."""
        b = self.b
        state = memory.load(b, b.offset(MEMORY, 0, u32), thread.rank)
        dispatch, first = b.blocks[-1], len(b.blocks)
        thread.resumes[Wait.READY.value] = start = b.block("start")
        b.blocks.append(start)
        self.body(thread)
        thread.write_state(Wait.DONE)
        b.jump(thread.next_thread)
        used = keep_in_frame(b.blocks[first:], frame, used)
        cases = " ".join(f"i32 {key}, label %{to.label}" for key, to in thread.resumes.items())
        switch = f"switch {state}, label %{thread.next_thread.label} [{cases}]"
        dispatch.instructions.append((None, switch))
        b.blocks.append(thread.next_thread)
        return used
