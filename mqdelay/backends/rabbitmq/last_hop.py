"""Delivering due messages to a user's exchange, and setting aside those that no queue takes.

The broker cannot do that alone: a queue keeps what it cannot dead-letter, and stalls at 32 such messages.
"""

import asyncio
import logging
import shlex
import time
from collections import Counter
from collections.abc import Coroutine
from typing import Any

from pika import BasicProperties

from mqdelay._model.errors import ConfigurationError, MqdelayError
from mqdelay._runtime.backoff import Backoff
from mqdelay._runtime.read_ahead import ReadAhead
from mqdelay._runtime.supervision import Outage
from mqdelay._runtime.tasks import cancel_and_wait, spawn
from mqdelay.backends.rabbitmq.broker import Broker
from mqdelay.backends.rabbitmq.sending.offers import Offers
from mqdelay.backends.rabbitmq.topology import wire
from mqdelay.backends.rabbitmq.topology.forwarder import KEEP_HEADER, Forwarder, kept_resources
from mqdelay.backends.rabbitmq.topology.pass_through import resent
from mqdelay.backends.rabbitmq.topology.strategy import Route
from mqdelay.backends.rabbitmq.transport.reader import Received
from mqdelay.backends.rabbitmq.transport.subscription import QueueSubscription

_log = logging.getLogger("mqdelay")

_FIRST_PREFETCH = 8
_LOG_EVERY_SECONDS = 60.0
_MOST_KEYS_LOGGED = 10
# A forwarder passes on by itself whatever its consumer has no room for, so the limit is in bytes.
_FORWARDER_PREFETCH = 65_535
_MOST_FORWARDER_BYTES = 64 * 1024 * 1024
_BYTES_BESIDE_THE_BODY = 4096


class Window:
    """The messages that a reader is working on. It reads further ahead once it has seen their size."""

    def __init__(self) -> None:
        self.reader: QueueSubscription | None = None
        self.bytes = 0
        self.tasks: set[asyncio.Task[None]] = set()
        self._read_ahead: ReadAhead | None = ReadAhead(_FIRST_PREFETCH)
        self.prefetch = _FIRST_PREFETCH

    def is_healthy(self, outage: Outage) -> bool:
        """An outage counts only while there is work: another process may have finished what failed here."""
        return self.reader is None or (self.reader.healthy and not (outage.ongoing and self.tasks))

    def fix(self, prefetch: int) -> None:
        """Keep to this size from now on."""
        self._read_ahead = None
        self._resize(prefetch)

    def run(self, work: Coroutine[Any, Any, None], size: int) -> asyncio.Task[None]:
        def on_done(task: asyncio.Task[None]) -> None:
            self.tasks.discard(task)
            self.bytes -= size
            if self._read_ahead and self._read_ahead.note_run(0, size):
                self._resize(_FIRST_PREFETCH + self._read_ahead.count)

        self.tasks.add(task := spawn(work, "forwarding"))
        task.add_done_callback(on_done)
        self.bytes += size
        if self._read_ahead and self._read_ahead.note_waiting(self.bytes, size):
            self._resize(_FIRST_PREFETCH + self._read_ahead.count)
        return task

    async def close(self, seconds: float) -> None:
        """Give the work this long to end. The broker takes back the rest."""
        try:
            if self.reader and seconds:
                await self.reader.stop()
                if self.tasks:
                    await asyncio.wait(self.tasks, timeout=seconds)
        finally:
            await cancel_and_wait(*self.tasks)
            if self.reader:
                await self.reader.close()

    def _resize(self, prefetch: int) -> None:
        if prefetch != self.prefetch and self.reader:
            self.reader.resize(prefetch)
        self.prefetch = prefetch


class LastHop:
    """For one exchange. It reads the exchange's outlet, and any of its forwarders.

    Both dead-letter to the exchange, so to reject a message is to leave it to the broker. That is done
    when a queue is full, since the broker tries again without a second copy for the other queues.
    """

    def __init__(self, broker: Broker, exchange: str, *, drop_unroutable: bool = False) -> None:
        self.counts = Counter[str]()
        self._broker = broker
        self._exchange = exchange
        self._drops = drop_unroutable
        self._offers = Offers(broker.outbound, exchange)
        topology = broker.router.topology
        kept = kept_resources(topology, exchange)
        self._to_kept = Route(kept.name, {KEEP_HEADER: "yes"}, (topology.core, kept), mandatory=True)
        self._windows: dict[Forwarder, Window] = {}
        self._next_log_at = 0.0
        self._logged_keys: set[str] = set()
        self._outage = Outage(f"Cannot deliver to exchange {exchange!r}, and will keep trying")

    @property
    def healthy(self) -> bool:
        outlets = (window for forwarder, window in self._windows.items() if forwarder.bridged)
        return all(window.is_healthy(self._outage) for window in outlets)

    async def check(self) -> None:
        await self._broker.outbound.retry(self._offers.check)

    async def read(self, forwarder: Forwarder) -> None:
        """Start to deliver its messages, unless that has begun."""
        if forwarder in self._windows:
            return
        topology, window = self._broker.router.topology, Window()
        resources = forwarder.resources(topology)

        def receive(received: Received) -> None:
            if forwarder.bridged:
                window.run(self._from_outlet(received), len(received.body))
            elif window.bytes < _MOST_FORWARDER_BYTES and self._broker.outbound.blocked_seconds() is None:
                window.run(self._from_forwarder(received), len(received.body) + _BYTES_BESIDE_THE_BODY)
            else:
                received.reject()

        if not forwarder.bridged:
            window.fix(_FORWARDER_PREFETCH)
        window.reader = QueueSubscription(
            self._broker.forwarding, [topology.core, resources], resources.name, window.prefetch, receive
        )
        await window.reader.start()
        self._windows[forwarder] = window

    async def deliver(self, received: Received, *, may_drop: bool = True) -> bool:
        """Ack it once it is delivered, set aside or dropped. Returns False if a queue refused it."""
        key, body = received.routing_key, received.body
        answer = await self._offers.offer(key, body, properties_of(received))
        if answer == "refused":
            return False
        if answer == "taken":
            self.counts["delivered"] += 1
        elif self._drops and may_drop:
            self.counts["dropped"] += 1
        else:
            await self.set_aside(received, "no queue is bound for it")
        received.ack()
        return True

    async def set_aside(self, received: Received, reason: str) -> None:
        key, properties = received.routing_key, properties_of(received)
        await self._broker.publisher.publish(key, received.body, properties, 0, lambda _: self._to_kept)
        self.counts["set_aside"] += 1
        if time.monotonic() >= self._next_log_at:
            self._next_log_at = time.monotonic() + _LOG_EVERY_SECONDS
            self._logged_keys.clear()
        if key not in self._logged_keys and len(self._logged_keys) < _MOST_KEYS_LOGGED:
            self._logged_keys.add(key)
            _log.warning(
                "A message for exchange %r with routing key %r was set aside in %s, since %s. "
                "To deliver it once a queue is bound, run `mqdelay kept release %s`. "
                "This process has set aside %d, and names up to %d routing keys a minute",
                *(self._exchange, key, self._to_kept.exchange, reason, shlex.quote(self._exchange)),
                *(self.counts["set_aside"], _MOST_KEYS_LOGGED),
                extra={"topic": key, "message_id": properties.message_id},
            )

    async def close(self, seconds: float) -> None:
        await asyncio.gather(*(window.close(seconds) for window in self._windows.values()))
        self._offers.close()

    async def _from_outlet(self, received: Received) -> None:
        backoff = Backoff()
        while received.held:
            try:
                if not await self.deliver(received):
                    received.reject()
                self._outage.end()
            except wire.Unreadable:
                received.reject()
            except MqdelayError as error:
                if isinstance(error, ConfigurationError) and "access to topic" in str(error):
                    received.reject()  # This user may not use some routing key, and the broker may.
                else:
                    self._outage.begin(error)
                    await backoff.pause()

    async def _from_forwarder(self, received: Received) -> None:
        try:
            await self.deliver(received, may_drop=False)  # Its publisher chose `keep`.
        except (MqdelayError, wire.Unreadable) as error:
            _log.debug("A message for exchange %r is left to the broker: %s", self._exchange, error)
        received.reject()  # Unless it was acked.


def properties_of(received: Received) -> BasicProperties:
    return resent(received.properties, wire.due_time(received.properties.headers or {}, 0))
