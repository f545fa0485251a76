"""Telling a handler's `on_dead=` of a message, before it is stored as a dead letter."""

import asyncio
import inspect
import logging
from contextlib import closing, suppress
from typing import Any

from mqdelay._client.client import Client, session_of
from mqdelay._model.log_fields import message_fields
from mqdelay._worker.calls import ThreadCalls
from mqdelay._worker.exits import in_handler
from mqdelay._worker.functions import is_async
from mqdelay._worker.handler import Handler, OnDead
from mqdelay._worker.job import Job
from mqdelay._worker.message import client_for, to_message
from mqdelay._worker.quarantine import FATAL_INTERRUPTIONS

_log = logging.getLogger("mqdelay")

# From `FATAL_INTERRUPTIONS` on the handler does not run, so further crashes point to `on_dead` itself.
_GIVE_UP_INTERRUPTIONS = FATAL_INTERRUPTIONS + 2


async def call_on_dead(handler: Handler, client: Client, job: Job, error: BaseException) -> None:
    """Whatever the function does, this returns within the client's timeout."""
    if handler.on_dead is None:
        return
    envelope, timeout = job.delivery.envelope, session_of(client).timeout

    def report(trouble: str, cause: BaseException | None = None) -> None:
        template = f"{handler} on_dead {trouble} for message %r, which still goes to dead letters"
        _log.error(template, envelope.id, exc_info=cause, extra=message_fields(handler.group, envelope))

    if job.interruptions >= _GIVE_UP_INTERRUPTIONS:
        report("seems to kill the process, and is skipped")
        return
    # A task of its own can be left behind if it ignores its cancellation.
    task = asyncio.create_task(
        _call(handler.on_dead, handler, client, job, error), name=f"mqdelay {handler} on_dead"
    )
    try:
        if not (await asyncio.wait([task], timeout=timeout))[0]:
            report(f"did not end within {timeout:g}s")
        elif failure := task.result():
            report("failed", failure)
    finally:
        task.cancel()


async def _call(
    function: OnDead[Any], handler: Handler, client: Client, job: Job, error: BaseException
) -> BaseException | None:
    """Returns what it raised, since a task's `SystemExit` would stop the loop."""
    in_handler.set(True)
    envelope = job.delivery.envelope
    body: Any = envelope.body
    try:
        with suppress(Exception):  # The topic's type may have validators of the user's.
            body = handler.topic.decode(envelope.body)
        message = to_message(envelope, body, client_for(client, is_async(function)))
        if is_async(function):
            result = function(message, error)
        else:
            # A thread cannot be stopped, so one that hangs must not be one of the handler's.
            thread = session_of(client).new_executor(1, f"mqdelay {handler} on_dead")
            with closing(ThreadCalls(thread)) as calls:
                result = await calls.call(job, function, message, error)
        if inspect.isawaitable(result):
            await result
    except KeyboardInterrupt:
        raise
    except BaseException as failure:
        return failure
    return None
