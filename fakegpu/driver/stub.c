/* All of the stand-in libcuda.so.1 that is not Python.

   Every entry point is a callback that fakegpu.driver.entries makes. This file finds the
   interpreter that it was loaded into, or starts one in a program that has none. It looks up
   Python's functions by name, so it needs no Python headers. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <execinfo.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include <wchar.h>

enum { SUCCESS = 0, DEINITIALIZED = 4, NOT_SUPPORTED = 801 };
enum { PER_THREAD_DEFAULT_STREAM = 2, COULD_NOT_RUN = 3 };

#define PYTHON(name, result, ...) ((result (*)(__VA_ARGS__))dlsym(RTLD_DEFAULT, #name))

static const char anchor;
static int (*python_is_running)(void);

/* Call entries.FUNCTION(the path of this library, name, version, is_per_thread). */
static void *ask(const char *function, const char *name, int version, int is_per_thread) {
    Dl_info library;
    dladdr(&anchor, &library);
    int state = PYTHON(PyGILState_Ensure, int, void)();
    void *module = PYTHON(PyImport_ImportModule, void *, const char *)("fakegpu.driver.entries");
    void *found = NULL;
    if (module)
        found = PYTHON(PyObject_CallMethod, void *, void *, const char *, const char *, ...)(
            module, function, "ysii", library.dli_fname, name, version, is_per_thread);
    if (!found) {
        PYTHON(PyErr_Print, void, void)();
        _exit(COULD_NOT_RUN);
    }
    void *address = PYTHON(PyLong_AsVoidPtr, void *, void *)(found);
    PYTHON(Py_DecRef, void, void *)(found);
    PYTHON(Py_DecRef, void, void *)(module);
    PYTHON(PyGILState_Release, void, int)(state);
    return address;
}

static void start_python(void) {
    if (!dlsym(RTLD_DEFAULT, "Py_IsInitialized")) {
        const char *library = getenv("ACCY_LIBPYTHON"), *program = getenv("ACCY_PYTHON");
        if (!library || !program || !dlopen(library, RTLD_NOW | RTLD_GLOBAL)) {
            fprintf(stderr,
                    "accy emulate: a compiled program needs Python's shared library (%s). "
                    "Install it, as with `apt install python3-dev`.\n",
                    library && program ? dlerror() : "ACCY_LIBPYTHON is not set");
            _exit(COULD_NOT_RUN);
        }
        /* The program's name tells Python which virtual environment it is in. */
        wchar_t *name = PYTHON(Py_DecodeLocale, wchar_t *, const char *, size_t *)(program, NULL);
        PYTHON(Py_SetProgramName, void, const wchar_t *)(name);
        /* Importing `signal` takes over Ctrl-C, which is the program's to handle. */
        struct sigaction interrupt;
        sigaction(SIGINT, NULL, &interrupt);
        PYTHON(Py_InitializeEx, void, int)(0);
        PYTHON(PyEval_SaveThread, void *, void)();
        ask("address", "cuInit", 0, 0);
        sigaction(SIGINT, &interrupt, NULL);
    }
    python_is_running = PYTHON(Py_IsInitialized, int, void);
}

static long too_late(void) { return DEINITIALIZED; }

static int has_python(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_python);
    return python_is_running();
}

/* The function behind an exported symbol, which `slot` remembers. */
void *accy_entry(void **slot, const char *symbol) {
    if (!has_python())
        return too_late;
    if (!*slot)
        *slot = ask("exported", symbol, 0, 0);
    return *slot;
}

int cuGetProcAddress_v2(const char *name, void **address, int version, unsigned long long flags,
                        int *status) {
    if (!has_python())
        return DEINITIALIZED;
    *address = ask("address", name, version, !!(flags & PER_THREAD_DEFAULT_STREAM));
    if (status)
        *status = SUCCESS;
    return SUCCESS;
}

/* The pages of host memory that queued work uses are protected; see host_watch.py. */

typedef int Watcher(void *address, void **frames, int count);
static Watcher *watcher;
static struct sigaction earlier;

static void on_fault(int signal, siginfo_t *info, void *context) {
    (void)context;
    int error = errno;
    void *frames[32];
    int count = backtrace(frames, 32);
    /* After this function and the signal's frame comes the access. It is made to look like the
       others, which are return addresses, and so lie just past their instructions. */
    frames[2] = (char *)frames[2] + 1;
    if (info->si_code != SEGV_ACCERR || !python_is_running() ||
        !watcher(info->si_addr, frames + 2, count - 2)) {
        sigaction(signal, &earlier, NULL); /* The access is tried again, and faults as usual. */
        if (info->si_code <= 0)
            raise(signal);
    }
    errno = error;
}

void accy_watch(Watcher *function) {
    struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | SA_NODEFER}, old;
    void *frame;
    backtrace(&frame, 1); /* Its first call loads a library, which a handler must not do. */
    has_python();
    watcher = function;
    sigaction(SIGSEGV, &action, &old);
    if (old.sa_sigaction != on_fault)
        earlier = old;
}

/* NVRTC asks for this undocumented table for its cache, and does without it. A static runtime
   cannot, and asks through cuGetProcAddress, where the refusal is reported. */
int cuGetExportTable(const void **table, const void *id) {
    (void)id;
    *table = NULL;
    return NOT_SUPPORTED;
}
