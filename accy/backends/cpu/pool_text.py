"""The thread pool's native half, as LLVM text: launching, claiming blocks, and sleeping.

The pool has one place for a launch. Workers count themselves `inside` before they look there,
and the launcher clears it before it waits for them, so one that wakes late holds nobody up.
"""

from __future__ import annotations

from string import Template

from accy import limits
from accy.backends.cpu.abi import FUEL, FUEL_OFFSET, JOB, MEMORY_ALIGNMENT, WORD, Run
from accy.backends.cpu.scheduler import SCHEDULER
from accy.backends.cpu.signals import SIGNALS
from accy.backends.cpu.stalls import STALLS
from accy.ir import CpuTarget

OUT_OF_MEMORY = 2
STATE_BYTES = 192
_SPINS_BEFORE_SLEEP = 4096

_POOL = """
@mutex = global [128 x i8] zeroinitializer, align 64
@wakeup = global [128 x i8] zeroinitializer, align 64
@memory_key = global i64 0
@state = global [$state_bytes x i8] zeroinitializer, align 64
@taken = internal alias i64, ptr @state
@posted = internal alias ptr, getelementptr (i8, ptr @state, i64 64)
@generation = internal alias i64, getelementptr (i8, ptr @state, i64 72)
@sleepers = internal alias i64, getelementptr (i8, ptr @state, i64 80)
@inside = internal alias i64, getelementptr (i8, ptr @state, i64 128)

declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare ptr @pthread_getspecific(i64)
declare i32 @pthread_setspecific(i64, ptr)
declare i32 @posix_memalign(ptr, i64, i64)
declare void @free(ptr)
declare i32 @sched_yield()

; Runs a job on NumPy arrays, and gives 0, or why it stopped. The caller holds the GIL.
define i64 @launch(ptr %job, ptr %arrays, ptr %receiver) nounwind {
  %python = call ptr @PyEval_SaveThread()
  %stopped = call i64 @run_job(ptr %job, ptr %arrays, ptr %receiver)
  call void @PyEval_RestoreThread(ptr %python)
  ret i64 %stopped
}

define internal i64 @run_job(ptr %job, ptr %arrays, ptr %receiver) nounwind {
entry:
  %run = alloca [$run_bytes x i8], align 64
  %run.job = getelementptr i8, ptr %run, i64 $JOB
  %run.report = getelementptr i8, ptr %run, i64 $REPORT
  %run.stopped = getelementptr i8, ptr %run, i64 $STOPPED
  %run.receiver = getelementptr i8, ptr %run, i64 $RECEIVER
  %run.poll = getelementptr i8, ptr %run, i64 $POLL
  %run.buffers = getelementptr i8, ptr %run, i64 $BUFFERS
  store i64 0, ptr %run
  store ptr %job, ptr %run.job
  store ptr @report, ptr %run.report
  store ptr %receiver, ptr %run.receiver
  store ptr @poll, ptr %run.poll
  store i64 0, ptr %run.stopped
  call void @start_counting(ptr %run)
  %buffers = call i64 @word(ptr %job, i64 $buffers)
  br label %unwrap
unwrap:
  %i = phi i64 [0, %entry], [%i.next, %unwrap.one]
  %more = icmp ult i64 %i, %buffers
  br i1 %more, label %unwrap.one, label %choose
unwrap.one:
  %from = getelementptr ptr, ptr %arrays, i64 %i
  %array = load ptr, ptr %from, align 1
  %data = call i64 @word(ptr %array, i64 $array_data)
  %to = getelementptr i64, ptr %run.buffers, i64 %i
  store i64 %data, ptr %to
  %i.next = add i64 %i, 1
  br label %unwrap
choose:
  %workers = call i64 @word(ptr %job, i64 $workers)
  %several = icmp ne i64 %workers, 0
  br i1 %several, label %take, label %alone
take:
  %was = atomicrmw xchg ptr @taken, i64 1 acquire
  %ours = icmp eq i64 %was, 0
  br i1 %ours, label %post, label %alone
alone:
  call void @work(ptr %run)
  br label %finish
post:
  store atomic ptr %run, ptr @posted seq_cst, align 8
  atomicrmw add ptr @generation, i64 1 seq_cst
  %sleepers = load atomic i64, ptr @sleepers seq_cst, align 8
  %awake = icmp eq i64 %sleepers, 0
  br i1 %awake, label %share, label %wake
wake:
  call i32 @pthread_mutex_lock(ptr @mutex)
  call i32 @pthread_mutex_unlock(ptr @mutex)
  call i32 @pthread_cond_broadcast(ptr @wakeup)
  br label %share
share:
  call void @work(ptr %run)
  store atomic ptr null, ptr @posted seq_cst, align 8
  br label %join
join:
  %waits = phi i64 [0, %share], [%waits.next, %join.wait], [%waits.next, %join.poll]
  %inside = load atomic i64, ptr @inside seq_cst, align 8
  %left = icmp eq i64 %inside, 0
  br i1 %left, label %release, label %join.wait
join.wait:
  call void @relax(i64 %waits)
  %waits.next = add i64 %waits, 1
  %phase = urem i64 %waits.next, 256
  %due = icmp eq i64 %phase, 0
  br i1 %due, label %join.poll, label %join
join.poll:
  call i1 @poll(ptr %run)
  br label %join
release:
  store atomic i64 0, ptr @taken release, align 8
  br label %finish
finish:
  call void @join_extras(ptr %run)
  %stopped = load i64, ptr %run.stopped
  ret i64 %stopped
}

; Runs the jobs of a list that ends with null, until one stops. Each takes the next of the arrays.
define i64 @launch_all(ptr %jobs, ptr %arrays) nounwind {
entry:
  %python = call ptr @PyEval_SaveThread()
  br label %pick
pick:
  %at = phi ptr [%jobs, %entry], [%at.next, %go]
  %own = phi ptr [%arrays, %entry], [%own.next, %go]
  %job = load ptr, ptr %at, align 1
  %ended = icmp eq ptr %job, null
  br i1 %ended, label %done, label %go
go:
  %stopped = call i64 @run_job(ptr %job, ptr %own, ptr null)
  %buffers = call i64 @word(ptr %job, i64 $buffers)
  %own.next = getelementptr ptr, ptr %own, i64 %buffers
  %at.next = getelementptr ptr, ptr %at, i64 1
  %ran = icmp eq i64 %stopped, 0
  br i1 %ran, label %pick, label %done
done:
  %why = phi i64 [0, %pick], [%stopped, %go]
  call void @PyEval_RestoreThread(ptr %python)
  ret i64 %why
}

define ptr @worker(i64 %ordinal) nounwind {
entry:
  br label %idle
idle:
  %seen = phi i64 [0, %entry], [%now, %leave], [%seen, %pause], [%seen, %woken]
  %spins = phi i64 [0, %entry], [0, %leave], [%spins.next, %pause], [0, %woken]
  %now = load atomic i64, ptr @generation seq_cst, align 8
  %nothing = icmp eq i64 %now, %seen
  br i1 %nothing, label %pause, label %enter
pause:
  call void @relax(i64 %spins)
  %spins.next = add i64 %spins, 1
  %patient = icmp ult i64 %spins, $spins_before_sleep
  br i1 %patient, label %idle, label %lock
lock:
  call i32 @pthread_mutex_lock(ptr @mutex)
  atomicrmw add ptr @sleepers, i64 1 seq_cst
  %latest = load atomic i64, ptr @generation seq_cst, align 8
  %still = icmp eq i64 %latest, %seen
  br i1 %still, label %sleep, label %woken
sleep:
  call i32 @pthread_cond_wait(ptr @wakeup, ptr @mutex)
  br label %woken
woken:
  atomicrmw sub ptr @sleepers, i64 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr @mutex)
  br label %idle
enter:
  atomicrmw add ptr @inside, i64 1 seq_cst
  %run = load atomic ptr, ptr @posted seq_cst, align 8
  %late = icmp eq ptr %run, null
  br i1 %late, label %leave, label %offer
offer:
  %job.word = call i64 @word(ptr %run, i64 $JOB)
  %job = inttoptr i64 %job.word to ptr
  %workers = call i64 @word(ptr %job, i64 $workers)
  %needed = icmp ult i64 %ordinal, %workers
  br i1 %needed, label %help, label %leave
help:
  call void @work(ptr %run)
  br label %leave
leave:
  atomicrmw sub ptr @inside, i64 1 seq_cst
  br label %idle
}

; Claims chunks in ascending order until none is left, under the default floating-point state.
define internal void @work(ptr %run) nounwind {
entry:
  %job.word = call i64 @word(ptr %run, i64 $JOB)
  %job = inttoptr i64 %job.word to ptr
  %run.stopped = getelementptr i8, ptr %run, i64 $STOPPED
  %kernel.word = call i64 @word(ptr %job, i64 $entry)
  %kernel = inttoptr i64 %kernel.word to ptr
  %resumable = call i64 @word(ptr %job, i64 $is_resumable)
  %direct = icmp eq i64 %resumable, 0
  %chunk = call i64 @word(ptr %job, i64 $chunk)
  %in_row = call i64 @word(ptr %job, i64 $chunks_in_row)
  %chunks = call i64 @word(ptr %job, i64 $chunks)
  %width = call i64 @word(ptr %job, i64 $grid_size_x)
  %height = call i64 @word(ptr %job, i64 $grid_size_y)
  %bytes = call i64 @word(ptr %job, i64 $memory_bytes)
  %spins = alloca i64
  %callers = call i64 @swap_float_state(i64 $default_float_state)
  %memory = call ptr @reserve(i64 %bytes)
  %exhausted = icmp eq ptr %memory, null
  br i1 %exhausted, label %stop, label %claim
claim:
  ; Looking first means that every chunk before a faulty one runs.
  %stopped = load atomic i64, ptr %run.stopped acquire, align 8
  %id = atomicrmw add ptr %run, i64 1 acq_rel
  %exists = icmp ult i64 %id, %chunks
  %healthy = icmp eq i64 %stopped, 0
  %wanted = and i1 %exists, %healthy
  br i1 %wanted, label %place, label %finish
place:
  %row = udiv i64 %id, %in_row
  %column = urem i64 %id, %in_row
  %first.wide = mul i64 %column, %chunk
  %end = add i64 %first.wide, %chunk
  %last.wide = call i64 @llvm.umin.i64(i64 %end, i64 %width)
  %y.wide = urem i64 %row, %height
  %z.wide = udiv i64 %row, %height
  %first = trunc i64 %first.wide to i32
  %last = trunc i64 %last.wide to i32
  %y = trunc i64 %y.wide to i32
  %z = trunc i64 %z.wide to i32
  br i1 %direct, label %call, label %schedule
call:
  %called = call i1 %kernel(ptr %run, ptr %memory, i32 %first, i32 %last, i32 %y, i32 %z)
  br i1 %called, label %claim, label %stop
schedule:
  call void @begin_block(ptr %run, ptr %spins)
  %ran = call i1 @run_block(
      ptr %run, ptr %job, ptr %kernel, ptr %memory, ptr %spins, i32 %first, i32 %y, i32 %z)
  call void @end_block(ptr %run, ptr %spins)
  br i1 %ran, label %claim, label %stop
stop:
  %why = phi i64 [$out_of_memory, %entry], [1, %call], [1, %schedule]
  atomicrmw umax ptr %run.stopped, i64 %why release
  br label %finish
finish:
  call i64 @swap_float_state(i64 %callers)
  ret void
}

; This thread's memory, which is kept from launch to launch behind a header with its size.
define internal ptr @reserve(i64 %bytes) nounwind {
entry:
  %slot = alloca ptr
  %key = load i64, ptr @memory_key
  %held = call ptr @pthread_getspecific(i64 %key)
  %none = icmp eq ptr %held, null
  br i1 %none, label %grow, label %measure
measure:
  %size = load i64, ptr %held
  %fits = icmp ule i64 %bytes, %size
  br i1 %fits, label %give, label %grow
grow:
  %total = add i64 %bytes, $alignment
  %error = call i32 @posix_memalign(ptr %slot, i64 $alignment, i64 %total)
  %failed = icmp ne i32 %error, 0
  br i1 %failed, label %fail, label %keep
keep:
  %grown = load ptr, ptr %slot
  store i64 %bytes, ptr %grown
  %fuel = getelementptr i8, ptr %grown, i64 $fuel_place
  store i64 $fuel, ptr %fuel
  call i32 @pthread_setspecific(i64 %key, ptr %grown)
  call void @free(ptr %held)
  br label %give
give:
  %header = phi ptr [%held, %measure], [%grown, %keep]
  %memory = getelementptr i8, ptr %header, i64 $alignment
  ret ptr %memory
fail:
  ret ptr null
}

; Waits a moment, and now and then lets the thread that we wait for have this core.
define internal void @relax(i64 %waits) nounwind {
  %phase = urem i64 %waits, 64
  %due = icmp eq i64 %phase, 63
  br i1 %due, label %yield, label %pause
yield:
  call i32 @sched_yield()
  ret void
pause:
  $pause
  ret void
}

define internal i64 @word(ptr %record, i64 %offset) nounwind {
  %place = getelementptr i8, ptr %record, i64 %offset
  %word = load i64, ptr %place, align 1
  ret i64 %word
}

define internal i64 @swap_float_state(i64 %new) nounwind {
$swap_float_state
  ret i64 %old
}
"""

_X86 = {
    "pause": "call void @llvm.x86.sse2.pause()",
    "default_float_state": 0x1F80,
    "swap_float_state": """\
  %slot = alloca i64
  store i64 0, ptr %slot
  call void @llvm.x86.sse.stmxcsr(ptr %slot)
  %old = load i64, ptr %slot
  store i64 %new, ptr %slot
  call void @llvm.x86.sse.ldmxcsr(ptr %slot)""",
}
_ARM = {
    "pause": "call void @llvm.aarch64.isb(i32 15)",
    "default_float_state": 0,
    "swap_float_state": """\
  %old = call i64 @llvm.aarch64.get.fpcr()
  call void @llvm.aarch64.set.fpcr(i64 %new)""",
}


def pool_text(target: CpuTarget) -> str:
    text = f'target triple = "{target.triple}"\n{_POOL}{SCHEDULER}{STALLS}{SIGNALS}'
    return Template(text).substitute(
        {**JOB, **{field.name: field.value for field in Run}},
        **(_X86 if target.triple.startswith("x86_64") else _ARM),
        run_bytes=Run.BUFFERS + WORD * limits.KERNEL_PARAMETERS,
        # NumPy's C ABI puts an array's data pointer straight after the object's header.
        array_data=object.__basicsize__,
        alignment=MEMORY_ALIGNMENT,
        fuel=FUEL,
        fuel_place=MEMORY_ALIGNMENT + FUEL_OFFSET,
        state_bytes=STATE_BYTES,
        out_of_memory=OUT_OF_MEMORY,
        spins_before_sleep=_SPINS_BEFORE_SLEEP,
    )
