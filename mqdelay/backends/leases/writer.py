"""Publishes and cancels, in the order of their calls, as many to a round trip as are waiting."""

import asyncio
from collections import deque
from typing import NamedTuple

from mqdelay._errors import (
    ConfigurationError,
    MqdelayError,
    OutcomeUnknown,
    PublishError,
    Refused,
    Unavailable,
)
from mqdelay.backends.background import Backoff, cancel_and_wait, spawn
from mqdelay.backends.deadlines import Deadlines, Ticket
from mqdelay.backends.leases import records
from mqdelay.backends.leases.store import BATCH_BYTES, BATCH_SIZE, Declined, NewMessage, Store, topic_key
from mqdelay.backends.seam import Envelope, Settings

_SILENCE = "the server did not answer"


class _Write(NamedTuple):
    ticket: Ticket
    topic: str
    key: str | None
    envelope: Envelope | None
    """None for a cancel."""


class Writer:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._clock = settings.clock
        self._trouble = _SILENCE
        self._deadlines = Deadlines(settings.timeout, lambda: self._trouble)
        self._queue: deque[_Write] = deque()
        self._task: asyncio.Task[None] | None = None

    def publish(self, envelope: Envelope) -> asyncio.Future[None]:
        return self._submit(
            _Write(self._deadlines.issue(envelope.id), envelope.topic, envelope.key, envelope)
        )

    async def cancel(self, topic: str, key: str) -> None:
        try:
            await self._submit(_Write(self._deadlines.issue(key), topic, key, None))
        except PublishError as error:
            raise Unavailable(f"the cancel was not confirmed: {error.reason}") from None

    async def close(self) -> None:
        self._deadlines.close()
        await cancel_and_wait(self._task)

    def _submit(self, write: _Write) -> asyncio.Future[None]:
        self._queue.append(write)
        if self._task is None or self._task.done():
            self._task = spawn(self._work(), "writer")
        return write.ticket.future

    async def _work(self) -> None:
        backoff = Backoff()
        while self._anything_waits():
            try:
                await self._store.connect()
            except ConfigurationError as error:
                _raise_in(self._take_batch(), error)
            except MqdelayError as error:
                self._trouble = str(error)
                await backoff.pause()
            else:
                self._trouble = _SILENCE
                backoff.reset()
                if batch := self._take_batch():
                    await self._send(batch)

    def _anything_waits(self) -> bool:
        while self._queue and self._queue[0].ticket.future.done():
            self._queue.popleft()
        return bool(self._queue)

    def _take_batch(self) -> list[_Write]:
        batch: list[_Write] = []
        size = 0
        while len(batch) < BATCH_SIZE and size < BATCH_BYTES and self._anything_waits():
            write = self._queue.popleft()
            write.ticket.failure = OutcomeUnknown
            size += len(write.envelope.body) if write.envelope else 0
            batch.append(write)
        return batch

    async def _send(self, batch: list[_Write]) -> None:
        last_by_key = {(write.topic, write.key): write for write in batch if write.key is not None}
        messages = [
            self._prepare(write.envelope)
            for write in batch
            if write.envelope and (write.key is None or last_by_key[write.topic, write.key] is write)
        ]
        try:
            await self._store.write(list(last_by_key), messages)
        except ConfigurationError as error:
            _raise_in(batch, error)
        except MqdelayError as error:
            for write in batch:
                write.ticket.failure = Refused if isinstance(error, Declined) else OutcomeUnknown
                write.ticket.fail(str(error))
        else:
            for write in batch:
                write.ticket.succeed()

    def _prepare(self, envelope: Envelope) -> NewMessage:
        key = None if envelope.key is None else topic_key(envelope.topic, envelope.key)
        wait_ms = self._clock.wait_until(envelope.due_ms)
        return NewMessage(envelope.topic, key, wait_ms, records.encode(envelope))


def _raise_in(batch: list[_Write], error: ConfigurationError) -> None:
    for write in batch:
        if not write.ticket.future.done():
            write.ticket.future.set_exception(error)
