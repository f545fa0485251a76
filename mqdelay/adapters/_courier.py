"""What both adapters do, written once over the few calls in which their drivers differ.

It works on channels of its own on the user's connection. So a refusal never closes the user's channel,
and a publish is confirmed whatever mode that channel is in.
"""

import logging
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple, Protocol

from pika import BasicProperties

from mqdelay._clock import Clock, to_datetime
from mqdelay._durations import Duration
from mqdelay._errors import (
    ConfigurationError,
    InvalidArgument,
    MqdelayError,
    NotSent,
    OutcomeUnknown,
    PublishError,
    Refused,
    Unavailable,
)
from mqdelay._limits import MAX_LABEL_BYTES, check_namespace
from mqdelay._outgoing import Receipt, due_time
from mqdelay.backends.rabbitmq import wire
from mqdelay.backends.rabbitmq.connection import ACCESS_REFUSED, NOT_FOUND, BrokerRefusal
from mqdelay.backends.rabbitmq.declaring import Declarer, DeclaringChannel
from mqdelay.backends.rabbitmq.forwarder import Forwarder
from mqdelay.backends.rabbitmq.passing import DELAY_HEADER, MAX_PRIORITY, passing, read_delay, resent
from mqdelay.backends.rabbitmq.routing import Router
from mqdelay.backends.rabbitmq.topology import TO_HEADER, Part

_log = logging.getLogger("mqdelay")
_clock = Clock()

_SILENCE = "the broker does not answer"
_RETRY_PAUSE_SECONDS = 0.1
_SWEEP_EVERY_SECONDS = 5.0
_SWEEP_LIMIT = 200
_TRUST_DECLARATIONS_SECONDS = 60.0


class Disconnected(MqdelayError):
    """The user's connection is gone, and it is for them to make another."""


class Letter(NamedTuple):
    routing_key: str
    body: bytes
    properties: BasicProperties


class Line(DeclaringChannel, Protocol):
    """A channel. Its calls raise `BrokerRefusal`, `Disconnected` or `TimeoutError`."""

    @property
    def is_open(self) -> bool: ...

    async def confirm(self) -> None: ...

    async def publish(self, exchange: str, letter: Letter) -> bool:
        """Whether the broker took it."""

    async def get(self, queue: str) -> tuple[int, Letter] | None:
        """The next message, with its delivery tag."""

    async def ack(self, tag: int) -> None: ...


class Driver(Protocol):
    async def channel(self) -> Line: ...

    def within(self, seconds: float) -> AbstractAsyncContextManager[object]:
        """Raises `TimeoutError` when they are up."""

    def alone(self) -> AbstractAsyncContextManager[object]:
        """Holds off the other calls on this connection."""

    async def pause(self, seconds: float) -> None: ...


class Job(NamedTuple):
    """A checked message."""

    router: Router
    to: str
    due_ms: int
    letter: Letter

    @classmethod
    def check(
        cls,
        forwarder: Forwarder,
        letter: Letter,
        delay: Duration | None,
        at: datetime | None,
        namespace: str,
    ) -> "Job":
        _refuse_steering(letter.properties)
        due_ms = due_time(delay, at, _clock)
        if not isinstance(letter.routing_key, str) or len(letter.routing_key.encode()) > MAX_LABEL_BYTES:
            raise InvalidArgument(f"the routing key must be text of at most {MAX_LABEL_BYTES} bytes")
        try:
            properties = passing(letter.properties, due_ms)
            properties.message_id = properties.message_id or secrets.token_hex(16)
            properties.encode()
        except Exception as error:  # pika raises many kinds.
            raise InvalidArgument(f"the message's properties cannot be sent: {error}") from None
        return cls(_router(namespace), forwarder.to, due_ms, letter._replace(properties=properties))


@dataclass(slots=True)
class _Progress:
    """What giving up now would mean."""

    failure: type[PublishError] = NotSent
    reason: str = _SILENCE


class Courier:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._declarer = Declarer(driver)
        self._trusted_until = 0.0
        self._line: Line | None = None
        self._next_sweep: dict[Router, float] = {}

    async def deliver(self, job: Job, seconds: float) -> Receipt:
        id, progress = str(job.letter.properties.message_id), _Progress()
        deadline = time.monotonic() + seconds
        try:
            async with self._driver.within(seconds):
                await self._send(job, progress)
        except TimeoutError:
            raise progress.failure(id, f"{progress.reason} (gave up after {seconds:g}s)") from None
        except MqdelayError as error:
            raise progress.failure(id, str(error)) from None
        if (left := deadline - time.monotonic()) > seconds / 2:  # Otherwise a later call sweeps.
            await self._sweep_if_due(job.router, left)
        return Receipt(id, to_datetime(job.due_ms))

    async def _send(self, job: Job, progress: _Progress) -> None:
        route = job.router.route(job.to, _clock.wait_until(job.due_ms))
        properties = job.letter.properties
        properties.headers = {**(properties.headers or {}), **route.headers}
        # A wrong user_id closes its channel, and aiormq may then cost the user their connection.
        shared, resent = properties.user_id is None, False
        while True:
            try:
                await self._declare(route.needs)
                async with self._confirming(shared) as line:
                    progress.failure = OutcomeUnknown
                    if await line.publish(route.exchange, job.letter):
                        return
                # A queue refuses messages for a moment while another client is declaring it.
                progress.failure = OutcomeUnknown if resent else Refused
                progress.reason = "the broker does not accept it: a policy may have capped a queue's length"
            except Unavailable as error:
                progress.reason = str(error)
            except BrokerRefusal as refusal:
                if refusal.code == NOT_FOUND:
                    self._declarer.declared.clear()
                elif not shared:
                    progress.failure = Refused
                    raise
                # It may have been another message's fault: a channel to itself will tell.
                shared, resent, progress.reason = False, True, str(refusal)
            await self._driver.pause(_RETRY_PAUSE_SECONDS)

    async def _declare(self, parts: Sequence[Part]) -> None:
        declared = self._declarer.declared
        if time.monotonic() > self._trusted_until:
            self._trusted_until = time.monotonic() + _TRUST_DECLARATIONS_SECONDS
            declared.clear()
        if any(part.name not in declared for part in parts):
            async with self._driver.alone():
                await self._declarer.declare(part for part in parts if part.name not in declared)

    @asynccontextmanager
    async def _confirming(self, shared: bool) -> AsyncIterator[Line]:
        async with self._driver.alone():
            line = self._line
            if not (shared and line and line.is_open):
                line = await self._driver.channel()
                await line.confirm()
                if shared:
                    self._line = line
        try:
            yield line
        finally:
            if not shared:
                await line.release()

    async def _sweep_if_due(self, router: Router, seconds: float) -> None:
        """There may be no worker to look after parked messages, and an adapter runs only when called."""
        if time.monotonic() < self._next_sweep.get(router, 0):
            return
        self._next_sweep[router] = time.monotonic() + _SWEEP_EVERY_SECONDS
        try:
            async with self._driver.within(seconds):
                await self._sweep(router)
        except (MqdelayError, TimeoutError) as error:
            _log.warning("Cannot look after parked messages: %s", str(error) or _SILENCE)
            self._declarer.declared.clear()
            if isinstance(error, BrokerRefusal) and error.code == ACCESS_REFUSED:
                self._next_sweep[router] += 600

    async def _sweep(self, router: Router) -> None:
        line, parked, mended = await self._driver.channel(), router.topology.parked, set[Part]()
        try:
            depth = (await line.request("queue_declare", queue=parked, passive=True)).message_count
            for _ in range(min(depth, _SWEEP_LIMIT)):
                if (taken := await line.get(parked)) is None:
                    return
                tag, letter = taken
                # What is not for an exchange, or cannot go on, returns to the queue with the channel's close.
                with suppress(wire.Unreadable, InvalidArgument, ConfigurationError):
                    headers = letter.properties.headers or {}
                    if Forwarder.parse(to := str(headers.get(TO_HEADER))) and wire.DUE_HEADER in headers:
                        due_ms, parts = wire.due_time(headers, 0), list(router.parts_named_in(headers))
                        self._declarer.declared -= {part.name for part in parts if part not in mended}
                        mended.update(parts)
                        await self._declare(parts)
                        letter = letter._replace(properties=resent(letter.properties, due_ms))
                        await self._send(Job(router, to, due_ms, letter), _Progress())
                        await line.ack(tag)
        finally:
            await line.release()


def courier_of(connection: object, new_driver: Callable[[], Driver]) -> Courier:
    """It is kept on the connection, so that it lives exactly as long."""
    state = vars(connection)
    courier: Courier = state.get("_mqdelay") or state.setdefault("_mqdelay", Courier(new_driver()))
    return courier


@lru_cache
def _router(namespace: str) -> Router:
    return Router(check_namespace(namespace))


def _refuse_steering(properties: BasicProperties) -> None:
    headers = properties.headers or {}
    if properties.expiration is not None:
        raise InvalidArgument(
            "an expiration would cut the delay short: set a message-ttl on the consumers' queues instead"
        )
    if (properties.priority or 0) > MAX_PRIORITY:
        raise InvalidArgument(f"a priority over {MAX_PRIORITY} would hold up other delayed messages")
    if "BCC" in headers:
        raise InvalidArgument("a BCC header does not survive the wait: use CC, or publish once for each key")
    if read_delay(headers.get(DELAY_HEADER)) != 0:
        raise InvalidArgument("remove the x-delay header, and use delay= or at=")
