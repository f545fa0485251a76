"""The broker's time, so that its stamps on messages are never compared with another machine's clock."""

import time
from contextlib import aclosing
from datetime import datetime
from typing import Any, NamedTuple

from pika import BasicProperties

from mqdelay._model.clock import to_epoch_ms
from mqdelay.backends.rabbitmq.sending.publisher import Publisher
from mqdelay.backends.rabbitmq.topology.resources import Binding, Exchange, Queue, ResourceSet, Topology
from mqdelay.backends.rabbitmq.topology.strategy import Route
from mqdelay.backends.rabbitmq.transport.connector import Connector
from mqdelay.backends.rabbitmq.transport.scan import scan_queue

_STAMP_PRECISION_MS = 1000
_TRIES = 3


class Stamp(NamedTuple):
    """What the broker writes on a message as it expires in a queue."""

    time_ms: int
    """Rounded down to a second."""
    entry: dict[Any, Any]

    @classmethod
    def find(cls, properties: BasicProperties, queue: str) -> "Stamp | None":
        """None unless `queue` is the last that the message left."""
        match (properties.headers or {}).get("x-death"):
            case [{"queue": name, "count": 1, "time": datetime() as at} as entry, *_] if name == queue:
                return cls(to_epoch_ms(at), entry)
        return None


def clock_resources(topology: Topology) -> ResourceSet:
    """AMQP cannot ask the time, but a message that expires at once comes back with it."""
    exchange = Exchange(topology.name("clock"), "direct")
    onward = {"x-dead-letter-exchange": exchange.name, "x-dead-letter-routing-key": "answer"}
    ask = Queue(topology.name("clock.ask"), {"x-queue-type": "classic", "x-message-ttl": 0, **onward})
    answer = Queue(topology.name("clock.answer"), {"x-queue-type": "classic", "x-max-length": 1})
    bindings = (Binding(exchange.name, ask, "ask"), Binding(exchange.name, answer, "answer"))
    return ResourceSet(exchange.name, (exchange, ask, answer, *bindings))


class BrokerClock:
    def __init__(self, topology: Topology, connector: Connector, publisher: Publisher) -> None:
        self._topology = topology
        self._route = Route(topology.name("clock"), {}, (clock_resources(topology),), mandatory=True)
        self._connector = connector
        self._publisher = publisher
        self._offset_ms: float | None = None

    def now_ms(self) -> int | None:
        """The broker's time at the least: up to a second short. None until it is known."""
        return None if self._offset_ms is None else int(time.monotonic() * 1000 + self._offset_ms)

    def since(self, stamp: Stamp) -> int:
        """How long ago it was at the least: up to two seconds short, or 0 until the time is known."""
        now_ms = self.now_ms()
        return 0 if now_ms is None else max(0, now_ms - stamp.time_ms - _STAMP_PRECISION_MS)

    async def set(self) -> None:
        for _ in range(_TRIES):  # Another bridge may be holding the answer.
            await self._publisher.publish("ask", b"", BasicProperties(), 0, lambda _: self._route)
            async with aclosing(scan_queue(self._connector, self._topology.name("clock.answer"))) as pages:
                async for page in pages:
                    page[-1].ack()
                    if stamp := Stamp.find(page[-1].properties, self._topology.name("clock.ask")):
                        self._offset_ms = stamp.time_ms - time.monotonic() * 1000
                        return
