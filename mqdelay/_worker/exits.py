"""Keeping `sys.exit` in a handler's task from ending the process.

asyncio lets a task's `SystemExit` stop the whole loop, before anyone who awaits the task can see it.
"""

import asyncio
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

in_handler = ContextVar("in_handler", default=False)


@contextmanager
def containing_exits() -> Iterator[None]:
    """Meanwhile, a task that a handler starts on this loop raises `RuntimeError` in place of exiting.

    It leaves the loop's task factory alone: that is the application's, and anyio inspects it.
    """
    loop: Any = asyncio.get_running_loop()
    loops_own = loop.create_task

    def create_task(coro: Any, **options: Any) -> Any:
        if not (in_handler.get() and asyncio.iscoroutine(coro)):
            return loops_own(coro, **options)
        task = loops_own(_contain(coro), **options)
        task.add_done_callback(lambda _: coro.close())  # If it is cancelled before it starts.
        return task

    loop.create_task = create_task
    try:
        yield
    finally:
        if loop.create_task is create_task:
            loop.create_task = loops_own


async def _contain(work: Coroutine[Any, Any, Any]) -> Any:
    try:
        return await work
    except SystemExit as error:
        raise RuntimeError(f"a task of the handler called sys.exit({error.code!r})") from error
