"""Starting and ending one-off tasks."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any

_log = logging.getLogger("mqdelay")


def spawn(work: Coroutine[Any, Any, None], name: str) -> asyncio.Task[None]:
    """Start a task whose failure is logged rather than lost."""
    task = asyncio.create_task(work, name=f"mqdelay {name}")
    task.add_done_callback(_log_failure)
    return task


async def cancel_and_wait(*tasks: asyncio.Task[Any] | None) -> None:
    started = [task for task in tasks if task]
    for task in started:
        task.cancel()
    await asyncio.gather(*started, return_exceptions=True)


def _log_failure(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and (error := task.exception()):
        _log.error("Task %r failed", task.get_name(), exc_info=error)
