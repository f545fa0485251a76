"""Keeping a periodic job's next tick in the store, with no leader.

A tick waits as a *timer*: a message whose key is the tick's time. Any worker may publish it, and the key
leaves one copy. That holds only until the timer is due, so nobody publishes a tick that is about to be.

The worker that gets a timer publishes the next one, and then replaces it with a message that has no key.
That message runs the handler, and is retried and dead-lettered like any other. So one timer waits at a
time, and an outage of any length is followed by one run.
"""

import asyncio
import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

from mqdelay._client.session import Session
from mqdelay._model.clock import to_datetime, to_epoch_ms
from mqdelay._model.envelope import Envelope
from mqdelay._model.errors import MqdelayError, PublishError, Unavailable, Unsupported
from mqdelay._model.limits import DAY_MS
from mqdelay._model.log_fields import message_fields
from mqdelay._model.outgoing import Outgoing
from mqdelay._model.periodic import tick_id
from mqdelay._runtime.supervision import BackgroundLoop, Outage
from mqdelay._worker.handler import Handler
from mqdelay._worker.schedule import Recurrence

_log = logging.getLogger("mqdelay")

# How long before a tick its last publish may start. This covers the publish, and clocks that differ.
_MARGIN_MS = 2000
# In case a timer was lost, each worker publishes it again this long before its tick, but not too often.
_REPAIR_AHEAD_MS, _SHORTEST_REPAIR_GAP_MS = 60_000, 10_000
_LONGEST_SLEEP_MS = 1000  # The clock may be set, or the machine suspended, during a sleep.
_SLIGHT_STEP_MS = 60_000
# In a rolling deploy, a tick that is not on this worker's schedule is offered to the others for a while.
_OFFER_FOR_MS, _OFFER_EVERY_MS = 60_000, 1000
_LONGEST_TIMER_MS = 365 * DAY_MS
_MOST_TIMERS = 100


class Ticker:
    """One worker's part in one periodic job."""

    def __init__(
        self, handler: Handler, schedule: Recurrence, session: Session, is_paused: Callable[[], bool]
    ) -> None:
        self._is_paused = is_paused
        self._handler = handler
        self._schedule = schedule
        self._session = session
        self._clock = session.clock
        # A store in this process has the same clock, takes a publish at once and loses nothing.
        self._is_remote = not session.backend.guarantees.in_process
        self._margin_ms = _MARGIN_MS if self._is_remote else 0
        self._published_ms: int | None = None
        self._repair_at_ms = 0
        self._seen_ms = 0
        """What the clock said last."""
        self._covered = range(0)
        """The ticks that were already due when the latest one started here."""
        self._repairs = BackgroundLoop(f"schedule of {handler}", self._repair)
        self._outage = Outage(f"{handler} cannot schedule its next tick")
        try:
            session.seal(self._timer(self._clock.now_ms()))
        except Unsupported as error:
            raise Unsupported(f"{handler} is a periodic job, and those need keys: {error}") from None

    async def start(self) -> None:
        # A broker that blocks publishers needs its workers all the more, so they start regardless.
        with suppress(PublishError, Unavailable):
            if not self._is_paused():
                await self._repair()
            if self._is_remote:
                with suppress(MqdelayError):  # They are dropped when they fall due, in any case.
                    await self._cancel_old_ticks()
        self._repairs.start()

    async def stop(self) -> None:
        await self._repairs.stop()

    async def fire(self, timer: Envelope) -> Envelope | None:
        """Publish the next timer, and return this one's successor. Safe to repeat after an error."""
        if (next_ms := self._next_tick()) != self._published_ms:
            await self._publish(next_ms)
        tick_ms, now_ms = timer.origin_ms, self._read_clock()
        if self._schedule.next_after(tick_ms - 1) != tick_ms:
            if now_ms < tick_ms + _OFFER_FOR_MS:
                return timer.moved_to(self._clock.due_after(_OFFER_EVERY_MS))
            return self._drop(timer, "it is not on the schedule")
        if tick_ms in self._covered and timer.first_due_ms is None:
            return self._drop(timer, "one late run stands for all the ticks that were missed")
        self._covered = range(tick_ms + 1, now_ms + 1)
        return replace(timer, key=None, key_version=None)

    async def _cancel_old_ticks(self) -> None:
        """Those of an earlier schedule would be listed as the next, and never run.

        A worker that still has that schedule publishes its tick again in time, unless the tick is close.
        """
        backend, topic = self._session.use(), self._handler.topic.name
        far_ms = self._clock.now_ms() + _REPAIR_AHEAD_MS + _SHORTEST_REPAIR_GAP_MS
        for timer in await backend.schedule.waiting(topic, None, _MOST_TIMERS, (far_ms, "")):
            if timer.key and timer.id == tick_id(topic, timer.key):
                tick_ms = to_epoch_ms(datetime.fromisoformat(timer.key))
                if self._schedule.next_after(tick_ms - 1) != tick_ms:
                    await backend.keys.cancel(topic, timer.key)

    def _drop(self, timer: Envelope, reason: str) -> Envelope | None:
        fields = message_fields(self._handler.group, timer)
        _log.info("%s dropped the tick at %s: %s", self._handler, timer.key, reason, extra=fields)
        return None

    def _next_tick(self) -> int:
        """A short interval has a short margin, or else no tick could be followed by the next."""
        now_ms = self._clock.now_ms()
        first_ms = self._schedule.next_after(now_ms)
        second_ms = self._schedule.next_after(first_ms)
        margin_ms = min(self._margin_ms, (second_ms - first_ms) // 4)
        return first_ms if first_ms - now_ms > margin_ms else second_ms

    async def _repair(self) -> None:
        now_ms = self._read_clock()
        while now_ms < self._repair_at_ms:
            await asyncio.sleep(min(self._repair_at_ms - now_ms, _LONGEST_SLEEP_MS) / 1000)
            now_ms = self._read_clock()
        if self._is_paused():  # One timer is waiting for the resume, and each repair would add another.
            await asyncio.sleep(_LONGEST_SLEEP_MS / 1000)
            return
        await self._publish(self._schedule.next_after(now_ms + self._margin_ms))
        self._repair_at_ms = self._next_repair() if self._is_remote else sys.maxsize

    def _read_clock(self) -> int:
        """If the clock was set back, the timer that waits is too far off, so a repair is due at once."""
        now_ms = self._clock.now_ms()
        if now_ms < self._seen_ms:
            self._covered = range(0)
            second_ms = self._schedule.next_after(self._schedule.next_after(now_ms))
            # A slight step back over a single tick must not run that tick twice.
            if second_ms <= self._seen_ms or self._seen_ms - now_ms > _SLIGHT_STEP_MS:
                self._repair_at_ms = 0
        self._seen_ms = now_ms
        return now_ms

    def _next_repair(self) -> int:
        earliest_ms = self._clock.now_ms() + _SHORTEST_REPAIR_GAP_MS
        tick_ms = self._schedule.next_after(earliest_ms)
        while True:
            following_ms = self._schedule.next_after(tick_ms)
            repair_ms = tick_ms - min(_REPAIR_AHEAD_MS, (following_ms - tick_ms) // 2)
            if repair_ms >= earliest_ms:
                return repair_ms
            tick_ms = following_ms

    async def _publish(self, tick_ms: int) -> None:
        timer = self._session.seal(self._timer(tick_ms))
        try:
            await self._session.send(timer)
        except MqdelayError as error:
            self._outage.begin(error)
            raise
        self._outage.end()
        self._published_ms = timer.due_ms

    def _timer(self, tick_ms: int) -> Outgoing[None]:
        # A tick can be further off than a keyed delay may be. Its timer then comes early, only to be renewed.
        due_at = to_datetime(min(tick_ms, self._clock.now_ms() + _LONGEST_TIMER_MS))
        topic, key = self._handler.topic, to_datetime(tick_ms).isoformat().replace("+00:00", "Z")
        return Outgoing(topic, None, at=due_at, key=key, id=tick_id(topic.name, key))
