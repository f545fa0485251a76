"""A publisher that knows only `x-delay`, for `mqdelay bridge` to read."""

import asyncio
from contextlib import asynccontextmanager

from benchmarks.contenders import URL
from benchmarks.contenders.mqdelay import TOPIC
from benchmarks.contenders.pika_loop import answer_to, confirmed_publisher, open_channel
from mqdelay import Client
from mqdelay.admin import Admin

SOURCE, DELAY_MS = "bench", 3_600_000


class DelayHeader:
    def __init__(self, publish, channel):
        self._publish, self._channel = publish, channel

    def __call__(self, payload, _due_ms, key=None):
        keyed = {"x-delay-key": key} if key else {}
        return self._publish(SOURCE, TOPIC, payload, {"x-delay": DELAY_MS, **keyed})

    async def until_backlog_is(self, count):
        while True:
            answer = await answer_to(
                self._channel.queue_declare, queue=f"mqdelay.bridge.{SOURCE}", passive=True
            )
            # A busy queue answers with zeros, so an empty one must also show its bridge.
            if answer.method.message_count == count and (count or answer.method.consumer_count):
                return
            await asyncio.sleep(0.01)

    async def waiting(self):
        async with Client(URL) as client:
            return (await Admin(client).stats()).waiting


@asynccontextmanager
async def sender():
    yield DelayHeader(await confirmed_publisher(), await open_channel())
