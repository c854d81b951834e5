"""Extra threads for blocks that wait on blocks not yet begun, as LLVM text for the pool's module.

A GPU runs many more blocks at once than a CPU has cores, and kernels count on it. A block has
*stalled* once it has spun for a while. When no block under way is `MOVING` and some are still
unclaimed, one more thread joins the launch; `EXTRAS` counts those that have not left it.
"""

from __future__ import annotations

from string import Template

_SPINS_BEFORE_STALL = 1024
_MOST_EXTRAS = 256

_STALLS = """
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_detach(i64)

define internal void @start_counting(ptr %run) nounwind {
  %moving = getelementptr i8, ptr %run, i64 $MOVING
  %extras = getelementptr i8, ptr %run, i64 $EXTRAS
  store i64 0, ptr %moving
  store i64 0, ptr %extras
  ret void
}

define internal void @begin_block(ptr %run, ptr %spins) nounwind {
  %moving = getelementptr i8, ptr %run, i64 $MOVING
  atomicrmw add ptr %moving, i64 1 monotonic
  store i64 0, ptr %spins
  ret void
}

define internal void @end_block(ptr %run, ptr %spins) nounwind {
  %moving = getelementptr i8, ptr %run, i64 $MOVING
  %count = load i64, ptr %spins
  %counted = icmp ult i64 %count, $patience
  %share = zext i1 %counted to i64
  atomicrmw sub ptr %moving, i64 %share monotonic
  ret void
}

; Called after each pass over a block in which some thread spun.
define internal void @spin(ptr %run, ptr %job, ptr %spins) nounwind {
entry:
  %handle = alloca i64
  %moving = getelementptr i8, ptr %run, i64 $MOVING
  %extras = getelementptr i8, ptr %run, i64 $EXTRAS
  %before = load i64, ptr %spins
  %count = add i64 %before, 1
  store i64 %count, ptr %spins
  call void @relax(i64 %count)
  %stalls = icmp eq i64 %count, $patience
  br i1 %stalls, label %stall, label %done
stall:
  %were = atomicrmw sub ptr %moving, i64 1 monotonic
  %claimed = load atomic i64, ptr %run monotonic, align 8
  %chunks = call i64 @word(ptr %job, i64 $chunks)
  %started = load atomic i64, ptr %extras monotonic, align 8
  %last = icmp eq i64 %were, 1
  %waiting = icmp ult i64 %claimed, %chunks
  %room = icmp ult i64 %started, $most_extras
  %stuck = and i1 %last, %waiting
  %wanted = and i1 %stuck, %room
  br i1 %wanted, label %start, label %done
start:
  atomicrmw add ptr %extras, i64 1 monotonic
  %error = call i32 @pthread_create(ptr %handle, ptr null, ptr @extra, ptr %run)
  %failed = icmp ne i32 %error, 0
  br i1 %failed, label %undo, label %detach
undo:
  atomicrmw sub ptr %extras, i64 1 monotonic
  br label %done
detach:
  %thread = load i64, ptr %handle
  call i32 @pthread_detach(i64 %thread)
  br label %done
done:
  ret void
}

define internal ptr @extra(ptr %run) nounwind {
  %extras = getelementptr i8, ptr %run, i64 $EXTRAS
  call void @work(ptr %run)
  atomicrmw sub ptr %extras, i64 1 release
  ret ptr null
}

define internal void @join_extras(ptr %run) nounwind {
entry:
  %extras = getelementptr i8, ptr %run, i64 $EXTRAS
  br label %look
look:
  %left = load atomic i64, ptr %extras acquire, align 8
  %gone = icmp eq i64 %left, 0
  br i1 %gone, label %done, label %wait
wait:
  call i32 @sched_yield()
  call i1 @poll(ptr %run)
  br label %look
done:
  ret void
}
"""

STALLS = Template(_STALLS).safe_substitute(patience=_SPINS_BEFORE_STALL, most_extras=_MOST_EXTRAS)
