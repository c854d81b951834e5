"""The pool's calls into Python, as LLVM text for the pool's module.

Python runs signal handlers only on its main thread, and only when asked to. So that thread asks
from inside a running kernel, ten times a second. If a handler raises, as the one for Ctrl-C does,
the launch is marked as interrupted and every thread leaves it at its next poll. The exception stays
set, and ctypes raises it when the launch returns.
"""

from __future__ import annotations

import time
from string import Template

INTERRUPTED = 3
_NANOSECONDS_BETWEEN_CHECKS = 100_000_000

_SIGNALS = """
@main_thread = global i64 0
@last_check = internal global i64 0
@report_format = internal constant [7 x i8] c"IIIIIK\\00"

declare i64 @pthread_self()
declare i32 @clock_gettime(i32, ptr)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare i32 @PyErr_CheckSignals()
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare void @Py_DecRef(ptr)

; Gives whether the launch may go on.
define internal i1 @poll(ptr %run) nounwind {
entry:
  %time = alloca [2 x i64]
  %self = call i64 @pthread_self()
  %main = load i64, ptr @main_thread
  %is.main = icmp eq i64 %self, %main
  %was.live = call i1 @is_live(ptr %run)
  %may.check = and i1 %is.main, %was.live
  br i1 %may.check, label %look, label %done
look:
  call i32 @clock_gettime(i32 $clock, ptr %time)
  %seconds = call i64 @word(ptr %time, i64 0)
  %fraction = call i64 @word(ptr %time, i64 8)
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %fraction
  %last = load i64, ptr @last_check
  %elapsed = sub i64 %now, %last
  %due = icmp ugt i64 %elapsed, $interval
  br i1 %due, label %check, label %done
check:
  store i64 %now, ptr @last_check
  ; A handler may launch a kernel of its own, which must not be given this thread's memory.
  %key = load i64, ptr @memory_key
  %held = call ptr @pthread_getspecific(i64 %key)
  call i32 @pthread_setspecific(i64 %key, ptr null)
  %gil = call i32 @PyGILState_Ensure()
  %status = call i32 @PyErr_CheckSignals()
  call void @PyGILState_Release(i32 %gil)
  %borrowed = call ptr @pthread_getspecific(i64 %key)
  call void @free(ptr %borrowed)
  call i32 @pthread_setspecific(i64 %key, ptr %held)
  %raised = icmp ne i32 %status, 0
  br i1 %raised, label %interrupt, label %done
interrupt:
  call void @interrupt(ptr %run)
  br label %done
done:
  %live = call i1 @is_live(ptr %run)
  ret i1 %live
}

; A signal's handler can run inside the receiver. A ctypes callback would lose what it raises.
define internal void @report(
    ptr %run, i32 %site, i32 %x, i32 %y, i32 %z, i32 %thread, ptr %words) nounwind {
entry:
  %live = call i1 @is_live(ptr %run)
  br i1 %live, label %call, label %done
call:
  %receiver.word = call i64 @word(ptr %run, i64 $RECEIVER)
  %receiver = inttoptr i64 %receiver.word to ptr
  %gil = call i32 @PyGILState_Ensure()
  %result = call ptr (ptr, ptr, ...) @PyObject_CallFunction(
      ptr %receiver, ptr @report_format, i32 %site, i32 %x, i32 %y, i32 %z, i32 %thread, ptr %words)
  call void @Py_DecRef(ptr %result)
  call void @PyGILState_Release(i32 %gil)
  %raised = icmp eq ptr %result, null
  br i1 %raised, label %interrupt, label %done
interrupt:
  call void @interrupt(ptr %run)
  br label %done
done:
  ret void
}

define internal void @interrupt(ptr %run) nounwind {
  %place = getelementptr i8, ptr %run, i64 $STOPPED
  atomicrmw umax ptr %place, i64 $interrupted release
  ret void
}

define internal i1 @is_live(ptr %run) nounwind {
  %place = getelementptr i8, ptr %run, i64 $STOPPED
  %stopped = load atomic i64, ptr %place monotonic, align 8
  %live = icmp ne i64 %stopped, $interrupted
  ret i1 %live
}
"""

SIGNALS = Template(_SIGNALS).safe_substitute(
    clock=getattr(time, "CLOCK_MONOTONIC", 0),
    interval=_NANOSECONDS_BETWEEN_CHECKS,
    interrupted=INTERRUPTED,
)
