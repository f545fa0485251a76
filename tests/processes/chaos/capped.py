"""Trials in a process that may gain only so much memory: python -m tests.processes.chaos.capped TRIAL URL."""

import asyncio
import resource
import sys
from pathlib import Path

from mqdelay import Client, InvalidArgument, PublishError, Topic, Worker
from mqdelay.admin import Admin

MB = 2**20
RAW = Topic("order", bytes)


def cap_memory(megabytes):
    pages = int(Path("/proc/self/statm").read_text().split()[5])
    limit = pages * resource.getpagesize() + megabytes * MB
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


async def refuse(mq):
    """Print the name of each input that was not refused."""
    loop = []
    loop.append(loop)
    inputs = {
        "big bytes": {"body": bytes(64 * MB)},
        "big buffer": {"body": bytearray(64 * MB)},
        "big text": {"body": "x" * 64 * MB},
        "big text inside": {"body": {"report": ["x" * 4 * MB]}},
        "deep list": {"body": nested(100_000)},
        "deep JSON": {"body": b"[" * MB},
        "list in itself": {"body": loop},
        "big header": {"body": 1, "headers": {"h": "x" * 64 * MB}},
        "deep header": {"body": 1, "headers": {"h": nested(100_000)}},
        "many headers": {"body": 1, "headers": dict.fromkeys(map(str, range(100_000)), 1)},
        "big key": {"body": 1, "key": "x" * 64 * MB},
        "big id": {"body": 1, "id": "x" * 64 * MB},
        "big delay": {"body": 1, "delay": "1" * 64 * MB + "s"},
    }
    cap_memory(32)
    for name, arguments in inputs.items():
        try:
            await mq.publish("order", **arguments)
        except InvalidArgument as error:
            assert len(str(error)) < 1000, name
        else:
            print(name)


async def receive(mq):
    """Print how many deeply nested bodies went to dead letters, once an ordinary one has been handled."""
    worker, handled = Worker("a"), asyncio.Event()
    worker.on("order")(lambda message: loop.call_soon_threadsafe(handled.set))
    loop = asyncio.get_running_loop()
    cap_memory(64)
    async with worker.running(mq):
        for body in (b"[" * MB, b'{"a":' * (MB // 5), b"[" * (MB // 2) + b"]" * (MB // 2), b"1"):
            await mq.publish(RAW, body)
        await handled.wait()
    print(len(await Admin(mq).dead_letters(worker)))


async def flood(mq):
    """Once the server is stalled, offer it twice the cap as fast as it goes. Print how many it confirmed."""

    async def confirmed(body):
        try:
            return bool(await mq.publish(RAW, body, delay="1h"))
        except PublishError:
            return False

    async def keep_publishing():
        return sum([await confirmed(b"x" * MB) for _ in range(16)])

    while not await confirmed(b""):
        pass
    print("connected", flush=True)
    await asyncio.to_thread(input)
    cap_memory(256)
    print(sum(await asyncio.gather(*(keep_publishing() for _ in range(32)))))


async def main(trial, url):
    mq = Client(url, timeout="500ms" if trial == "flood" else "10s")
    await {"refuse": refuse, "receive": receive, "flood": flood}[trial](mq)
    await mq.close()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
