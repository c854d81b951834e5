/* All of the stand-in libcuda.so.1 that is not Python.

   NVIDIA's bindings look up every entry point through this one function. It finds the interpreter
   that it was loaded into, and has fakegpu.driver.entries answer. So it needs no Python headers,
   and a child process needs only to find this library. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 801, SYMBOL_NOT_FOUND = 1 };

#define PYTHON(name, result, ...) ((result (*)(__VA_ARGS__))dlsym(RTLD_DEFAULT, #name))

static const char anchor;

int cuGetProcAddress_v2(const char *name, void **address, int version, unsigned long long flags,
                        int *status) {
    (void)flags;
    *address = NULL;
    Dl_info library;
    if (!dlsym(RTLD_DEFAULT, "PyGILState_Ensure") || !dladdr(&anchor, &library)) {
        fputs("accy emulate: the stand-in driver serves only Python programs\n", stderr);
        return NOT_SUPPORTED;
    }
    int state = PYTHON(PyGILState_Ensure, int, void)();
    void *module = PYTHON(PyImport_ImportModule, void *, const char *)("fakegpu.driver.entries");
    void *found = NULL;
    if (module)
        found = PYTHON(PyObject_CallMethod, void *, void *, const char *, const char *, ...)(
            module, "address", "ysi", library.dli_fname, name, version);
    if (found)
        *address = PYTHON(PyLong_AsVoidPtr, void *, void *)(found);
    else
        PYTHON(PyErr_Print, void, void)();
    PYTHON(Py_DecRef, void, void *)(found);
    PYTHON(Py_DecRef, void, void *)(module);
    PYTHON(PyGILState_Release, void, int)(state);
    if (status)
        *status = *address ? SUCCESS : SYMBOL_NOT_FOUND;
    return found ? SUCCESS : NOT_SUPPORTED;
}
