"""Entry points: primary contexts, created ones, and each thread's stack of them."""

from __future__ import annotations

from cuda.bindings.driver import CUctx_flags, CUlimit

from fakegpu.driver.calls import demand, entry, write
from fakegpu.driver.state import CudaContext, Driver

_LIMITS = {
    int(CUlimit.CU_LIMIT_STACK_SIZE): 1024,
    int(CUlimit.CU_LIMIT_PRINTF_FIFO_SIZE): 1 << 20,
    int(CUlimit.CU_LIMIT_MALLOC_HEAP_SIZE): 8 << 20,
    int(CUlimit.CU_LIMIT_MAX_L2_FETCH_GRANULARITY): 64,
    int(CUlimit.CU_LIMIT_PERSISTING_L2_CACHE_SIZE): 0,
}


def _checked(flags: int) -> int:
    demand(not flags & ~CUctx_flags.CU_CTX_FLAGS_MASK)
    return flags


def _primary(driver: Driver, gpu: int) -> CudaContext:
    return driver.primaries[driver.gpu(gpu)]


def _known(driver: Driver, handle: int) -> CudaContext:
    """A primary context keeps its handle when it is reset."""
    context = driver.contexts.get(handle)
    demand(context and (context.is_alive or context in driver.primaries), "INVALID_CONTEXT")
    return driver.contexts[handle]


@entry("cuDevicePrimaryCtxRetain", "p", "i")
def _retain(driver: Driver, gpu: int) -> int:
    context = _primary(driver, gpu)
    context.retained += 1
    context.is_alive = True
    return context.handle


@entry("cuDevicePrimaryCtxRelease", "", "i")
def _release(driver: Driver, gpu: int) -> None:
    context = _primary(driver, gpu)
    demand(context.retained, "INVALID_CONTEXT")
    context.retained -= 1
    if not context.retained:
        context.is_runtimes = False
        driver.destroy(context)


@entry("cuDevicePrimaryCtxReset", "", "i")
def _reset(driver: Driver, gpu: int) -> None:
    driver.destroy(_primary(driver, gpu))


@entry("cuDevicePrimaryCtxSetFlags", "", "iu")
def _set_flags(driver: Driver, gpu: int, flags: int) -> None:
    _primary(driver, gpu).flags = _checked(flags)


@entry("cuDevicePrimaryCtxGetState", "", "ipp")
def _state(driver: Driver, gpu: int, flags: int, is_active: int) -> None:
    context = _primary(driver, gpu)
    write(flags, context.flags, "u")
    write(is_active, context.is_alive, "i")


@entry("cuCtxCreate", "p", "ui")
def _create(driver: Driver, flags: int, gpu: int) -> int:
    context = CudaContext(driver.gpu(gpu), _checked(flags))
    driver.contexts[context.handle] = context
    driver.stack.append(context)
    return context.handle


@entry("cuCtxCreate", "p", "piui", since=11_040)
def _create_with_affinity(driver: Driver, affinities: int, count: int, flags: int, gpu: int) -> int:
    demand(not count, "UNSUPPORTED_EXEC_AFFINITY")
    return _create(driver, flags, gpu)


@entry("cuCtxCreate", "p", "pui", since=12_050)
def _create_with_parameters(driver: Driver, parameters: int, flags: int, gpu: int) -> int:
    return _create(driver, flags, gpu)


@entry("cuCtxDestroy", "", "p")
def _destroy(driver: Driver, handle: int) -> None:
    demand(handle)
    context = driver.context(handle)
    demand(context not in driver.primaries, "INVALID_CONTEXT")
    driver.destroy(context)
    if driver.stack[-1:] == [context]:
        driver.stack.pop()


@entry("cuCtxPushCurrent", "", "p")
def _push(driver: Driver, handle: int) -> None:
    demand(handle)
    driver.stack.append(_known(driver, handle))


@entry("cuCtxPopCurrent", "", "p")
def _pop(driver: Driver, to: int) -> None:
    demand(driver.stack, "INVALID_CONTEXT")
    write(to, driver.stack.pop().handle)


@entry("cuCtxSetCurrent", "", "p")
def _set_current(driver: Driver, handle: int) -> None:
    driver.stack[-1:] = [_known(driver, handle)] if handle else []


@entry("cuCtxGetCurrent", "p")
def _get_current(driver: Driver) -> int:
    return driver.stack[-1].handle if driver.stack else 0


@entry("cuCtxGetDevice", "i")
@entry("cuCtxGetDevice", "i", "p", since=13_000)
def _device(driver: Driver, handle: int = 0) -> int:
    return driver.context(handle).gpu


@entry("cuCtxGetFlags", "u")
def _flags(driver: Driver) -> int:
    return driver.context().flags


@entry("cuCtxGetApiVersion", "", "pp")
def _api_version(driver: Driver, handle: int, to: int) -> None:
    driver.context(handle)
    write(to, 3020, "u")


@entry("cuCtxSynchronize")
@entry("cuCtxSynchronize", "", "p", since=13_000)
def _synchronize(driver: Driver, handle: int = 0) -> None:
    driver.finish_all(driver.context(handle))


@entry("cuCtxGetLimit", "p", "i")
def _get_limit(driver: Driver, limit: int) -> int:
    demand(limit in _LIMITS, "UNSUPPORTED_LIMIT")
    return driver.current().limits.get(limit, _LIMITS[limit])


@entry("cuCtxSetLimit", "", "ip")
def _set_limit(driver: Driver, limit: int, value: int) -> None:
    demand(limit in _LIMITS, "UNSUPPORTED_LIMIT")
    driver.current().limits[limit] = value


@entry("cuCtxGetId", "", "pp")
def _id(driver: Driver, handle: int, to: int) -> None:
    write(to, driver.context(handle).handle)


@entry("cuCtxSetCacheConfig", "", "i")
@entry("cuCtxResetPersistingL2Cache")
@entry("cuProfilerStart")
@entry("cuProfilerStop")
def _hint(driver: Driver, *ignored: int) -> None:
    driver.current()
