"""Publishes and cancels, in the order of their calls, as many to a round trip as are waiting."""

import asyncio
from collections import deque
from collections.abc import AsyncIterable
from dataclasses import dataclass

from mqdelay._contract.backend import Settings
from mqdelay._contract.schedule import Waiting
from mqdelay._model.envelope import Envelope
from mqdelay._model.errors import (
    ConfigurationError,
    MqdelayError,
    NotSent,
    OutcomeUnknown,
    PublishError,
    Refused,
    Unavailable,
)
from mqdelay._runtime.batching import halves
from mqdelay._runtime.deadlines import Deadlines, Ticket
from mqdelay._runtime.reconnecting import NotConnected
from mqdelay._runtime.supervision import BackgroundLoop
from mqdelay._runtime.sweeps import Sweeps
from mqdelay._runtime.tasks import excuse
from mqdelay.backends.leases import records
from mqdelay.backends.leases.store import BATCH_BYTES, BATCH_SIZE, Declined, NewMessage, Store, topic_key

_SMALLEST_HALF = 16
_SILENCE = "the server did not answer"


@dataclass(slots=True)
class _Write:
    ticket: Ticket
    topic: str
    key: str | None
    envelope: Envelope | None
    """None for a cancel."""
    found: list[bytes] | None = None
    """For a publish that does not replace: where to leave the record of the message that stays."""


class Writer:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._clock = settings.clock
        self._trouble = _SILENCE
        self._deadlines = Deadlines(settings.timeout, lambda: self._trouble)
        self._queue: deque[_Write] = deque()
        self._just_stored = 0
        """The size of the last batch, if it was stored and the next follows it at once."""
        self._sweeps: Sweeps[asyncio.Future[None]] = Sweeps(self._withdraw_for_sweep)
        self._loop = BackgroundLoop("writer", self._step, done=lambda: not self._anything_waits())

    def publish(self, envelope: Envelope) -> asyncio.Future[None]:
        return self._submit(
            _Write(self._deadlines.issue(envelope.id), envelope.topic, envelope.key, envelope)
        )

    async def offer(self, envelope: Envelope) -> Waiting | None:
        """Publish, unless a message waits under the key: then return that one."""
        found: list[bytes] = []
        ticket = self._deadlines.issue(envelope.id)
        await self._submit(_Write(ticket, envelope.topic, envelope.key, envelope, found))
        return Waiting.of(records.decode(envelope.topic, found[0])) if found else None

    async def cancel(self, topic: str, key: str) -> None:
        await _confirm(self._withdraw(topic, key))

    async def cancel_prefix(self, topic: str, prefix: str, pages: AsyncIterable[list[str]]) -> None:
        """Cancel the keys a page at a time, with other calls in between."""
        now = asyncio.get_running_loop().time
        with self._sweeps.running(topic, prefix) as overtaken:
            # The prefix may be a key too. Once this is done, so is every earlier call.
            await self.cancel(topic, prefix)
            rest = 0.0
            async for keys in pages:
                await asyncio.sleep(rest)  # SQLite's other writers get in only while the file is free.
                began = now()
                await _confirm(*(self._withdraw(topic, key) for key in keys if key not in overtaken))
                rest = now() - began
        await _confirm(*map(asyncio.shield, overtaken.values()))

    async def catch_up(self, topic: str, key: str) -> None:
        """Before a look at a key, let the cancels by prefix that are under way reach it."""
        if cancel := self._sweeps.overtake(topic, key):
            await _confirm(asyncio.shield(cancel))

    async def close(self) -> None:
        self._deadlines.close()
        await self._loop.stop()

    def _withdraw(self, topic: str, key: str) -> asyncio.Future[None]:
        return self._submit(_Write(self._deadlines.issue(key), topic, key, None))

    def _withdraw_for_sweep(self, topic: str, key: str) -> asyncio.Future[None]:
        excuse(cancel := self._withdraw(topic, key))
        return cancel

    def _submit(self, write: _Write) -> asyncio.Future[None]:
        if write.key is not None and write.envelope:
            self._sweeps.overtake(write.topic, write.key)
        self._queue.append(write)
        self._loop.start()
        return write.ticket.future

    async def _step(self) -> None:
        try:
            if not self._just_stored:
                await self._store.connect()
        except ConfigurationError as error:
            for write in self._take_batch():
                write.ticket.fail_for_set_up(error)
        except MqdelayError as error:
            self._trouble = str(error)
            raise
        else:
            self._trouble = _SILENCE
            await self._send_or_keep(self._take_batch())

    async def _send_or_keep(self, batch: list[_Write]) -> None:
        try:
            await self._send(batch)
        except NotConnected as error:
            _expect(NotSent, batch)
            self._queue.extendleft(reversed(batch))
            self._just_stored, self._trouble = 0, str(error)
            raise

    def _anything_waits(self) -> bool:
        while self._queue and self._queue[0].ticket.future.done():
            self._queue.popleft()
        return bool(self._queue)

    def _batch_limit(self) -> int:
        """Half of the calls in progress, so that the callers of one half go on while the other is stored.

        That doubles the round trips, which costs more than it gains if each waits for a disk.
        """
        if self._store.waits_for_disk:
            return BATCH_SIZE
        return max(_SMALLEST_HALF, (self._just_stored + len(self._queue) + 1) // 2)

    def _take_batch(self) -> list[_Write]:
        batch: list[_Write] = []
        offered: set[tuple[str, str | None]] = set()
        size = 0
        limit = min(BATCH_SIZE, self._batch_limit())
        while len(batch) < limit and size < BATCH_BYTES and self._queue:
            write = self._queue.popleft()
            if write.ticket.future.done():
                continue
            if write.found is not None:
                offered.add((write.topic, write.key))
            elif offered and (write.topic, write.key) in offered:  # A store takes a batch's offers last.
                self._queue.appendleft(write)
                break
            size += len(write.envelope.body) if write.envelope else 0
            batch.append(write)
        return batch

    async def _send(self, batch: list[_Write]) -> None:
        self._just_stored = 0
        if not (batch := [write for write in batch if not write.ticket.future.done()]):
            return
        offers = [write for write in batch if write.found is not None]
        others = [write for write in batch if write.found is None] if offers else batch
        last_by_key = {(write.topic, write.key): write for write in others if write.key is not None}
        messages = [
            self._prepare(write.envelope)
            for write in others
            if write.envelope and (write.key is None or last_by_key[write.topic, write.key] is write)
        ]
        offered = [self._prepare(write.envelope) for write in offers if write.envelope]
        _expect(OutcomeUnknown, batch)
        try:
            found = await self._store.write(list(last_by_key), messages, offered)
        except ConfigurationError as error:
            _expect(NotSent, batch)
            for write in batch:
                write.ticket.fail_for_set_up(error)
        except NotConnected:
            raise
        except Declined as error:
            _expect(Refused, batch)
            self._trouble = str(error)
            if len(batch) == 1:
                batch[0].ticket.fail(str(error))
            else:  # It may be over one key that the database's encoding cannot hold.
                for half in halves(batch):
                    await self._send(half)
        except MqdelayError as error:
            for write in batch:
                write.ticket.fail(str(error))
        else:
            for write, record in zip(offers, found, strict=True):
                if record is not None and write.found is not None:
                    write.found.append(record)
            for write in batch:
                write.ticket.succeed()
            self._just_stored = len(batch) if self._anything_waits() else 0

    def _prepare(self, envelope: Envelope) -> NewMessage:
        key = None if envelope.key is None else topic_key(envelope.topic, envelope.key)
        wait_ms = self._clock.wait_until(envelope.due_ms)
        return NewMessage(envelope.topic, key, wait_ms, records.encode(envelope))


async def _confirm(*cancels: asyncio.Future[None]) -> None:
    try:
        await (cancels[0] if len(cancels) == 1 else asyncio.gather(*cancels))
    except PublishError as error:
        raise Unavailable(f"the cancel was not confirmed: {error.reason}") from None


def _expect(failure: type[PublishError], batch: list[_Write]) -> None:
    for write in batch:
        write.ticket.failure = failure
