"""Running named tasks on threads or an executor, and collecting their warnings and exceptions."""

import threading
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import CancelledError, Executor, as_completed
from contextlib import closing
from typing import Any, NamedTuple

from bayesirt.aliases import DaskClient, Label
from bayesirt.errors import ModelError, collect_warnings, format_labels, warn
from bayesirt.parallel import ThreadPool, check_cancellation, get_core_count, limit_cores
from bayesirt.progress import track_progress


class TaskResult(NamedTuple):
    """A task's return value or exception, and its warning messages."""

    value: Any = None
    error: BaseException | None = None
    warnings: tuple[str, ...] = ()


def run_tasks(
    tasks: Mapping[Any, Callable[[], Any]],
    executor: Executor | DaskClient | None,
    thread_count: int,
    description: str,
    progressbar: bool,
) -> Generator[tuple[Any, TaskResult]]:
    """Yield each task's name and result on completion. Closing the generator cancels the remaining tasks."""
    executor = executor.get_executor(pure=False) if hasattr(executor, "get_executor") else executor  # type: ignore[union-attr]
    if executor is not None and not isinstance(executor, Executor):
        raise ModelError(
            f"`executor` must be a concurrent.futures.Executor or a Dask client, not {executor!r}."
        )
    if executor is not None:
        completed = _run_on_executor(tasks, executor)
    elif min(thread_count, len(tasks)) > 1:
        completed = _run_on_threads(tasks, thread_count)
    else:
        completed = ((name, _run_task(task)) for name, task in tasks.items())
    with closing(completed):
        for _ in track_progress(range(len(tasks)), description, progressbar):
            yield next(completed)


def _run_task(task: Callable[[], Any]) -> TaskResult:
    check_cancellation()
    with collect_warnings() as messages:
        try:
            return TaskResult(task(), None, tuple(messages))
        except Exception as error:
            return TaskResult(None, error, tuple(messages))


def _run_task_on_one_core(task: Callable[[], Any]) -> TaskResult:
    """Run `task` with a core limit of 1, because an executor schedules one task per core."""
    with limit_cores(1):
        return _run_task(task)


def _run_on_executor(
    tasks: Mapping[Any, Callable[[], Any]], executor: Executor
) -> Generator[tuple[Any, TaskResult]]:
    futures = {}
    try:
        for name, task in tasks.items():
            try:
                futures[executor.submit(_run_task_on_one_core, task)] = name
            except Exception as error:
                yield name, TaskResult(error=error)
        for future in as_completed(futures):
            failure = CancelledError() if future.cancelled() else future.exception()
            yield futures.pop(future), future.result() if failure is None else TaskResult(error=failure)
    finally:
        for future in futures:
            future.cancel()


def _run_on_threads(
    tasks: Mapping[Any, Callable[[], Any]], thread_count: int
) -> Generator[tuple[Any, TaskResult]]:
    """Run tasks on threads, and yield each name and result on completion.

    Closing the generator does not wait for running tasks, which stop at their next `check_cancellation`. The
    threads are daemons, unlike ThreadPoolExecutor's, so that a compilation does not delay exit.
    """
    core_count, unfinished = get_core_count(), set(tasks)

    def get_core_share() -> int:
        # Nested thread pools on busy cores would only add contention for the GIL.
        return max(core_count // min(thread_count, len(unfinished)), 1)

    def run_on_core_share(name: Label) -> TaskResult:
        with limit_cores(get_core_share):
            result = _run_task(tasks[name])
        unfinished.remove(name)
        return result

    pool = ThreadPool(thread_count, cancellation := threading.Event())
    try:
        futures = {pool.submit(run_on_core_share, name): name for name in tasks}
        for future in as_completed(futures):
            yield futures.pop(future), future.result()
    finally:
        pool.shutdown(wait=False)
        cancellation.set()


def report_results(results: Mapping[Any, TaskResult]) -> tuple[dict[Any, Any], dict[Any, BaseException]]:
    """Emit the warnings and failures in `results`, and return the values and the exceptions by name."""
    for name, result in results.items():
        for message in result.warnings:
            warn(f"{name}: {message}")
    failures = {name: result.error for name, result in results.items() if result.error is not None}
    if failures:
        causes = " ".join(f"{name}: {type(error).__name__}: {error}" for name, error in failures.items())
        warn(f"The models {format_labels(failures)} failed and are omitted; see `.failures`. {causes}")
    return {name: result.value for name, result in results.items() if name not in failures}, failures
