"""Whole CUDA C, cuda-python and Numba programs under `accy emulate`, each right and faulty."""

import re
import subprocess
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import fakegpu
import reports
from accy import AccyError
from fakegpu.compilers import nvcc
from tests.fakegpu.driver.support import needs_stand_in, python

pytestmark = [needs_stand_in, pytest.mark.extras]

PROGRAMS = Path(__file__).with_name("programs")
REVERSE = PROGRAMS / "reverse.cu"
# pip's runtime has no libcudart.so, which -cudart=shared looks for.
SHARED = "-cudart=none", "-l:libcudart.so.13"


@pytest.fixture
def emulate(tmp_path):
    def emulate(*command):
        return python("-m", "oracle", "emulate", "--out", tmp_path / "report", *command)

    return emulate


@pytest.fixture
def build(tmp_path):
    def build(source, *options):
        program = tmp_path / "a.out"
        command = [nvcc.find_nvcc("this test"), source, *options, "-o", program]
        subprocess.run(command, check=True)
        return program

    return build


def marked(path):
    """For each fault that a program has, the lines that end with its name."""
    lines = defaultdict(set)
    for number, line in enumerate(path.read_text().splitlines(), 1):
        if name := re.search(r"\S  (?://|#) (\w+)$", line):
            lines[name[1]].add(number)
    return sorted(map(sorted, lines.values()))


def reported(done, path):
    races = (line for line in done.stderr.splitlines() if "in a race" in line)
    return sorted(sorted({*map(int, re.findall(rf"{path.name}:(\d+)", x))}) for x in races)


def check_twins(emulate, program, source):
    right, faulty = emulate(program), emulate(program, "faulty")
    assert right.returncode == 0, right.stderr
    assert faulty.returncode == 1, faulty.stderr
    assert reported(faulty, source) == marked(source)
    return right.stdout, faulty.stderr


def test_a_cu_file_is_built_and_run(emulate):
    printed, report = check_twins(emulate, REVERSE, REVERSE)
    assert printed == "5\n"
    assert "reverse(out=<256 bytes>, numbers=<256 bytes>, waits=False)" in report


def test_an_executable_runs_even_if_it_names_the_real_runtimes_folder(emulate, build):
    real = Path(nvcc.find_nvcc("this test")).parents[1] / "lib"
    rpath = "-Xlinker", f"--disable-new-dtags,-rpath,{real}"
    program = build(REVERSE, *SHARED, "-lineinfo", *rpath)
    assert check_twins(emulate, program, REVERSE)[0] == "5\n"


@pytest.mark.parametrize("mode", ["speed", "none"])
def test_ptx_is_found_however_it_is_compressed(emulate, build, mode):
    done = emulate(build(REVERSE, *SHARED, f"-compress-mode={mode}"))
    assert (done.returncode, done.stdout) == (0, "5\n")
    assert "-lineinfo" in done.stderr


def test_python_may_load_a_library_that_uses_the_runtime(emulate, build, tmp_path):
    library = build(REVERSE, *SHARED, "-lineinfo", "-shared", "-Xcompiler=-fPIC")
    (script := tmp_path / "load.py").write_text(
        f"import ctypes, sys\nctypes.CDLL({str(library)!r}).main(len(sys.argv), None)"
    )
    assert check_twins(emulate, script, REVERSE)[0] == "5\n"


def test_the_per_thread_default_stream_is_a_stream_for_each_thread(emulate, build, tmp_path):
    (source := tmp_path / "threads.cu").write_text(
        """#include <thread>
        __global__ void set(int *x) { *x = 1; }
        int main() {
            int *x; cudaMalloc(&x, 4); set<<<1, 1>>>(x);
            std::thread([x] { set<<<1, 1>>>(x); }).join();
        }"""
    )
    for default, status in ("legacy", 0), ("per-thread", 1):
        done = emulate(build(source, *SHARED, f"-default-stream={default}"))
        assert done.returncode == status, done.stderr


def test_the_runtime_api_follows_its_reference(emulate):
    done = emulate(PROGRAMS / "runtime.cu", "the end")
    assert done.stdout == "from the host\nfrom the kernel\nthe end\n"
    assert done.returncode == 0, done.stderr


def test_a_suffix_in_capitals_is_cuda_too(emulate, tmp_path):
    (source := tmp_path / "MAIN.CU").write_text(
        "__global__ void idle() {}\nint main() { idle<<<1, 1>>>(); }"
    )
    done = emulate(source)
    assert (done.returncode, "1 launch ran" in done.stderr) == (0, True), done.stderr


def test_thrust_runs(emulate):
    done = emulate(PROGRAMS / "thrust.cu")
    assert (done.returncode, done.stdout) == (0, f"{sum(range(6000))} 100\n"), done.stderr


def test_each_missing_wait_is_a_race_between_its_two_lines(emulate, build, tmp_path):
    source = PROGRAMS / "ordering.cu"
    program = build(source, *SHARED, "-arch=compute_90", "-lineinfo", "-g")
    _, report = check_twins(emulate, program, source)
    for wait in "cudaStreamWaitEvent", "cudaStreamSynchronize", "griddepcontrol.wait":
        assert wait in report
    assert len(reports.read(tmp_path / "report").findings) == len(marked(source))
    replayed = python("-m", "oracle", "replay", next((tmp_path / "report" / "cases").iterdir()))
    assert (replayed.returncode, "whole program" in replayed.stdout) == (3, True)


def test_hoppers_own_code_is_built_by_default_and_preferred_in_a_fatbin(emulate, build, tmp_path):
    (source := tmp_path / "specific.cu").write_text(
        "__global__ void set(int *x) {\n#ifdef __CUDA_ARCH_FEAT_SM90_ALL\n"
        'asm volatile("wgmma.fence.sync.aligned;"); if (!threadIdx.x) *x = 0;\n#endif\n}\n'
        "int main() { int *x; cudaMallocManaged(&x, 4); *x = 7; set<<<1, 128>>>(x);\n"
        "cudaDeviceSynchronize(); return *x; }"
    )
    for program in source, build(source, *SHARED, "-arch=sm_90a"):
        done = emulate(program)
        assert done.returncode == 0, done.stderr
    assert "wgmma" in fakegpu.from_cuda(source, "set", target="sm_90a").text


def test_a_crash_is_still_a_crash_while_memory_is_watched(emulate, tmp_path):
    (source := tmp_path / "crash.cu").write_text(
        "__global__ void set(int *x) { *x = 1; }\n"
        "int main() { int *x; cudaMallocManaged(&x, 4); set<<<1, 1>>>(x); *(volatile int *)8 = 1; }"
    )
    done = emulate(source)
    assert (done.returncode, "Segmentation fault" in done.stderr) == (128 + 11, True)


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ([], "-cudart shared"),
        ([*SHARED, "-gencode=arch=compute_90,code=sm_90"], "nvcc -arch=sm_90"),
        ([*SHARED, "-arch=compute_100"], "needs sm_100"),
    ],
    ids=["static runtime", "no PTX", "later GPU"],
)
def test_an_executable_that_cannot_run_gets_its_remedy(emulate, build, options, remedy):
    done = emulate(build(REVERSE, *options))
    assert (done.returncode, remedy in done.stderr) == (3, True), done.stderr


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("cudaGraph_t graph; cudaGraphCreate(&graph, 0);", "does not have cudaGraphCreate"),
        (
            "int *x; cudaMallocHost(&x, 4); spin<<<1, 1>>>(x); *x = 1;",
            "waiting for the host",
        ),
        ("nothing<<<1, 2048>>>();", "a GPU would refuse its launch"),
        ("\n#include <cudnn_missing.h>\n", "uses cudnn"),
    ],
    ids=["missing call", "waits for the host", "refused launch", "library"],
)
def test_what_could_not_run_is_no_pass_though_the_program_goes_on(emulate, tmp_path, body, words):
    (source := tmp_path / "main.cu").write_text(
        "__global__ void spin(volatile int *x) { while (!*x) {} }\n"
        f"__global__ void nothing() {{}}\nint main() {{ nothing<<<1, 1>>>(); {body} }}"
    )
    done = emulate(source)
    assert (done.returncode, words in done.stderr) == (3, True), done.stderr


def test_with_no_nvcc_it_says_how_to_get_one(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda program: None)
    with pytest.raises(AccyError, match=r"needs nvcc: run `pip install '\.\[nvcc\]'`"):
        fakegpu.from_cuda(REVERSE, "reverse<float>")


def test_from_cuda_takes_a_file_with_host_code():
    kernel = fakegpu.from_cuda(REVERSE, "reverse<double>")
    assert [(x.name, str(x.format)) for x in kernel.params[:2]] == [
        ("out", "f64"),
        ("numbers", "f64"),
    ]
    with pytest.raises(AccyError, match=r"reverse\.cu:9, in a race"):
        fakegpu.EmulatedDevice().run(kernel, grid=1, block=64, args=[*np.ones((2, 64)), 0])


def test_cuda_python_has_lines_and_names_with_no_option(emulate):
    program = PROGRAMS / "cuda_python.py"
    right, faulty = emulate(program), emulate(program, "faulty")
    assert (right.returncode, right.stdout) == (0, "[0 1 2 3]\n"), right.stderr
    assert faulty.returncode == 1
    assert "writes numbers[4] at count.cu:3, out of bounds" in faulty.stderr


def test_numba_cuda_runs(emulate):
    program = PROGRAMS / "numba_kernels.py"
    printed, report = check_twins(emulate, program, program)
    assert printed == "96 4950.0\n"
    assert "reads values[0]" in report


def test_triton_kernels_are_ordered_by_pytorchs_streams(emulate):
    program = PROGRAMS / "torch_streams.py"
    check_twins(emulate, program, program)
