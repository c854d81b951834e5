"""The scheduler of a resumable kernel's threads, as LLVM text for the pool's module.

Between passes over a block, it looks at each warp:

- Spinning threads go on. So do those at an `active_mask` that no thread stands before, and they
  are its mask: loops around one end in another, so the lowest site is the earliest in time.
- Failing that, the threads must all stand at one site, and go on if it is a warp barrier.

When no warp can go on, all the block's threads must be done, or stand at one barrier.
"""

from __future__ import annotations

from string import Template

from accy.backends.cpu.abi import MASKS_OFFSET, WAIT_BITS, Wait
from accy.ir import WARP

_SCHEDULER = """
define internal i1 @run_block(
    ptr %run, ptr %job, ptr %kernel, ptr %states, ptr %spins, i32 %x, i32 %y, i32 %z) nounwind {
entry:
  %threads = call i64 @word(ptr %job, i64 $threads)
  %run.stopped = getelementptr i8, ptr %run, i64 $STOPPED
  %last = add i32 %x, 1
  br label %release
release:
  %from = phi i32 [0, %entry], [%cleared, %agreed]
  call void @fill(ptr %states, i64 %threads, i32 %from)
  br label %pass
pass:
  %healthy = call i1 %kernel(ptr %run, ptr %states, i32 %x, i32 %last, i32 %y, i32 %z)
  %leader = load i32, ptr %states
  br i1 %healthy, label %warp, label %fail
warp:
  %base = phi i64 [0, %pass], [%base.next, %warp.next]
  %ready = phi i32 [0, %pass], [%ready.next, %warp.next]
  %apart = phi i1 [false, %pass], [%apart.next, %warp.next]
  %lanes = sub i64 %threads, %base
  %verdict = call i32 @release_warp(ptr %states, i64 %base, i64 %lanes)
  %split = icmp slt i32 %verdict, 0
  br i1 %split, label %diverge, label %warp.next
warp.next:
  %place = getelementptr i32, ptr %states, i64 %base
  %state = load i32, ptr %place
  %differs = icmp ne i32 %state, %leader
  %apart.next = or i1 %apart, %differs
  %ready.next = or i32 %ready, %verdict
  %base.next = add i64 %base, $WARP
  %more = icmp ult i64 %base.next, %threads
  br i1 %more, label %warp, label %decide
decide:
  switch i32 %ready.next, label %spinning [i32 0, label %settled  i32 2, label %pass]
spinning:
  call void @spin(ptr %run, ptr %job, ptr %spins)
  %stopped = load atomic i64, ptr %run.stopped monotonic, align 8
  %hopeful = icmp eq i64 %stopped, 0
  br i1 %hopeful, label %pass, label %fail
settled:
  br i1 %apart.next, label %diverge, label %agreed
agreed:
  %cleared = and i32 %leader, $site_mask
  %done = icmp eq i32 %leader, $DONE
  br i1 %done, label %succeed, label %release
diverge:
  %start = phi i64 [%base, %warp], [0, %settled]
  br label %search
search:
  %thread = phi i64 [%start, %diverge], [%thread.next, %search]
  %thread.next = add i64 %thread, 1
  %its.place = getelementptr i32, ptr %states, i64 %thread
  %its = load i32, ptr %its.place
  %gone = icmp eq i32 %its, $DONE
  br i1 %gone, label %search, label %report
report:
  %site = lshr i32 %its, $wait_bits
  %rank = trunc i64 %thread to i32
  call void @report(ptr %run, i32 %site, i32 %x, i32 %y, i32 %z, i32 %rank, ptr null)
  br label %fail
succeed:
  ret i1 true
fail:
  ret i1 false
}

; Gives -1 if the warp has diverged, 0 if it waits for the block, 1 if it only spins, and else 2.
define internal i32 @release_warp(ptr %states, i64 %base, i64 %lanes) nounwind {
entry:
  %place = getelementptr i32, ptr %states, i64 %base
  %exist = call $flags @llvm.get.active.lane.mask.v32i1.i64(i64 0, i64 %lanes)
  %loaded = load $words, ptr %place, align 4
  %state = select $flags %exist, $words %loaded, $words splat (i32 $DONE)
  %wait = and $words %state, splat (i32 $DONE)
  %free = icmp ule $words %wait, splat (i32 $CONVERGE)
  %any.free = call i1 @llvm.vector.reduce.or.v32i1($flags %free)
  br i1 %any.free, label %some, label %all
some:
  %sites = select $flags %free, $words %state, $words splat (i32 -1)
  %lowest = call i32 @llvm.vector.reduce.umin.v32i32($words %sites)
  %lowest.one = insertelement $words poison, i32 %lowest, i64 0
  %lowest.all = shufflevector $words %lowest.one, $words poison, $words zeroinitializer
  %earliest = icmp eq $words %state, %lowest.all
  %spins = icmp eq $words %wait, splat (i32 $SPIN)
  %chosen = or $flags %earliest, %spins
  %cleared = and $words %state, splat (i32 $site_mask)
  %next = select $flags %chosen, $words %cleared, $words %state
  store $words %next, ptr %place, align 4
  %warp = udiv i64 %base, $WARP
  %masks = getelementptr i8, ptr %states, i64 $masks_offset
  %mask.place = getelementptr i32, ptr %masks, i64 %warp
  %mask = bitcast $flags %earliest to i32
  store i32 %mask, ptr %mask.place
  %lowest.wait = and i32 %lowest, $DONE
  ret i32 %lowest.wait
all:
  %leader = shufflevector $words %state, $words poison, $words zeroinitializer
  %differs = icmp ne $words %state, %leader
  %strays = and $flags %differs, %exist
  %diverged = call i1 @llvm.vector.reduce.or.v32i1($flags %strays)
  br i1 %diverged, label %fail, label %together
together:
  %first.wait = extractelement $words %wait, i64 0
  %at.warp = icmp eq i32 %first.wait, $AT_WARP
  br i1 %at.warp, label %go, label %stay
go:
  %released = and $words %state, splat (i32 $site_mask)
  store $words %released, ptr %place, align 4
  ret i32 2
stay:
  ret i32 0
fail:
  ret i32 -1
}

define internal void @fill(ptr %states, i64 %threads, i32 %state) nounwind {
entry:
  %one = insertelement $words poison, i32 %state, i64 0
  %all = shufflevector $words %one, $words poison, $words zeroinitializer
  br label %warp
warp:
  %base = phi i64 [0, %entry], [%base.next, %warp]
  %place = getelementptr i32, ptr %states, i64 %base
  store $words %all, ptr %place, align 4
  %base.next = add i64 %base, $WARP
  %more = icmp ult i64 %base.next, %threads
  br i1 %more, label %warp, label %done
done:
  ret void
}
"""

SCHEDULER = Template(_SCHEDULER).safe_substitute(
    WARP=WARP,
    SPIN=Wait.SPIN.value,
    CONVERGE=Wait.CONVERGE.value,
    AT_WARP=Wait.WARP.value,
    DONE=Wait.DONE.value,
    wait_bits=WAIT_BITS,
    site_mask=-1 << WAIT_BITS,
    masks_offset=MASKS_OFFSET,
    words=f"<{WARP} x i32>",
    flags=f"<{WARP} x i1>",
)
