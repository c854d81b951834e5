"""A child that is forked while other threads use accy can use it too."""

from tests.accy.backends.cpu.support import run_script

FORKING = """
    import signal, sys, threading, time, warnings
    warnings.simplefilter("ignore", DeprecationWarning)

    def call(number, device="cpu"):
        program = accy.trace(lambda x: x + number, accy.spec(accy.f32, n=5))
        assert accy.compile(program, device)(np.zeros(5, np.float32))[0] == number

    def fork(work):
        if not (pid := os.fork()):
            signal.alarm(60)
            work()
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0

    def beside(work, entered):
        thread = threading.Thread(target=work)
        thread.start()
        entered.wait()
        return thread

    # Another thread is half way through the first import of the device.
    class Slow:
        def find_spec(self, name, path, target=None):
            if name == "accy.backends.cpu.toolchain":
                import importlib.machinery
                spec = importlib.machinery.PathFinder.find_spec(name, path)
                load = spec.loader.exec_module
                spec.loader.exec_module = lambda m: (entered.set(), time.sleep(0.3), load(m))
                return spec

    sys.meta_path.insert(0, Slow())
    entered = threading.Event()
    thread = beside(lambda: call(1), entered)
    assert thread.is_alive()
    fork(lambda: call(2))
    thread.join()

    # It holds llvmlite's lock, as it does while it unloads a kernel.
    from llvmlite.binding import ffi

    def hold():
        with ffi.lib._lock:
            entered.set()
            time.sleep(0.3)

    entered = threading.Event()
    thread = beside(hold, entered)
    fork(lambda: call(3))
    thread.join()

    # It is inside an executable's first call, and stays there until the child has ended.
    entered, ended, slow = threading.Event(), threading.Event(), accy.device("interp")
    load = slow.load
    slow.load = lambda code: (entered.set(), ended.wait(), load(code))[-1]
    thread = beside(lambda: call(4, slow), entered)
    fork(lambda: (call(5), call(6, "interp")))
    ended.set()
    thread.join()

    # It compiles one program after another.
    def churn():
        for number in range(100, 10**6):
            entered.set()
            call(number)
            if ended.is_set():
                return

    entered, ended = threading.Event(), threading.Event()
    thread = beside(churn, entered)
    for number in range(7, 12):
        time.sleep(0.02)
        fork(lambda: call(number))
    ended.set()
    print("forked")
"""


def test_a_child_compiles_whatever_another_thread_was_doing():
    assert "forked" in run_script(FORKING)
