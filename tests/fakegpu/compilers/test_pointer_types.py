"""An array must not contradict the type of a CUDA C pointer."""

import numpy as np
import pytest

import accy
import fakegpu
import oracle
from accy.host.extras import EXTRAS
from accy.ir import FORMATS, bf16, f16, f32, f64, i32
from accy.ptx_kernel import PtxKernel

pytestmark = pytest.mark.skipif(not EXTRAS["cuda"].installed(), reason="it needs the cuda extra")

TRAITS = "template <class T> struct Wide { typedef double type; };"


@pytest.mark.parametrize(
    ("source", "name", "formats"),
    [
        (
            "typedef float *P; __global__ void f(P a, const int *__restrict__ b) {}",
            None,
            [f32, i32],
        ),
        ('#define T double\nextern "C" __global__ void f(volatile T a[]) {}', None, [f64]),
        ('using R = float; extern "C" __global__ void f(const R (*a)[4]) {}', "f", [f32]),
        ("namespace n { __global__ void f(int *const a) {} }", None, [i32]),
        (
            TRAITS + "template <class T> __global__ void f(T *a, typename Wide<T>::type *b) {}",
            "f<float>",
            [f32, f64],
        ),
        (
            "template <class T> __global__ void f(T *a) {} template __global__ void f(double *);",
            None,
            [f64],
        ),
        ("__global__ void f(float *a) {} __global__ void f(double *a) {}", "_Z1fPd", [f64]),
        (
            "#include <cuda_bf16.h>\n__global__ void f(const half *a, nv_bfloat16 *b) {}",
            None,
            [f16, bf16],
        ),
        (
            "struct S {}; __global__ void f(S *a, void *b, char *c, float4 *d, int **e) {}",
            None,
            [None] * 5,
        ),
    ],
)
def test_the_compiler_says_what_each_pointer_points_to(source, name, formats):
    kernel = fakegpu.from_cuda(source, name)
    assert [(x.format, x.is_pointer) for x in kernel.params] == [(x, True) for x in formats]
    assert PtxKernel.parse(str(kernel)) == kernel


@pytest.mark.parametrize(
    ("type", "accepted"),
    [
        ("float", "f32"),
        ("int", "i32 u32"),
        ("size_t", "i64 u64"),
        ("bool", "i1 i8 u8"),
        ("unsigned short", "i16 u16 f16 bf16"),
        ("unsigned char", " ".join(FORMATS)),
    ],
)
def test_only_an_array_that_contradicts_the_type_is_refused(type, accepted):
    kernel, emu = fakegpu.from_cuda(f"__global__ void f({type} *x) {{}}"), accy.device("emu")
    for format in FORMATS.values():
        array, shape = np.zeros(4, format.dtype), {"grid": 1, "block": 1}
        for use in (
            lambda: emu.run(kernel, args=[array], **shape),  # noqa: B023
            lambda: oracle.Launch(kernel, args=[accy.spec(format, n=4)], **shape),  # noqa: B023
        ):
            if format.name in accepted.split():
                use()
            else:
                with pytest.raises(accy.AccyError, match=f"'x' of f: it is {format}, but must be"):
                    use()
