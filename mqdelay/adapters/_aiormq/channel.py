"""Never cancels a request to aiormq, and closes a channel only once its last request is answered.

aiormq closes the channel of a cancelled request. If the broker is closing it too, the second answer
comes after the number has gone to a new channel, and that ends the connection.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from functools import cache, partial
from typing import Any, TypeVar, cast

from aiormq import Channel, spec
from aiormq.abc import AbstractConnection

from mqdelay._runtime.tasks import excuse
from mqdelay.adapters._aiormq.pipeline import Pipeline
from mqdelay.adapters._aiormq.translation import for_pika, translated
from mqdelay.adapters._driver import AmqpMessage, Disconnected
from mqdelay.backends.rabbitmq.topology.strategy import Route

T = TypeVar("T")

# aiormq queues ten frames. Past that it leaves a channel's close unanswered, which ends the connection.
REQUESTS_AT_ONCE = 8
_CLOSE_TIMEOUT_SECONDS = 1.0


class Requests:
    """Those of one connection, each in a task of its own."""

    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(REQUESTS_AT_ONCE)
        self._tasks: set[asyncio.Task[Any]] = set()

    async def start(self, request: Callable[[], Awaitable[T]]) -> asyncio.Task[T]:
        """The request keeps its turn until it is answered, even if its caller has given up."""

        async def run() -> T:
            with translated():
                return await request()

        await self._turns.acquire()
        task = self.detach(run())
        task.add_done_callback(lambda _: self._turns.release())
        return task

    def detach(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work, name="mqdelay adapter")
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        excuse(task)
        return task


class AiormqChannel:
    _channel: Channel
    pipeline: Pipeline

    def __init__(self, requests: Requests) -> None:
        self._requests = requests
        self._opened = False
        self._last_request: asyncio.Task[Any] | None = None

    @property
    def is_open(self) -> bool:
        return self._opened and not self._channel.is_closed

    async def open(self, connection: AbstractConnection) -> None:
        async def request() -> None:
            if connection.is_closed:
                raise Disconnected("the connection is closed")
            self._channel = cast(Channel, await connection.channel())
            self.pipeline = Pipeline(self._channel)
            self._opened = True

        await self._call(request)

    async def confirm(self) -> None:
        """aiormq opens a channel with confirms on."""

    async def request(self, method: str, **arguments: Any) -> Any:
        return await self._call(partial(self._channel.rpc, _frame_type(method)(**arguments)))

    send = request

    async def publish(self, route: Route, amqp_message: AmqpMessage) -> bool:
        return await self._call(partial(self.pipeline.publish, route, amqp_message))

    async def get(self, queue: str) -> tuple[int, AmqpMessage] | None:
        taken: Any = await self._call(partial(self._channel.basic_get, queue))
        if taken.delivery_tag is None:
            return None
        return taken.delivery_tag, AmqpMessage(
            taken.routing_key, taken.body, for_pika(taken.header.properties)
        )

    async def touch(self, queue: str) -> None:
        async def request() -> None:
            # What `basic_get` does, which would refuse a forwarder's name.
            self._channel.getter = taken = self._channel.create_future()
            try:
                await self._channel.rpc(_frame_type("basic_get")(queue=queue))
                frame, _ = await taken
            finally:
                taken.cancel()
            if isinstance(frame, spec.Basic.GetOk):
                await self._channel.basic_nack(cast(int, frame.delivery_tag), requeue=True)

        await self._call(request)

    async def ack(self, tag: int) -> None:
        await self._call(partial(self._channel.basic_ack, tag))

    async def reject(self, tag: int) -> None:
        await self._call(partial(self._channel.basic_reject, tag, requeue=False))

    async def release(self) -> None:
        closing = self._requests.detach(self._close_once_answered(self._last_request))
        caller = asyncio.current_task()
        if caller and not caller.cancelling():  # One that is out of time does not wait.
            await asyncio.wait([closing], timeout=_CLOSE_TIMEOUT_SECONDS)

    async def _call(self, request: Callable[[], Awaitable[T]]) -> T:
        task = await self._requests.start(request)
        self._last_request = task
        await asyncio.wait([task])  # Unlike awaiting the task, this does not pass a cancellation on.
        return task.result()

    async def _close_once_answered(self, request: asyncio.Task[Any] | None) -> None:
        if request:
            await asyncio.wait([request])
        if self.is_open:
            await self._call(self._channel.close)


@cache
def _frame_type(method: str) -> Any:
    """`queue_declare` as `Queue.Declare`, without aiormq's ban on `*` and `%` in names. RabbitMQ has none."""
    amqp_class, name = method.title().split("_")
    return type(name, (getattr(getattr(spec, amqp_class), name),), {"validate": lambda _: None})
