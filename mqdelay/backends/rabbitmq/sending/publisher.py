"""Pipelined, confirmed publishing that outlives its channel and its connection."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from pika import BasicProperties
from pika.spec import Basic

from mqdelay._model.clock import Clock
from mqdelay._model.errors import ConfigurationError, MqdelayError, OutcomeUnknown, Refused
from mqdelay._model.limits import WINDOW_BYTES
from mqdelay._runtime.deadlines import Deadlines, Ticket
from mqdelay._runtime.supervision import BackgroundLoop
from mqdelay.backends.rabbitmq.sending import frames
from mqdelay.backends.rabbitmq.sending.expiry import RungExpiry, WouldExpire
from mqdelay.backends.rabbitmq.sending.refusals import UNEXPLAINED, RefusalCauses
from mqdelay.backends.rabbitmq.topology.ladder import is_slight_hold_up
from mqdelay.backends.rabbitmq.topology.resources import TO_HEADER, TO_TOPICS
from mqdelay.backends.rabbitmq.topology.strategy import Route
from mqdelay.backends.rabbitmq.transport.connection import ACCESS_REFUSED, NOT_FOUND, BrokerRefusal, Channel
from mqdelay.backends.rabbitmq.transport.connector import Connector

# pika buffers without limit, so this is what holds back a producer that outruns its broker.
_MAX_UNCONFIRMED = 1024
_FIRST_PAUSE_SECONDS = 0.1
_MAX_FAN_OUT_TRIES = 3
_TIME_TO_DECLARE_MS = 30
_LONGEST_SET_UP_MS = 5000


@dataclass(slots=True, eq=False)
class _PendingPublish:
    ticket: Ticket
    routing_key: str
    body: bytes
    properties: BasicProperties
    due_ms: int
    route_for: Callable[[int], Route]
    wait_ms: int
    route: Route
    maybe_stored: bool = False
    refusals: int = 0
    has_declared: bool = False


class Publisher:
    """Sends again whatever was not confirmed, until its deadline: a duplicate is better than an error."""

    def __init__(self, connector: Connector, clock: Clock, expiry: RungExpiry, causes: RefusalCauses) -> None:
        self._connector = connector
        self._expiry = expiry
        self._causes = causes
        self._clock = clock
        self._deadlines = Deadlines(connector.timeout, lambda: causes.latest() or connector.explain())
        self._channel: Channel | None = None
        self._last_tag = 0
        self._unconfirmed: dict[int, _PendingPublish] = {}
        self._unconfirmed_bytes = 0
        self._returned: set[_PendingPublish] = set()
        self._backlog: deque[_PendingPublish] = deque()
        self._window = _MAX_UNCONFIRMED
        self._room = asyncio.Event()
        self._pump = BackgroundLoop("publisher", self._send_from_backlog, done=lambda: not self._backlog)
        self._watchdog: asyncio.TimerHandle | None = None
        self._heard = False
        self._stalled_at_ms = 0
        """When a message last waited for the broker to recover or to catch up."""

    def issue(self, id: str) -> Ticket:
        """Start the deadline of a message that is not ready for `publish` yet."""
        return self._deadlines.issue(id)

    def publish(
        self,
        routing_key: str,
        body: bytes,
        properties: BasicProperties,
        due_ms: int,
        route_for: Callable[[int], Route],
        ticket: Ticket | None = None,
        first_wait_ms: int = 0,
    ) -> asyncio.Future[None]:
        """`route_for` turns the wait that is left, when the message leaves, into a route.

        `first_wait_ms` is the wait that the message had when its caller began, if that was earlier.
        """
        wait_ms = first_wait_ms or self._clock.wait_until(due_ms)
        route = route_for(wait_ms)
        ticket = ticket or self.issue(str(properties.message_id))
        pending = _PendingPublish(ticket, routing_key, body, properties, due_ms, route_for, wait_ms, route)
        if first_wait_ms:
            self._subtract_time_held(pending)
        if self._has_room() and self._is_prepared(pending) and not ticket.future.done():
            self._send(pending)
        else:
            self._enqueue(pending)
        return ticket.future

    def wait_out_alarm(self, properties: BasicProperties) -> asyncio.Future[None] | None:
        """A new deadline for a message that a blocked broker has yet to read. A resend would be a copy."""
        if self._connector.connection and self._connector.connection.blocked:
            for pending in self._unconfirmed.values():
                if pending.properties is properties:
                    pending.ticket = self.issue(pending.ticket.id)
                    pending.ticket.failure = OutcomeUnknown
                    return pending.ticket.future
        return None

    async def close(self) -> None:
        self._deadlines.close()
        if self._watchdog:
            self._watchdog.cancel()
        await self._pump.stop()
        await self._expiry.close()
        await self._causes.close()

    def _is_prepared(self, pending: _PendingPublish) -> bool:
        return self._connector.has(pending.route.needs) and self._expiry.is_safe(
            pending.route, pending.wait_ms
        )

    def _has_room(self) -> bool:
        if not (self._channel and self._channel.pika.is_open and self._connector.connection):
            return False
        is_full = len(self._unconfirmed) >= self._window or self._unconfirmed_bytes >= WINDOW_BYTES
        return not is_full and not self._connector.connection.blocked

    def _send(self, pending: _PendingPublish) -> None:
        assert self._channel
        try:
            frames.publish(
                self._channel.pika, pending.route, pending.routing_key, pending.properties, pending.body
            )
        except Exception as error:
            pending.ticket.fail(f"it cannot be encoded: {error!r}")
            return
        pending.ticket.failure = OutcomeUnknown
        self._last_tag += 1
        self._unconfirmed[self._last_tag] = pending
        self._unconfirmed_bytes += len(pending.body)
        if self._watchdog is None:
            self._watch()

    def _enqueue(self, pending: _PendingPublish) -> None:
        while self._backlog and self._backlog[0].ticket.future.done():
            self._backlog.popleft()
        if not pending.ticket.future.done():
            self._backlog.append(pending)
            self._pump.start()

    async def _send_from_backlog(self) -> None:
        pending = self._backlog.popleft()
        try:
            while not pending.ticket.future.done() and not await self._try_to_send(pending):
                pass
        except ConfigurationError as error:
            pending.ticket.fail_for_set_up(error)
        except Exception as error:
            self._connector.trouble = str(error)
            self._backlog.append(pending)  # At the back: the trouble may be this one's rung alone.
            self._stalled_at_ms = self._clock.now_ms()
            raise

    async def _try_to_send(self, pending: _PendingPublish) -> bool:
        """Send it, or clear one obstacle."""
        self._subtract_time_held(pending)
        if self._channel is None:
            await self._open_channel()
        elif not self._connector.has(pending.route.needs):
            alarm = asyncio.get_running_loop().call_later(
                self._connector.silence_timeout, self._on_silence, pending
            )
            try:
                await self._declare(pending)
            finally:
                alarm.cancel()
        elif not self._expiry.is_safe(pending.route, pending.wait_ms):
            await self._outlast_expiry(pending)
        elif not self._has_room():
            self._room.clear()
            alarm = asyncio.get_running_loop().call_later(0.1, self._room.set)  # To notice an unblocking.
            await self._room.wait()
            alarm.cancel()
            self._stalled_at_ms = self._clock.now_ms()
        else:
            self._send(pending)
            return True
        return False

    async def _declare(self, pending: _PendingPublish) -> None:
        # The rungs come last, so that they are chosen for the wait that is left by then.
        if not self._connector.has(
            shared := [resources for resources in pending.route.needs if not resources.parks]
        ):
            await self._connector.declare(shared)
        else:
            await self._connector.declare(pending.route.needs)
            pending.has_declared = True

    async def _outlast_expiry(self, pending: _PendingPublish) -> None:
        try:
            await self._expiry.secure(pending.route, pending.wait_ms)
        except WouldExpire as error:
            is_retry = str(pending.route.headers.get(TO_HEADER)).startswith("ready.")
            if is_retry and error.longest_ms:  # It waits in stages: its worker delays it again.
                pending.wait_ms = error.longest_ms
                pending.due_ms = self._clock.due_after(pending.wait_ms)
                pending.route = pending.route_for(pending.wait_ms)
            else:
                pending.ticket.failure = OutcomeUnknown if pending.maybe_stored else Refused
                pending.ticket.fail(str(error))

    def _subtract_time_held(self, pending: _PendingPublish) -> None:
        """Shorten the wait by the time spent here, unless the new route would cost more than it saves."""
        wait_ms = self._clock.wait_until(pending.due_ms)
        held_ms = pending.wait_ms - wait_ms
        if not held_ms or is_slight_hold_up(held_ms, wait_ms):
            return
        route = pending.route_for(wait_ms)
        if self._connector.has(route.needs) or self._is_worth_new_rungs(pending, held_ms):
            pending.wait_ms, pending.route = wait_ms, route

    def _is_worth_new_rungs(self, pending: _PendingPublish, held_ms: int) -> bool:
        if held_ms <= _TIME_TO_DECLARE_MS:
            return False
        if held_ms > _LONGEST_SET_UP_MS or self._stalled_at_ms > pending.due_ms - pending.wait_ms:
            return True
        # The time went on connecting and declaring. That happens once, and new rungs would stay for ever.
        is_whole_seconds = -pending.wait_ms % 1000 < 10
        return not (is_whole_seconds or pending.has_declared)

    async def _open_channel(self) -> None:
        channel = await self._connector.channel()
        try:
            await channel.call(channel.pika.confirm_delivery, self._on_confirm)
        except BaseException:
            channel.close()
            raise
        channel.pika.add_on_return_callback(self._on_return)
        channel.closed.add_done_callback(lambda closed: self._on_channel_closed(closed.result()))
        self._channel, self._last_tag, self._connector.trouble = channel, 0, None

    def _on_confirm(self, frame: Any) -> None:
        method = frame.method
        tags = [method.delivery_tag]
        if method.multiple:
            tags = list(takewhile(lambda tag: tag <= method.delivery_tag, self._unconfirmed))
        for pending in filter(None, [self._unconfirmed.pop(tag, None) for tag in tags]):
            self._unconfirmed_bytes -= len(pending.body)
            if isinstance(method, Basic.Ack) and pending not in self._returned:
                pending.ticket.succeed()
            else:
                self._on_refusal(pending)
        if not self._unconfirmed and not self._backlog:
            self._window = _MAX_UNCONFIRMED
        self._heard = True
        self._room.set()

    def _on_refusal(self, pending: _PendingPublish) -> None:
        """Try again, since a queue refuses messages for a moment while another client is declaring it."""
        self._returned.discard(pending)
        # With no wait it goes straight to every group, and those that did not refuse it keep each try.
        fans_out = not pending.route.wait_ms and pending.route.headers.get(TO_HEADER) == TO_TOPICS
        pending.maybe_stored |= fans_out
        pending.ticket.failure = OutcomeUnknown if pending.maybe_stored else Refused
        self._connector.trouble = UNEXPLAINED
        pending.refusals += 1
        if pending.refusals > 1 and not pending.ticket.future.done():
            inquiry = self._causes.investigate(pending.route, pending.routing_key, refused=True)
            if fans_out and pending.refusals == _MAX_FAN_OUT_TRIES:
                inquiry.add_done_callback(lambda _: pending.ticket.fail(self._causes.latest() or UNEXPLAINED))
                return
        pause = min(_FIRST_PAUSE_SECONDS * 4 ** min(pending.refusals - 1, 2), 1.0)
        asyncio.get_running_loop().call_later(pause, self._enqueue, pending)

    def _on_return(
        self, _channel: object, _method: object, properties: BasicProperties, _body: bytes
    ) -> None:
        self._connector.forget_declarations()
        self._returned.update(p for p in self._unconfirmed.values() if p.ticket.id == properties.message_id)

    def _on_channel_closed(self, reason: MqdelayError) -> None:
        unconfirmed = list(self._unconfirmed.values())
        self._channel, self._unconfirmed, self._connector.trouble = None, {}, str(reason)
        self._unconfirmed_bytes = 0
        self._stalled_at_ms = self._clock.now_ms()
        self._returned.clear()
        self._room.set()
        if isinstance(reason, BrokerRefusal):
            if reason.code == NOT_FOUND:
                self._connector.forget_declarations()
            elif len(unconfirmed) > 1:
                self._window = 1  # Send them one by one, to find which it was.
            elif unconfirmed:
                unconfirmed[0].ticket.failure = OutcomeUnknown if unconfirmed[0].maybe_stored else Refused
                if reason.code == ACCESS_REFUSED:
                    unconfirmed[0].ticket.fail_for_set_up(reason)
                unconfirmed[0].ticket.fail(str(reason))
        for pending in unconfirmed:
            pending.maybe_stored = True
            self._enqueue(pending)

    def _watch(self) -> None:
        self._heard = False
        loop = asyncio.get_running_loop()
        due = loop.time() + self._connector.silence_timeout
        self._watchdog = loop.call_at(due, self._check_for_silence, due)

    def _check_for_silence(self, due: float) -> None:
        self._watchdog = None
        connection = self._connector.connection
        if not (self._unconfirmed and connection):
            return
        loop_was_stuck = asyncio.get_running_loop().time() - due > self._connector.silence_timeout / 20
        if self._heard or connection.blocked or loop_was_stuck:
            self._watch()
        else:
            self._on_silence(next(iter(self._unconfirmed.values())))
            connection.abort("the broker stopped confirming")

    def _on_silence(self, pending: _PendingPublish) -> None:
        """A stream whose node is down, or a queue that has lost its majority, does not even refuse."""
        self._causes.investigate(pending.route, pending.routing_key, refused=False)
