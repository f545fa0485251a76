"""Finding out why the broker refused a publish, or did not answer it. It gives no reason itself."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from mqdelay._model.errors import MqdelayError
from mqdelay._runtime.tasks import cancel_and_wait, spawn
from mqdelay.backends.rabbitmq.inspection.counts import inboxes_among, is_down, list_queues
from mqdelay.backends.rabbitmq.inspection.management import Management, NoManagement
from mqdelay.backends.rabbitmq.inspection.policies import Policies
from mqdelay.backends.rabbitmq.inspection.probe import UNCOUNTED, Probe
from mqdelay.backends.rabbitmq.topology.resources import (
    STREAM_KINDS,
    TO_HEADER,
    TO_TOPICS,
    Queue,
    Topology,
    to_ready,
)
from mqdelay.backends.rabbitmq.topology.strategy import Route
from mqdelay.backends.rabbitmq.transport.connector import Connector

UNEXPLAINED = "a queue does not accept it: its node may be down, or a policy may have capped its length"


class _Target(NamedTuple):
    queue: str
    """The first that the message enters."""
    topic: str | None = None
    """Set if each of the topic's groups gets a copy. If they cannot be listed, `queue` stands in."""


class RefusalCauses:
    def __init__(self, connector: Connector, management: Management, topology: Topology) -> None:
        self._connector = connector
        self._management = management
        self._topology = topology
        self._inquiries: dict[_Target, tuple[float, asyncio.Task[None]]] = {}
        self._cause: str | None = None
        self._found_at = 0.0

    def latest(self) -> str | None:
        """The last cause that was found, for as long as the publish that it concerns can last."""
        return self._cause if time.monotonic() - self._found_at < self._connector.timeout else None

    def investigate(self, route: Route, topic: str, *, refused: bool) -> asyncio.Task[None]:
        """Look for the cause, and keep it for `latest`. Messages for the same queue share one inquiry."""
        now, target = time.monotonic(), self._target(route, topic)
        self._inquiries = {
            other: (began, task)
            for other, (began, task) in self._inquiries.items()
            if now - began < self._connector.timeout / 2 or not task.done()
        }
        if target not in self._inquiries:
            self._inquiries[target] = now, spawn(self._inquire(target, refused), "inquiry")
        return self._inquiries[target][1]

    async def close(self) -> None:
        await cancel_and_wait(*(task for _, task in self._inquiries.values()))

    def _target(self, route: Route, topic: str) -> _Target:
        topology = self._topology
        if rungs := [
            resources.name for resources in route.needs if resources.name.startswith(topology.name("wait."))
        ]:
            return _Target(rungs[0])
        if (to := route.headers.get(TO_HEADER)) is None:
            return _Target(route.needs[-1].name)
        if to == TO_TOPICS:
            return _Target(topology.unclaimed(topic).name, topic)
        return _Target(topology.name(str(to)))

    async def _inquire(self, target: _Target, refused: bool) -> None:
        listed: Mapping[str, Mapping[str, Any]] = {}
        with suppress(NoManagement):
            listed = await list_queues(self._management, stats=False)
        inboxes = [inbox for inbox in inboxes_among(self._topology, listed) if inbox.topic == target.topic]
        names = [self._topology.name(to_ready(inbox)) for inbox in inboxes] or [target.queue]
        cause = _find_stopped_nodes(names, listed)
        if refused:  # Otherwise the broker may be silent, or blocked, and AMQP could not tell.
            with suppress(MqdelayError):
                cause = cause or await self._find_leaderless(names) or await self._find_cap(names)
        if cause:
            self._cause, self._found_at = cause, time.monotonic()

    async def _find_leaderless(self, names: list[str]) -> str | None:
        async with Probe(self._connector, self._connector.timeout / 3) as probe:
            for name in names:
                is_stream = name.startswith(tuple(self._topology.name(f"{kind}.") for kind in STREAM_KINDS))
                if not is_stream and await probe.queue(name, trust_zero=True) == UNCOUNTED:
                    return f"queue {name} has no leader or does not answer: is its node down?"
        return None

    async def _find_cap(self, names: list[str]) -> str | None:
        for cap in (await Policies.fetch(self._management, [Queue(name, {}) for name in names])).caps():
            return f"a queue does not accept it, and its length is capped: {cap} on {cap.target.name}"
        return None


def _find_stopped_nodes(names: list[str], listed: Mapping[str, Mapping[str, Any]]) -> str | None:
    for name in names:
        if (queue := listed.get(name)) and is_down(queue):
            stopped = sorted({*(queue.get("members") or ())} - {*(queue.get("online") or ())})
            since = f", since {' and '.join(stopped)} stopped" if stopped else ""
            return f"queue {name} has no leader{since}"
    return None
