"""Reading a queue for as long as it takes, through outages and deletions."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress

from mqdelay._contract.delivery import Delivery
from mqdelay._model.errors import MqdelayError
from mqdelay._runtime.batching import SharedCall
from mqdelay._runtime.deadlines import deadline
from mqdelay._runtime.supervision import BackgroundLoop
from mqdelay.backends.rabbitmq.topology.resources import ResourceSet
from mqdelay.backends.rabbitmq.transport.connector import Connector
from mqdelay.backends.rabbitmq.transport.reader import Reader, Received

# Without it the broker takes a message back from a handler after 30 minutes. It works from RabbitMQ 4.3.
_CONSUMER_ARGUMENTS = {"x-consumer-timeout": 24 * 3_600_000}
_OBEYS_CONSUMER_ARGUMENTS = (4, 3)
_IDLE_SECONDS = 60.0


class QueueSubscription:
    """The contract's `Subscription`, in terms of raw messages."""

    def __init__(
        self,
        connector: Connector,
        resource_sets: Sequence[ResourceSet],
        queue: str,
        capacity: int,
        receive: Callable[[Received], None],
    ) -> None:
        self._connector = connector
        self._resource_sets = resource_sets
        self._queue = queue
        self._capacity = self._prefetch = capacity
        self._receive = receive
        self._reader: Reader | None = None
        self._changed = asyncio.Event()
        self._ping = SharedCall(self._ask_the_broker)
        self._loop = BackgroundLoop(
            f"reader of {queue}", self._step, outage=f"Cannot read {queue}, and will keep trying"
        )

    @property
    def healthy(self) -> bool:
        return self._reader is not None and self._reader.channel.pika.is_open

    @property
    def stopped(self) -> bool:
        return not self._loop.running

    async def start(self) -> None:
        await self._connector.retry(lambda: self._open(redeclare=False))
        self._loop.start()

    def resize(self, capacity: int) -> None:
        self._capacity = capacity
        self._changed.set()

    def keep_while_blocked(self, started: Callable[[], Sequence[Delivery]]) -> None:
        """Heartbeats stop, and the broker takes everything back."""

    async def regain(self, delivery: Delivery) -> None:
        """It cannot be got back. But a connection that the broker has given up fails a round trip."""
        if delivery.held:
            async with deadline(self._connector.timeout, "the broker"):
                await self._ping()

    async def stop(self) -> None:
        await self._loop.stop()
        if self._reader:
            with suppress(MqdelayError):
                await self._reader.stop()

    async def close(self) -> None:
        await self._loop.stop()
        if self._reader:
            await self._reader.close()

    async def _ask_the_broker(self) -> None:
        if self._reader:
            await self._reader.channel.request("basic_qos", prefetch_count=self._prefetch)

    async def _open(self, *, redeclare: bool) -> None:
        await self._connector.declare(self._resource_sets, again=redeclare)
        reader = Reader(await self._connector.channel(), self._queue, self._receive)
        reader.channel.closed.add_done_callback(lambda _: self._changed.set())
        if reader.channel.broker_version < _OBEYS_CONSUMER_ARGUMENTS:
            reader.outlast_consumer_timeout()
        try:
            await self._consume(reader)
        except BaseException:
            reader.channel.close()
            raise
        self._reader = reader

    async def _consume(self, reader: Reader) -> None:
        self._prefetch = self._capacity
        # To the broker, a prefetch of 0 means no limit.
        await (reader.start(self._prefetch, _CONSUMER_ARGUMENTS) if self._prefetch else reader.stop())

    async def _stays_idle(self, reader: Reader) -> bool:
        last_tag = reader.last_tag
        self._changed.clear()
        try:
            async with asyncio.timeout(_IDLE_SECONDS):
                await self._changed.wait()
        except TimeoutError:
            return reader.last_tag == last_tag and not reader.unsettled
        return False

    async def _renew(self, reader: Reader) -> None:
        """Deliveries that a partition swallowed count as held until their channel closes."""
        await reader.stop()
        if reader.unsettled:
            await self._consume(reader)
        else:
            await self._open(redeclare=False)
            await reader.close()

    async def _step(self) -> None:
        try:
            if self._reader is None:
                await self._open(redeclare=True)
            elif self._reader.channel.closed.done():
                raise self._reader.channel.closed.result()
            elif self._prefetch != self._capacity:
                await self._consume(self._reader)
            elif await self._stays_idle(self._reader):
                await self._renew(self._reader)
        except Exception:
            if self._reader:
                self._reader.channel.close()
                self._reader = None
            raise
