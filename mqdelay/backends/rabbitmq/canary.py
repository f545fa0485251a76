"""A delayed message to this process, by way of the namespace's own exchanges and rungs.

It ends in an exclusive queue, which no other process shares and which cannot outlive this one.
"""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from mqdelay._clock import Clock
from mqdelay._errors import MqdelayError, NotSent, Refused, Unsupported
from mqdelay.backends.rabbitmq.connection import ACCESS_REFUSED, BrokerRefusal
from mqdelay.backends.rabbitmq.discard import start_discarding
from mqdelay.backends.rabbitmq.link import Link
from mqdelay.backends.rabbitmq.probe import Probe
from mqdelay.backends.rabbitmq.reader import Reader
from mqdelay.backends.rabbitmq.routing import Router
from mqdelay.backends.rabbitmq.topology import TO_HEADER, Topology
from mqdelay.backends.seam import Envelope

_TO = "canary"


@asynccontextmanager
async def scratch_queue(probe: Probe, topology: Topology) -> AsyncIterator[str]:
    """Raises `Unsupported` if the user may not configure, bind or read it."""
    name = topology.name(f"{_TO}.{secrets.token_hex(8)}")
    try:
        await probe.call("queue_declare", name, exclusive=True, arguments={"x-queue-type": "classic"})
        try:
            yield name
        finally:
            with suppress(MqdelayError):
                await probe.call("queue_delete", name)
    except BrokerRefusal as refusal:
        if refusal.code != ACCESS_REFUSED:
            raise
        raise Unsupported("this user may not configure and read a queue for it") from None


class Canary:
    def __init__(
        self, link: Link, router: Router, send: Callable[[Envelope, str], Awaitable[None]], clock: Clock
    ) -> None:
        self._link = link
        self._router = router
        self._send = send
        self._clock = clock

    async def fly(self, envelope: Envelope, delay_ms: int, patience: float) -> float:
        topology, arrived = self._router.topology, asyncio.Event()
        async with Probe(self._link) as probe, scratch_queue(probe, topology) as queue:
            await self._link.persist(lambda: self._link.declare(self._router.route(_TO, delay_ms).needs))
            match = {"x-match": "all", TO_HEADER: _TO, _TO: envelope.id}
            await probe.call("queue_bind", queue, topology.due.name, "", match)
            await Reader(await probe.channel(), queue, lambda _: arrived.set()).start(1)

            started, never_left = time.monotonic(), False
            try:
                due_ms = self._clock.due_after(delay_ms)
                await self._send(replace(envelope, due_ms=due_ms, headers={_TO: envelope.id}), _TO)
                await asyncio.wait_for(arrived.wait(), patience)
                return time.monotonic() - started
            except (NotSent, Refused):
                never_left = True
                raise
            finally:
                if not (arrived.is_set() or never_left):
                    with suppress(MqdelayError):
                        await start_discarding(self._link, topology, [_TO])
