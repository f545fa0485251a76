"""Keeping a worker told of its group's pauses.

A worker may not be allowed to create a queue of its own, so all of a group's workers consume one queue of
notices. Whoever stores a pause sends a copy for each consumer, and each takes one at a time and holds it
for a moment, which shares them out. A copy can still go astray, and a resume sends none, so a worker also
counts the stored pauses now and then.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from mqdelay._contract.controls import WATCH_OUTAGE, Pause
from mqdelay._model.clock import Clock
from mqdelay._model.errors import ConfigurationError, Unavailable
from mqdelay._runtime.supervision import BackgroundLoop, Outage
from mqdelay.backends.rabbitmq.controls.notes import Note, in_force, read_notes
from mqdelay.backends.rabbitmq.topology.controls import PauseQueues
from mqdelay.backends.rabbitmq.transport.connection import NOT_FOUND, BrokerRefusal
from mqdelay.backends.rabbitmq.transport.connector import Connector
from mqdelay.backends.rabbitmq.transport.reader import Reader, Received

_HOLD_SECONDS = 0.05
_COUNT_EVERY_SECONDS, _COUNT_WHILE_PAUSED_SECONDS = 3.0, 0.5
# Each read adds to the queue's log, which cannot be cut while a pause is stored.
_READ_EVERY_SECONDS = 60.0
# The broker logs each refusal.
_SECONDS_AFTER_REFUSAL = 60.0


class PauseWatch:
    def __init__(
        self,
        connector: Connector,
        queues: PauseQueues,
        clock: Clock,
        changed: Callable[[Sequence[Pause]], None],
    ) -> None:
        self._connector = connector
        self._queues = queues
        self._clock = clock
        self._changed = changed
        self._notices: Reader | None = None
        self._stored: list[Note] = []
        self._heard: list[Note] = []
        """Announced since the last read began."""
        self._read_at = 0.0
        self._woken = asyncio.Event()
        self._refused = Outage("This worker cannot be paused, or be throttled by another")
        self._loop = BackgroundLoop("pauses", self._wait_and_look, outage=WATCH_OUTAGE)

    @property
    def failing(self) -> bool:
        return self._loop.failing or self._refused.ongoing

    async def start(self) -> None:
        try:
            await self._connector.retry(self._look)
        except BaseException:
            await self.close()
            raise
        self._tell()
        self._loop.start()

    async def close(self) -> None:
        await self._loop.stop()
        await self._stop_listening()

    async def _wait_and_look(self) -> None:
        if self._refused.ongoing:
            await asyncio.sleep(_SECONDS_AFTER_REFUSAL)
        elif not self._loop.failing:
            with suppress(TimeoutError):
                async with asyncio.timeout(
                    _COUNT_WHILE_PAUSED_SECONDS if self._stored else _COUNT_EVERY_SECONDS
                ):
                    await self._woken.wait()
        self._woken.clear()
        await self._look()

    async def _look(self) -> None:
        try:
            if not self._notices or self._notices.channel.closed.done():
                await self._listen()
            elif not self._heard and await self._seems_unchanged(self._notices):
                return
            await self._read()
        except ConfigurationError as error:
            await self._stop_listening()
            if isinstance(error, BrokerRefusal) and error.code == NOT_FOUND:
                raise Unavailable(str(error)) from None  # The next try declares it again.
            self._refused.begin(error)
        except BaseException:
            await self._stop_listening()
            raise
        else:
            self._refused.end()

    async def _listen(self) -> None:
        await self._connector.declare([self._queues.resources], again=True)
        channel = await self._connector.channel()
        channel.closed.add_done_callback(lambda _: self._woken.set())
        self._notices = Reader(channel, self._queues.notices, self._hear)
        await self._notices.start(prefetch=1)

    async def _stop_listening(self) -> None:
        notices, self._notices = self._notices, None
        if notices:
            await notices.close()

    def _hear(self, received: Received) -> None:
        asyncio.get_running_loop().call_later(_HOLD_SECONDS, received.ack)
        if (note := Note.decode(received.body)) and note not in self._stored:
            self._heard.append(note)
            self._tell()  # At once, since the other workers are about to read too.
            self._woken.set()

    async def _seems_unchanged(self, notices: Reader) -> bool:
        if time.monotonic() - self._read_at > _READ_EVERY_SECONDS:
            return False
        while (counts := await notices.channel.count_once(self._queues.pauses)).consumers:
            await asyncio.sleep(_HOLD_SECONDS)  # A reader is holding them.
        return counts.ready == len(self._stored)

    async def _read(self) -> None:
        covered = len(self._heard)
        self._stored = await read_notes(self._connector, self._queues.pauses, self._clock.now_ms)
        self._read_at = time.monotonic()
        del self._heard[:covered]
        self._tell()

    def _tell(self) -> None:
        self._changed(in_force([*self._stored, *self._heard], self._clock.now_ms()))
