"""Every way to send a delayed message to the queue `inbox.DQ`, behind one call."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import dramatiq
from celery import Celery

from mqdelay._client.client import session_of
from mqdelay._contract.setup import Forwarding
from mqdelay.integrations.celery import install
from mqdelay.integrations.dramatiq import Broker
from tests.servers.adoption.programs import PROGRAMS
from tests.servers.adoption.theirs import Theirs
from tests.support import eventually
from tests.targets import with_options

QUEUE = "inbox.DQ"  # Dramatiq allows no other name.


def on_own_thread(site):
    thread = site.enter_context(ThreadPoolExecutor(1))
    return lambda call: asyncio.wrap_future(thread.submit(call))


async def client(site, timeout):
    mq = await site.client(with_options(site.url, exchange="events"), timeout=timeout)
    return lambda label, ms: mq.publish("order", label, delay=f"{ms}ms")


async def adapter(name, site, timeout):
    program = PROGRAMS[name]()
    await program.open(site, site.url)
    return lambda label, ms, **properties: program.publish(
        json.dumps(label).encode(), properties, delay=f"{ms}ms", timeout=timeout
    )


async def celery(site, timeout):
    app, run = Celery(broker=site.url, set_as_current=False), on_own_thread(site)
    install(app, timeout=timeout)
    site.callback(app.pool.force_close_all)
    options = {"exchange": "events", "routing_key": "order", "declare": []}
    return lambda label, ms, **properties: run(
        partial(app.send_task, "job", [label], countdown=ms / 1000, **options, **properties)
    )


async def dramatiq_broker(site, timeout):
    broker, run = Broker(url=site.url, middleware=[], timeout=timeout), on_own_thread(site)
    site.push_async_callback(run, broker.close)
    return lambda label, ms: run(
        partial(broker.enqueue, dramatiq.Message("inbox", "job", (label,), {}, {}), delay=ms)
    )


async def bridge(site, timeout):
    """Its calls return once the broker has the message, which is before the bridge has seen it."""
    theirs = await Theirs.on(site)
    backend = session_of(await site.client(timeout=timeout)).use()
    await site.enter_async_context(backend.bridge(Forwarding("events", "keep", "delayed")))
    return lambda label, ms, **properties: theirs.publish(
        "delayed", json.dumps(label).encode(), delay=ms, **properties
    )


SENDERS = {
    "client": client,
    **{name: partial(adapter, name) for name in PROGRAMS},
    "celery": celery,
    "dramatiq": dramatiq_broker,
    "bridge": bridge,
}


async def listen(site):
    """What arrives, from any of them."""
    theirs = await Theirs.on(site)
    arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "inbox.XQ"}
    await theirs.queue(QUEUE, await theirs.exchange(), arguments=arguments)
    return await theirs.consume(QUEUE)


def copies(received, label):
    return sum(f'"{label}"'.encode() in message.body for message in received)


async def arrival(received, label):
    await eventually(lambda: copies(received, label))
    return next(message for message in received if f'"{label}"'.encode() in message.body)
