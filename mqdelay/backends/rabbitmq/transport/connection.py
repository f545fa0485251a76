"""pika's callbacks as awaitables, and its exceptions as mqdelay's."""

import asyncio
import logging
import re
import ssl
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import pika
import pika.channel
from pika import exceptions, spec
from pika.adapters.asyncio_connection import AsyncioConnection

from mqdelay._model.errors import ConfigurationError, MqdelayError, Unavailable
from mqdelay.backends.rabbitmq.transport.timers import IOServices

ACCESS_REFUSED, NOT_FOUND, PRECONDITION_FAILED = 403, 404, 406

_CLOSE_TIMEOUT_SECONDS = 1.0
# The broker waits 250 ms for a quorum queue's counts, and then answers with zeros.
_BUSY_QUEUE_SECONDS = 0.2


def keep_quiet(channel: pika.channel.Channel) -> None:
    """Keep pika from warning when the broker closes this channel, which is how it says "no such queue".

    Whatever refusal is real trouble reaches the user as an error of mqdelay's.
    """
    vars(channel)["mqdelay_quiet"] = True


def _is_about_no_quiet_channel(record: logging.LogRecord) -> bool:
    return record.levelno != logging.WARNING or not any(
        hasattr(a, "mqdelay_quiet") for a in record.args or ()
    )


logging.getLogger("pika.channel").addFilter(_is_about_no_quiet_channel)


class _PikaChannel(pika.channel.Channel):
    def _on_deliver(self, *frames: Any) -> None:
        # pika warns of deliveries that cross with a close. The broker takes them back, as intended.
        if self.is_open:
            super()._on_deliver(*frames)


class _PikaConnection(AsyncioConnection):
    def _create_channel(self, channel_number: int, on_open_callback: Any) -> pika.channel.Channel:
        channel = _PikaChannel(self, channel_number, on_open_callback)
        keep_quiet(channel)
        return channel


class BrokerRefusal(ConfigurationError):
    """The broker closed a channel over something that was asked of it."""

    def __init__(self, code: int, text: str) -> None:
        super().__init__(code, text)
        self.code = code

    def __str__(self) -> str:
        return str(self.args[1])


class NoAnswer(Unavailable):
    """A request ran out of time, on a connection that is still open."""


class Uncounted(Unavailable):
    """A queue exists, and did not say what it holds."""


class Counts(NamedTuple):
    ready: int
    consumers: int


class Closable:
    def __init__(self, timeout: float) -> None:
        self.closed: asyncio.Future[MqdelayError] = asyncio.get_running_loop().create_future()
        """Ends with the reason."""
        self._timeout = timeout

    async def wait_closed(self, seconds: float | None = None) -> None:
        await asyncio.wait([self.closed], timeout=seconds)

    def _on_closed(self, _: object, reason: BaseException) -> None:
        if not self.closed.done():
            self.closed.set_result(_translate(reason))

    async def _answer(
        self, request: Callable[[Callable[[Any], None]], object], timeout: float | None = None
    ) -> Any:
        """Make a request that takes a callback, and wait for that or for the close that comes instead."""
        answer: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        with suppress(exceptions.ChannelWrongStateError, exceptions.ConnectionWrongStateError):
            request(answer.set_result)
        timeout = timeout or self._timeout
        await asyncio.wait([answer, self.closed], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if answer.done():
            return answer.result()
        raise self.closed.result() if self.closed.done() else NoAnswer("the broker does not answer")


class Channel(Closable):
    pika: pika.channel.Channel
    round_trip: float
    """The quickest that its connection has seen."""

    @property
    def broker_version(self) -> tuple[int, ...]:
        return broker_version(self.pika.connection.server_properties)

    async def open(self, connection: AsyncioConnection) -> None:
        def request(opened: Callable[[Any], None]) -> None:
            self.pika = connection.channel(on_open_callback=opened)
            self.pika.add_on_close_callback(self._on_closed)

        if not connection.is_open:
            raise Unavailable("the connection was lost")
        try:
            await self._answer(request)
        except exceptions.NoFreeChannels:
            raise ConfigurationError("the connection has no channel left: raise channel_max") from None
        except BaseException:
            self.close()
            raise

    async def call(self, method: Callable[..., object], *arguments: Any, **options: Any) -> Any:
        """Call one of `self.pika`'s methods, and return the method frame that answers it."""
        frame = await self._answer(lambda answered: method(*arguments, **options, callback=answered))
        return frame.method

    async def request(self, method: str, **arguments: Any) -> Any:
        return await self.call(getattr(self.pika, method), **arguments)

    async def send(self, method: str, **arguments: Any) -> None:
        with suppress(exceptions.ChannelWrongStateError):
            getattr(self.pika, method)(**arguments)  # With no callback, pika asks for no answer.

    async def release(self) -> None:
        self.close()

    async def count_once(self, queue: str) -> Counts:
        """Zeros may mean that it is busy. Closes the channel if there is no such queue."""
        answer = await self.call(self.pika.queue_declare, queue, passive=True)
        return Counts(answer.message_count, answer.consumer_count)

    async def count(self, queue: str, timeout: float) -> Counts:
        """Ask until the queue itself has answered."""
        deadline = time.monotonic() + timeout
        while (asked := time.monotonic()) < deadline:
            counts = await self.count_once(queue)
            if any(counts) or time.monotonic() - asked < self.round_trip + _BUSY_QUEUE_SECONDS:
                return counts
        raise Uncounted(f"the queue {queue!r} is too busy to be counted")

    async def touch(self, queue: str, timeout: float | None = None) -> None:
        """Have a quorum queue's leader answer a `basic.get`, and give back any message that it brings.

        The broker closes the whole connection if the queue has no leader. Use a channel for this once.
        """

        def request(answered: Callable[[Any], None]) -> None:
            self.pika.add_callback(lambda _: answered(None), [spec.Basic.GetEmpty])
            self.pika.basic_get(queue, lambda _channel, method, *_: answered(method.delivery_tag))

        if tag := await self._answer(request, timeout):
            with suppress(exceptions.ChannelWrongStateError):
                self.pika.basic_nack(tag, requeue=True)

    def give_up(self, reason: MqdelayError) -> None:
        if not self.closed.done():
            self.closed.set_result(reason)
        self.close()

    def close(self) -> None:
        if not (self.pika.is_closed or self.pika.is_closing):
            self.pika.close()


class Connection(Closable):
    _pika: AsyncioConnection

    def __init__(self, timeout: float, silence_timeout: float) -> None:
        super().__init__(timeout)
        self._silence_timeout = silence_timeout
        self.blocked: str | None = None
        """Why the broker has stopped reading what is published."""
        self.blocked_at = 0.0
        """When that began, by the monotonic clock."""
        self._aborted = False
        self._round_trip = timeout

    @property
    def is_open(self) -> bool:
        return self._pika.is_open

    async def open(self, endpoint: pika.URLParameters) -> None:
        def request(opened: Callable[[Any], None]) -> None:
            self._pika = _PikaConnection(endpoint, opened, self._on_closed, self._on_closed, IOServices())
            self._pika.add_on_connection_blocked_callback(self._on_blocked)
            self._pika.add_on_connection_unblocked_callback(self._on_blocked)

        try:
            await self._answer(request)
        except BaseException:
            self.abort("connecting was given up")
            raise

    async def channel(self) -> Channel:
        channel = Channel(self._timeout)
        # Opening a channel asks nothing of any queue, so silence means that the connection is dead.
        alarm = asyncio.get_running_loop().call_later(self._silence_timeout, self._abort_unless_blocked)
        asked = time.monotonic()
        try:
            await channel.open(self._pika)
        finally:
            alarm.cancel()
        channel.round_trip = self._round_trip = min(self._round_trip, time.monotonic() - asked)
        return channel

    def abort(self, reason: str) -> None:
        if not self.closed.done() and not self._aborted:
            self._aborted = True
            # pika has no public way to drop a connection whose peer will not answer a close.
            self._pika._terminate_stream(exceptions.StreamLostError(reason))

    async def close(self) -> None:
        if self.is_open and not self.blocked:
            self._pika.close()
            await self.wait_closed(_CLOSE_TIMEOUT_SECONDS)
        self.abort("the client was closed")
        await self.wait_closed(_CLOSE_TIMEOUT_SECONDS)

    def _abort_unless_blocked(self) -> None:
        if not self.blocked:
            self.abort("the broker does not answer")

    def _on_blocked(self, _: object, frame: Any) -> None:
        if not self.blocked:
            self.blocked_at = time.monotonic()
        self.blocked = getattr(frame.method, "reason", None)


def broker_version(server_properties: Mapping[str, Any] | None) -> tuple[int, ...]:
    """Such as (4, 3)."""
    return tuple(map(int, re.findall("[0-9]+", (server_properties or {}).get("version", ""))[:2]))


def _translate(reason: BaseException) -> MqdelayError:
    if isinstance(reason, exceptions.ChannelClosedByBroker):
        if "replica on the local node" in reason.reply_text:  # A stream, on a node that just started.
            return Unavailable(reason.reply_text)
        return BrokerRefusal(reason.reply_code, reason.reply_text)
    # pika wraps the cause of a failed connection in up to three layers.
    while inner := getattr(reason, "exceptions", [None])[-1] or getattr(reason, "exception", None):
        reason = inner
    if reason.args and isinstance(reason.args[0], BaseException):
        return _translate(reason.args[0])
    text = getattr(reason, "reply_text", None) or str(reason) or type(reason).__name__
    if isinstance(reason, exceptions.AuthenticationError) and "EXTERNAL" in text:
        return ConfigurationError(
            "the broker offers no log-in by certificate: enable the plugin rabbitmq_auth_mechanism_ssl, "
            "and add EXTERNAL to auth_mechanisms"
        )
    if "Login was refused" in text:
        return ConfigurationError(
            "the broker refused the user, its password or its certificate (ACCESS_REFUSED)"
        )
    if not_allowed := re.search(r"NOT_ALLOWED - (.*?)['\"]?(?: \(host=.*)?$", text):
        return ConfigurationError(not_allowed[1])
    is_final = any(mark in text for mark in ("ACCESS_REFUSED", "exchange type"))
    if is_final or isinstance(reason, ssl.SSLCertVerificationError):
        return ConfigurationError(text)
    return Unavailable(text)
