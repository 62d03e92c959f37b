"""Thread pools, core limits, cancellation, and the restriction of BLAS to one thread."""

import ctypes
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import ExitStack, contextmanager, suppress
from contextvars import Context, ContextVar
from functools import cache, lru_cache, partial
from typing import Any

from threadpoolctl import ThreadpoolController

_get_controller = cache(ThreadpoolController)
_lock, _blas_limits, _user_count = threading.Lock(), ExitStack(), 0
_core_limit: ContextVar[int | Callable[[], int] | None] = ContextVar("core_limit", default=None)
_cancellation_events: ContextVar[tuple[threading.Event, ...]] = ContextVar("cancellation_events", default=())
_ACCELERATE_PATH = "/System/Library/Frameworks/Accelerate.framework/Accelerate"
_ACCELERATE_SINGLE_THREADED = 1
# In seconds.
_IDLE_TIMEOUT = 0.5


class TaskCancelled(KeyboardInterrupt):
    """Ctrl-C, forwarded to a worker thread. Python delivers the signal to the main thread only."""


def check_cancellation() -> None:
    """Raise `TaskCancelled` if this thread's task was cancelled. Long loops call it in each iteration."""
    for event in _cancellation_events.get():
        if event.is_set():
            raise TaskCancelled


def get_core_count() -> int:
    """Return the number of cores that the current task may use."""
    limit = _core_limit.get()
    return limit() if callable(limit) else limit or os.process_cpu_count() or 1


@contextmanager
def limit_cores(core_count: int | Callable[[], int]) -> Iterator[None]:
    """Set `get_core_count` for this thread and for the thread pools that it starts.

    A function gives a limit that changes over time.
    """
    with _core_limit.set(core_count):
        yield


def map_parallel[T, R](function: Callable[[T], R], inputs: Sequence[T] | Any) -> list[R]:
    """Map `function` over `inputs` in parallel. This is faster only if `function` releases the GIL."""
    if len(inputs) < 2:
        return [_call_unless_cancelled(function, value) for value in inputs]
    return list(map_parallel_lazily(function, inputs))


def map_parallel_lazily[T, R](
    function: Callable[[T], R], inputs: Iterable[T], buffer_size: int | None = None
) -> Iterator[R]:
    """As `map_parallel`, lazily. This thread generates at most `buffer_size` pending inputs."""
    if get_core_count() < 2:
        yield from map(partial(_call_unless_cancelled, function), inputs)
        return
    with ThreadPool(get_core_count()) as pool:
        yield from pool.map(partial(_call_unless_cancelled, function), inputs, buffersize=buffer_size)


class _ThreadCache:
    """Daemon threads that wait briefly for another job: a new one takes milliseconds to get its own core."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._idle_threads = threading.Semaphore(0)

    def start_job(self, job: Callable[[], None]) -> None:
        """Run `job` in an empty context, without waiting for other jobs. It must not raise."""
        if not self._idle_threads.acquire(blocking=False):
            threading.Thread(target=self._run_jobs, name="bayesirt", daemon=True).start()
        self._jobs.put(job)

    def _run_jobs(self) -> None:
        while True:
            try:
                Context().run(self._jobs.get(timeout=_IDLE_TIMEOUT))
                self._idle_threads.release()
            except queue.Empty:
                if self._idle_threads.acquire(blocking=False):
                    return


# A forked process has none of its parent's threads.
_get_thread_cache = lru_cache(maxsize=1)(lambda _process_id: _ThreadCache())


class ThreadPool(Executor):
    """Up to `thread_count` threads, with the creator's core limit and cancellation events, plus `events`."""

    def __init__(self, thread_count: int, *events: threading.Event) -> None:
        self._thread_count, self._core_count = thread_count, get_core_count()
        self._events = *_cancellation_events.get(), *events
        self._tasks: queue.Queue[tuple[Future, Callable[[], Any]]] = queue.Queue()

    def submit[R](self, function: Callable[..., R], /, *args: Any, **kwargs: Any) -> Future[R]:
        future: Future[R] = Future()
        self._tasks.put((future, partial(function, *args, **kwargs)))
        if self._thread_count:
            self._thread_count -= 1
            _get_thread_cache(os.getpid()).start_job(self._run_tasks)
        return future

    def shutdown(self, wait: bool = True, **_options: bool) -> None:
        """Discard the pending tasks. With `wait`, wait for the running ones."""
        self._tasks.shutdown(immediate=True)
        if wait:
            self._tasks.join()

    def _run_tasks(self) -> None:
        _core_limit.set(self._core_count)
        _cancellation_events.set(self._events)
        _set_accelerate_threading(_ACCELERATE_SINGLE_THREADED)
        with suppress(queue.ShutDown):
            while True:
                _complete_future(*self._tasks.get())
                self._tasks.task_done()


def _complete_future(future: Future, task: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(task())
        except BaseException as error:
            future.set_exception(error)


def _call_unless_cancelled[T, R](function: Callable[[T], R], value: T) -> R:
    check_cancellation()
    return function(value)


@cache
def _load_accelerate() -> Any:
    return ctypes.CDLL(_ACCELERATE_PATH) if sys.platform == "darwin" else None


def _set_accelerate_threading(mode: int) -> int:
    """Set this thread's mode in Apple's BLAS, which threadpoolctl does not control; return the previous mode.

    Before macOS 15, and on other systems, this does nothing.
    """
    if not hasattr(accelerate := _load_accelerate(), "BLASSetThreading"):
        return mode
    previous_mode = accelerate.BLASGetThreading()
    accelerate.BLASSetThreading(mode)
    return previous_mode


def map_chunks[R](function: Callable[[slice], R], length: int, max_chunk_size: int) -> list[R]:
    """Apply `map_parallel` to equal slices of ``range(length)``, which are independent of the core count."""
    chunk_size = -(-length // -(-length // max_chunk_size)) if length else 1
    return map_parallel(
        function, [slice(start, start + chunk_size) for start in range(0, max(length, 1), chunk_size)]
    )


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, which also makes results independent of the core count.

    Parallel chains and fits use the cores better than BLAS does on small matrices. The limit is process-wide,
    so it applies until the last thread exits this context.
    """
    global _user_count
    accelerate_mode = _set_accelerate_threading(_ACCELERATE_SINGLE_THREADED)
    with _lock:
        if not _user_count:
            _blas_limits.enter_context(_get_controller().limit(limits=1))
        _user_count += 1
    try:
        yield
    except SystemError as error:
        # Every long computation runs in this context. numba wraps a KeyboardInterrupt in SystemError if it
        # arrives while a tuple is being returned.
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        raise
    finally:
        _set_accelerate_threading(accelerate_mode)
        with _lock:
            _user_count -= 1
            if not _user_count:
                _blas_limits.close()
