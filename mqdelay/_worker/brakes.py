"""What keeps a process from starting a topic's messages: a pause, a throttle, or another process leading."""

import asyncio
import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress

from mqdelay._client.session import Session
from mqdelay._contract.controls import Lead, Pause, Watch
from mqdelay._model.envelope import Inbox
from mqdelay._model.errors import MqdelayError, Unavailable, Unsupported
from mqdelay._runtime.supervision import BackgroundLoop, Outage
from mqdelay._runtime.timers import Timer, Timers
from mqdelay._worker.handler import Handler

_log = logging.getLogger("mqdelay")

_STAND_BY_SECONDS, _CHECK_LEAD_SECONDS = 1.0, 0.25
_LONGEST_HANDOVER_SECONDS = 1.0
_SECONDS_TO_HEAR_BACK = 5.0


class Brakes:
    """Calls `changed` whenever `released` may have changed. `spacing` is the time between limited starts.

    It leads only while `can_start` says that this process can still start attempts.
    """

    def __init__(
        self,
        handler: Handler,
        session: Session,
        timers: Timers,
        spacing: float,
        changed: Callable[[], None],
        can_start: Callable[[], bool],
    ) -> None:
        self.paused = False
        """Whether a pause or a throttle is in force."""
        self.watch: Watch | None = None
        self._handler = handler
        self._session = session
        self._timers = timers
        self._changed = changed
        self._can_start = can_start
        self._pause_ends = self._throttle_ends = self._own_throttle_ends = -math.inf
        self._is_unsent = False
        self._timer: Timer | None = None
        self._lead: Lead | None = None
        self._is_leading = False
        # The last leader may have started one just now.
        self._handover = (
            0 if session.backend.guarantees.in_process else min(spacing, _LONGEST_HANDOVER_SECONDS)
        )
        self._leading = BackgroundLoop(
            f"lead of {handler}", self._keep_lead, outage=f"{handler} cannot find out which process leads it"
        )
        self._sending = BackgroundLoop(
            f"throttle of {handler}",
            self._send_throttle,
            done=lambda: not self._is_unsent or self._own_throttle_ends <= timers.time(),
        )
        self._unshared = Outage(f"{handler} is throttled in this process only")

    @property
    def released(self) -> bool:
        if self.paused:
            return False
        return not self._handler.limits or (self._is_leading and self._lead is not None and self._lead.held)

    @property
    def healthy(self) -> bool:
        would_miss_a_resume = self.paused and self.watch is not None and self.watch.failing
        return not (self._leading.failing or would_miss_a_resume)

    async def start(self) -> None:
        if self._handler.limits:
            try:
                with suppress(Unavailable):
                    await self._try_lead()
            except Unsupported as error:
                raise Unsupported(
                    f"{self._handler} has a limit=, which its processes must share: {error}"
                ) from None
            self._leading.start()

    async def close(self) -> None:
        await self._leading.stop()
        await self._sending.stop()
        if self._timer:
            self._timer.cancel()
        if self._lead:
            await self._lead.release()

    def obey(self, pauses: Sequence[Pause]) -> None:
        now, ends = self._timers.time(), {False: -math.inf, True: -math.inf}
        for topic, left_ms, throttled in pauses:
            if topic in (None, self._handler.topic.name):
                ends[throttled] = max(ends[throttled], math.inf if left_ms is None else now + left_ms / 1000)
        if (ends[False] > now) != (self._pause_ends > now):
            state = "paused" if ends[False] > now else "resumed"
            _log.info("%s is %s", self._handler, state, extra=self._handler.log_fields)
        self._pause_ends, self._throttle_ends = ends[False], ends[True]
        self._update()

    def throttle(self, seconds: float) -> None:
        self._own_throttle_ends = max(self._own_throttle_ends, self._timers.time() + seconds)
        self._is_unsent = True
        self._sending.start()
        self._update()

    def _update(self) -> None:
        if self._timer:
            self._timer.cancel()
        ends = max(self._pause_ends, self._throttle_ends, self._own_throttle_ends)
        was_paused, self.paused = self.paused, ends > self._timers.time()
        self._timer = self._timers.call_at(ends, self._update) if self.paused and ends < math.inf else None
        if self.paused != was_paused:
            self._changed()

    async def _send_throttle(self) -> None:
        ends = self._own_throttle_ends
        pause = Pause(
            self._handler.topic.name, math.ceil(round((ends - self._timers.time()) * 1000, 3)), True
        )
        try:
            await self._session.backend.controls.pause(self._handler.group, pause)
        except MqdelayError as error:
            self._unshared.begin(error)
            if isinstance(error, Unavailable):
                raise
            self._is_unsent = False
            return
        self._unshared.end()
        self._is_unsent = self._own_throttle_ends > ends
        if not self._is_unsent:
            # From here on the server's copy counts, so that a resume ends the throttle in this process too.
            lag = 0 if self._session.backend.guarantees.in_process else _SECONDS_TO_HEAR_BACK
            self._own_throttle_ends = min(ends, self._timers.time() + lag)
            self._update()

    async def _keep_lead(self) -> None:
        await asyncio.sleep(_CHECK_LEAD_SECONDS if self._lead else _STAND_BY_SECONDS)
        if self._lead and not (self._lead.held and self._can_start()):
            _log.warning("%s has lost its lead, and stands by", self._handler, extra=self._handler.log_fields)
            lost, self._lead, self._is_leading = self._lead, None, False
            self._changed()
            await lost.release()
        if not self._lead and self._can_start():
            await self._try_lead()

    async def _try_lead(self) -> None:
        inbox = Inbox(self._handler.group, self._handler.topic.name)
        self._lead = await self._session.backend.controls.try_lead(inbox)
        if self._lead:
            _log.info(
                "%s has a limit, and runs in this process", self._handler, extra=self._handler.log_fields
            )
            await asyncio.sleep(self._handover)
            self._is_leading = True
            self._changed()
