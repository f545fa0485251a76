"""One handler, and one attempt at one message with it."""

import asyncio
import contextvars
import inspect
import logging
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, cast

from mqdelay._blocking import ClientOnAThread
from mqdelay._client import Client
from mqdelay._clock import to_datetime
from mqdelay._durations import format_ms
from mqdelay._errors import InvalidArgument, MqdelayError, Unavailable, Unsupported
from mqdelay._message import Message
from mqdelay._quarantine import FATAL_INTERRUPTIONS
from mqdelay._retries import Reject, Retry, Snooze, describe, successor_after
from mqdelay._topic import Topic
from mqdelay.backends.seam import Delivery, Envelope, KeyUnverifiable
from mqdelay.hooks import Hook, Outcome, Run, _observed

_log = logging.getLogger("mqdelay")

_LONGEST_WAIT_IN_WORKER_MS = 250
_KEY_RECHECK = Snooze("1s")


@dataclass(frozen=True, slots=True)
class Handler:
    group: str
    topic: Topic[Any]
    function: Callable[[Message[Any]], object]
    is_async: bool
    retries_ms: Sequence[int]
    concurrency: int
    timeout: float | None

    def __str__(self) -> str:
        return f"{self.group}:{self.topic.name}"


class Attempts:
    """Decides what becomes of each delivery. This is all the delivery policy there is."""

    def __init__(
        self, handler: Handler, client: Client, hooks: Sequence[Hook], threads: Executor | None
    ) -> None:
        self._handler = handler
        self._client = client
        self._handlers_client = client if handler.is_async else cast(Client, ClientOnAThread(client))
        self._clock = client._clock
        self._hooks = hooks
        self._threads = threads
        self._keys_unreachable = False
        self._key_checks = 0

    async def make(self, delivery: Delivery) -> Envelope | None:
        """Run the handler if it should run. Returns the successor, or None if the message is finished."""
        envelope = delivery.envelope
        while (early_ms := envelope.due_ms - self._clock.now_ms()) > 0:
            if early_ms >= _LONGEST_WAIT_IN_WORKER_MS:
                return envelope
            await asyncio.sleep(early_ms / 1000)

        refusal = None
        if delivery.interruptions >= FATAL_INTERRUPTIONS:
            refusal = Reject(
                f"its worker died or lost its connection {delivery.interruptions} times holding it"
            )
        elif envelope.key is not None:
            try:
                if not await self._key_is_current(delivery):
                    _log.debug(
                        "%s dropped message %s: it was cancelled or replaced", self._handler, envelope.id
                    )
                    return None
            except (KeyUnverifiable, Unsupported) as error:
                refusal = Reject(f"its key cannot be checked: {error}")
            except MqdelayError:
                return successor_after(_KEY_RECHECK, envelope, (), self._clock)[1]

        if not self._hooks:
            return await self._run(envelope, refusal, None)
        run = Run(
            id=envelope.id,
            topic=envelope.topic,
            group=self._handler.group,
            key=envelope.key,
            headers=dict(envelope.headers),
            attempt=envelope.attempt,
            due_at=to_datetime(envelope.due_ms),
            started_at=to_datetime(self._clock.now_ms()),
        )
        with _observed((hook.handling for hook in self._hooks), run):
            return await self._run(envelope, refusal, run)

    async def _key_is_current(self, delivery: Delivery) -> bool:
        keys = self._client._backend.keys
        # In an outage one check at a time waits for its deadline, and leaves the other slots free.
        if self._keys_unreachable and self._key_checks:
            raise Unavailable("the key records are out of reach")
        self._key_checks += 1
        try:
            is_current = await keys.is_current(delivery)
        except MqdelayError as error:
            if not self._keys_unreachable:
                _log.warning(
                    "%s cannot reach the key records, so keyed messages wait: %s", self._handler, error
                )
            self._keys_unreachable = True
            raise
        finally:
            self._key_checks -= 1
        self._keys_unreachable = False
        return is_current

    async def _run(self, envelope: Envelope, refusal: Reject | None, run: Run | None) -> Envelope | None:
        try:
            if refusal:
                raise refusal
            message = self._read(envelope)
            if run:
                run.body = message.body
            await self._call(message)
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            # A CancelledError that nobody asked for came from something that the handler awaited.
            task = asyncio.current_task()
            if task and task.cancelling() and isinstance(error, asyncio.CancelledError):
                raise
            outcome, successor = successor_after(error, envelope, self._handler.retries_ms, self._clock)
            self._log_failure(error, envelope, outcome, successor)
            if run:
                run.outcome, run.error = outcome, error
            return successor
        if run:
            run.outcome = "done"
        return None

    def _read(self, envelope: Envelope) -> Message[Any]:
        try:
            body = self._handler.topic.decode(envelope.body)
        except InvalidArgument as error:
            raise Reject(str(error)) from None
        return Message(
            body,
            envelope.id,
            envelope.topic,
            envelope.key,
            dict(envelope.headers),
            to_datetime(envelope.due_ms),
            envelope.attempt,
            self._handlers_client,
        )

    async def _call(self, message: Message[Any]) -> None:
        handler = self._handler
        if handler.is_async:
            result = handler.function(message)
        else:
            context = contextvars.copy_context()
            loop = asyncio.get_running_loop()
            result = await loop.run_in_executor(self._threads, context.run, self._call_plain, message)
        # A plain decorator can hide an async handler, which must not be acked without having run.
        if inspect.isawaitable(result):
            result = await (result if handler.timeout is None else _within(handler.timeout, result))
        if isinstance(result, Retry | Snooze | Reject):  # `return` for `raise` must not lose the message.
            raise result

    def _call_plain(self, message: Message[Any]) -> object:
        try:
            return self._handler.function(message)
        except StopIteration as error:  # A future cannot carry this one, and would never end.
            raise RuntimeError("the handler raised StopIteration") from error

    def _log_failure(
        self, error: BaseException, envelope: Envelope, outcome: Outcome, successor: Envelope
    ) -> None:
        trace = None if isinstance(error, Retry | Snooze | Reject) else error
        if outcome == "dead":
            level, fate = logging.ERROR, "it goes to dead letters"
        else:
            level = logging.WARNING if trace else logging.INFO
            fate = f"it runs again in {format_ms(self._clock.wait_until(successor.due_ms))}"
        details = (self._handler, envelope.id, envelope.attempt, describe(error), fate)
        _log.log(level, "%s message %r, attempt %d, ended in %r; %s", *details, exc_info=trace)


async def _within(seconds: float, running: Awaitable[object]) -> object:
    try:
        async with asyncio.timeout(seconds) as limit:
            return await running
    except TimeoutError as error:
        if limit.expired():
            raise TimeoutError(f"the handler ran past its timeout of {seconds:g}s") from error
        raise
