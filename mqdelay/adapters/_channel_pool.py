"""Publishing with one message to a channel at a time, so that whatever the broker answers is about it."""

from collections.abc import Awaitable, Callable

from mqdelay._model.errors import OutcomeUnknown
from mqdelay.adapters._driver import AmqpMessage, DriverChannel, Progress
from mqdelay.backends.rabbitmq.topology.strategy import Route


class ChannelPool:
    def __init__(self, open_channel: Callable[[], Awaitable[DriverChannel]]) -> None:
        self._open_channel = open_channel
        self._idle: list[DriverChannel] = []
        self._abandoned: list[DriverChannel] = []

    async def publish(self, route: Route, amqp_message: AmqpMessage, progress: Progress) -> bool:
        while self._abandoned:
            await self._abandoned.pop().release()
        while self._idle and not self._idle[-1].is_open:
            self._idle.pop()
        is_new = not self._idle
        channel = await self._open_channel() if is_new else self._idle.pop()
        try:
            if is_new:
                await channel.confirm()
            progress.failure = OutcomeUnknown
            taken = await channel.publish(route, amqp_message)
        except BaseException:
            # A late answer would pass for the next publish's. This call has no time left to close it.
            self._abandoned.append(channel)
            raise
        self._idle.append(channel)
        return taken
