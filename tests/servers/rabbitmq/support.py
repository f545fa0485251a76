"""Looking at a broker through aio-pika, which shares no code with the product."""

from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import aio_pika

from tests.support import eventually


@asynccontextmanager
async def outsider(site):
    async with await aio_pika.connect(site.url.partition("?")[0]) as connection:
        yield await connection.channel()


async def depth(site, queue):
    """None if there is no such queue."""
    async with outsider(site) as channel:
        try:
            return (await channel.declare_queue(queue, passive=True)).declaration_result.message_count
        except aio_pika.exceptions.ChannelNotFoundEntity:
            return None


async def wait_for_depth(site, queue, count):
    """One look is not enough: the broker says 0 of a queue that is busy."""

    async def reached():
        return await depth(site, queue) == count

    await eventually(reached)


def set_policy(server, site, pattern, definition):
    policy = {"pattern": pattern, "definition": definition, "apply-to": "queues"}
    server.api("PUT", f"policies{urlsplit(site.url).path}/test", policy)
