"""What a kernel itself says: failed assertions and printed lines."""

from accy import f32, u32
from accy import kernel as k
from tests.accy.sanitizer.support import fault, gid, line_of, run, tid


def test_a_failed_assertion_names_its_thread_and_leaves_the_device_usable(device):
    def body(out, x):
        k.assert_(gid() != 70, "not seventy")
        out[gid()] = 1

    error = fault(device, body, grid=2)
    assert error.kind == "assertion"
    for part in ("not seventy", "thread 6 of block 1", line_of(body, "assert_")):
        assert part in str(error)
    assert run(device, body)[0].all()


def test_print_writes_a_line_for_each_thread(device, capfd):
    def body(out, x):
        with k.when(tid() < 2):
            k.print("{}% is {} of {}", tid() - 1, tid().astype(f32) / 10, k.constant(u32, 2**31))

    run(device, body)
    lines = ["-1% is 0 of 2147483648", "0% is 0.100000001 of 2147483648"]
    assert capfd.readouterr().out.splitlines() == lines
