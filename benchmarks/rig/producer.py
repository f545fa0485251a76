"""The publishing process. It reads a command from each line of its input, and answers on a line."""

import asyncio
import importlib
import json
import random
import sys
import time

from benchmarks.contenders import URL, journal
from benchmarks.rig.journal import now_ms

IN_FLIGHT = 64
PAYLOAD_BYTES = 200
_FRAME_BYTES = len('{"n":12345,"padding":""}')


async def for_each(items, call, in_flight=IN_FLIGHT):
    """A blocking client never yields, so it makes one call at a time."""

    async def lane():
        for item in remaining:
            await call(item)

    remaining = iter(items)
    await asyncio.gather(*(lane() for _ in range(in_flight)))


async def sleep_until(moment_ms):
    await asyncio.sleep(moment_ms / 1000 - time.time())


class Producer:
    """`span` is the arguments of a `range` of message numbers."""

    def __init__(self, send):
        self._send = send
        self._padding = "x" * (PAYLOAD_BYTES - _FRAME_BYTES)

    def _publish(self, n, due_ms, keyed=False):
        journal.due_ms[n] = due_ms
        payload = {"n": n, "padding": self._padding}
        return self._send(payload, due_ms, key=str(n)) if keyed else self._send(payload, due_ms)

    async def pad_to(self, size):
        self._padding = "x" * (size - _FRAME_BYTES)

    async def at(self, span, due_ms, step_ms=0, keyed=False, stop_ms=None):
        """As fast as it can, due from `due_ms` on. Returns how many it sent before `stop_ms`."""
        sent = 0

        def in_time():
            nonlocal sent
            for n in range(*span):
                if stop_ms and now_ms() >= stop_ms:
                    return
                sent += 1
                yield n

        await for_each(in_time(), lambda n: self._publish(n, due_ms + (n - span[0]) * step_ms, keyed))
        return sent

    async def after(self, span, delay_ms, in_flight=IN_FLIGHT, keyed=False):
        lanes = getattr(self._send, "for_each", for_each)  # A sender may bring threads.
        await lanes(range(*span), lambda n: self._publish(n, now_ms() + delay_ms, keyed), in_flight)

    async def each_after(self, span, delays_ms):
        await for_each(range(*span), lambda n: self._publish(n, now_ms() + delays_ms[n - span[0]]))

    async def own(self, name, **arguments):
        """A command that only this contender has."""
        return await getattr(self._send, name)(**arguments)

    async def paced(self, span, rate, delays_ms):
        async def publish(n):
            await self._publish(n, now_ms() + seeded.randint(*delays_ms))

        seeded, start_ms = random.Random(0), now_ms()
        async with asyncio.TaskGroup() as group:
            for index, n in enumerate(range(*span)):
                await sleep_until(start_ms + index * 1000 / rate)
                group.create_task(publish(n))

    async def key_history(self, paid, waiting):
        from benchmarks.workloads.key_history import measure

        return await measure(URL, paid, waiting)


async def serve(contender):
    async with importlib.import_module(f"benchmarks.contenders.{contender}").sender() as send:
        producer = Producer(send)
        while line := await asyncio.to_thread(sys.stdin.readline):
            command, arguments = json.loads(line)
            started, cpu = time.perf_counter(), time.process_time()
            result = await getattr(producer, command)(**arguments)
            answer = [result, time.perf_counter() - started, time.process_time() - cpu]
            print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1]))
