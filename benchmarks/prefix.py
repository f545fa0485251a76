"""Cancelling by prefix, at two sizes: python -m benchmarks.prefix [SERVER ...]"""

import argparse
import asyncio
import tempfile
import time

from benchmarks import machine
from benchmarks.servers import Servers
from mqdelay import Client, Outgoing
from mqdelay.admin import Admin

SERVERS = ("rabbitmq", "redis", "postgres", "sqlite", "memory")
FEW = 10


async def milliseconds(call):
    began = time.perf_counter()
    await call
    return (time.perf_counter() - began) * 1000


async def measure(url, size):
    topic = f"bench{size}"
    async with Client(url) as mq, Client(url) as other:
        for prefix, count in [("few", FEW), ("many", size - FEW)]:
            await mq.publish_many(Outgoing(topic, n, key=f"{prefix}:{n}", delay="1d") for n in range(count))
        await other.publish(topic, 0, key="spared", delay="1d")
        await mq.cancel(topic, prefix="none:")  # Opens the connections that the others use.
        few_ms = await milliseconds(mq.cancel(topic, prefix="few:"))
        cancel, slowest_ms = asyncio.create_task(milliseconds(mq.cancel(topic, prefix="many:"))), 0
        while not cancel.done():
            both = (client.publish(topic, 0, key="spared", delay="1d") for client in (mq, other))
            slowest_ms = max(slowest_ms, await milliseconds(asyncio.gather(*both)))
        assert [pending.key for pending in await Admin(mq).waiting(topic)] == ["spared"]
    return few_ms, await cancel, slowest_ms


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("servers", nargs="*", metavar="SERVER", help=f"By default {', '.join(SERVERS)}.")
    parser.add_argument("--keys", type=int, default=10_000, help="The smaller size.")
    options = parser.parse_args()
    print(machine.describe())
    print(f"| Server | Keys | Cancel {FEW}, ms | Cancel the rest, ms | Slowest publish meanwhile, ms |")
    print("|---|---|---|---|---|")
    with Servers() as servers, tempfile.TemporaryDirectory() as folder:
        for kind in options.servers or SERVERS:
            with servers.empty(kind, folder) as (url, _):
                for size in (options.keys, 10 * options.keys):
                    figures = " | ".join(f"{ms:,.1f}" for ms in asyncio.run(measure(url, size)))
                    print(f"| {kind} | {size:,} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
