"""Starting and ending one-off tasks."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import Context
from typing import Any, TypeVar

_log = logging.getLogger("mqdelay")
T = TypeVar("T")


def start_task(work: Coroutine[Any, Any, T], name: str, context: Context | None = None) -> asyncio.Task[T]:
    """A task that begins only after this returns, even if the application has made the loop's tasks eager."""
    return asyncio.Task(work, loop=asyncio.get_running_loop(), name=name, context=context)


def spawn(work: Coroutine[Any, Any, None], name: str) -> asyncio.Task[None]:
    """Start a task whose failure is logged rather than lost."""
    task = start_task(work, f"mqdelay {name}")
    task.add_done_callback(_log_failure)
    return task


async def cancel_and_wait(*tasks: asyncio.Task[Any] | None) -> None:
    started = [task for task in tasks if task]
    for task in started:
        task.cancel()
    await asyncio.gather(*started, return_exceptions=True)


async def see_through(work: Awaitable[T], hurry: Callable[[], object] = lambda: None) -> T:
    """A cancellation only calls `hurry`, and is raised once the work ends. anyio cancels again and again."""
    running, cancellation = asyncio.ensure_future(work), None
    while not running.done():
        try:
            await asyncio.wait([running])
        except asyncio.CancelledError as error:
            cancellation = error
            hurry()
    result = running.result()
    if cancellation:
        raise cancellation
    return result


def excuse(future: asyncio.Future[Any]) -> None:
    """Let it fail unseen. Whoever waits for it may be gone by then, and asyncio would log the error."""
    future.add_done_callback(lambda done: done.cancelled() or done.exception())


def _log_failure(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and (error := task.exception()):
        _log.error("Task %r failed", task.get_name(), exc_info=error)
