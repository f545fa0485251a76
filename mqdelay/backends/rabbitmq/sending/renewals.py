"""Keeping an `expires` policy from deleting the queues that a message has yet to pass through.

The broker deletes a quorum queue once nobody has read from it for that long, and neither a publish nor a
declare counts. Nobody reads a rung or a forwarder, so every sender renews those that it uses, by taking one
message and giving it back. AMQP cannot show a policy, so a sender that has not read them assumes one.
"""

import math
import time
from collections.abc import Mapping
from typing import Protocol

from mqdelay.backends.rabbitmq.topology.resources import TO_HEADER, Queue, ResourceSet, Topology
from mqdelay.backends.rabbitmq.topology.strategy import Route
from mqdelay.backends.rabbitmq.transport.connection import ACCESS_REFUSED, BrokerRefusal
from mqdelay.backends.rabbitmq.transport.declaring import DeclaringChannel

RESOURCE_LOCKED = 405

# Of a known policy's time. The rest is for a message that leaves its rung late.
_RENEWAL_LASTS = 0.95
# An unknown policy's time is taken to exceed the wait by a tenth, and by this much.
_MARGIN_SECONDS = 3.0
_LONGEST_GAP_SECONDS = 86_400.0
_SHORT_RUNG_MS = 1000
_FIRST_PAUSE_SECONDS = 10.0


class RenewingChannel(DeclaringChannel, Protocol):
    async def touch(self, queue: str) -> None:
        """Take the queue's first message, if it has one, and give it back."""


class RenewingConnection(Protocol):
    async def channel(self) -> RenewingChannel: ...


class Renewals:
    """When each resource set's queues were last renewed, on one broker."""

    def __init__(self, topology: Topology) -> None:
        self.expires_ms: Mapping[str, int] | None = None
        """The policy's time for each rung that has one. None while the policies are unknown."""
        self.forbidden: set[str] = set()
        """Those that this user may not read. The broker logs each refusal, so each is provoked once."""
        self._topology = topology
        self._renewed_at: dict[str, float] = {}
        self._paused_until: dict[str, float] = {}
        self._next_pause: dict[str, float] = {}
        self._may_lock = True

    def overdue(self, route: Route, wait_ms: int, within: float = 0.0) -> list[ResourceSet]:
        """Those to renew before a message takes this route, now or `within` so many seconds."""
        if self.expires_ms == {} or not enters_unread_queue(route):
            return []
        now, wait = time.monotonic() + within, wait_ms / 1000
        assumed_gap = min(wait / 10 + _MARGIN_SECONDS, _LONGEST_GAP_SECONDS)
        overdue = []
        for resources in route.needs:
            name = resources.name
            gap = self._known_gap(resources, wait, assumed_gap) if self.expires_ms else assumed_gap
            if name in self._renewed_at and now - self._renewed_at[name] <= gap:
                continue
            if name not in self.forbidden and now > self._paused_until.get(name, -math.inf):
                overdue.append(resources)
        return overdue

    def pause(self, name: str) -> None:
        """Let messages go without a renewal for a while, unless a policy is known to need one."""
        now = time.monotonic()
        if name not in (self.expires_ms or ()) and now > self._paused_until.get(name, -math.inf):
            seconds = self._next_pause.get(name, _FIRST_PAUSE_SECONDS)
            self._paused_until[name], self._next_pause[name] = now + seconds, min(2 * seconds, 3600)

    async def renew(self, resources: ResourceSet, connection: RenewingConnection) -> None:
        """Raises `BrokerRefusal` if a queue is gone."""
        asked = time.monotonic()
        try:
            for queue in resources.declarations:
                if isinstance(queue, Queue) and queue.name != self._topology.unreadable:
                    await self._touch(resources.name, queue, connection)
        except BrokerRefusal as refusal:
            if refusal.code != ACCESS_REFUSED:
                raise
            self.forbidden.add(resources.name)
        else:
            self._renewed_at[resources.name] = asked
            self._next_pause.pop(resources.name, None)

    def _known_gap(self, resources: ResourceSet, wait: float, assumed_gap: float) -> float:
        assert self.expires_ms
        if resources.parks:
            return self.expires_ms.get(resources.name, math.inf) / 1000 * _RENEWAL_LASTS - wait
        # Only the rungs' policies are read, and the shortest may cover this one too.
        return min(assumed_gap, min(self.expires_ms.values()) / 1000 / 2)

    async def _touch(self, name: str, queue: Queue, connection: RenewingConnection) -> None:
        """Two senders at once could swap a rung's first two messages, and the earlier one would be late."""
        channel, lock = await connection.channel(), None
        try:
            if self._may_lock and await _has_long_waits(queue, channel):
                try:
                    lock = await self._lock(queue, channel)
                except BrokerRefusal as refusal:
                    if refusal.code == RESOURCE_LOCKED:  # Another sender is renewing it right now.
                        return
                    self._may_lock = refusal.code != ACCESS_REFUSED
                    channel = await connection.channel()  # Late is better than lost.
            await channel.touch(queue.name)
            if lock:
                await channel.request("queue_delete", queue=lock)
        except Exception as error:
            if not isinstance(
                error, BrokerRefusal
            ):  # It has no leader, say, and the next try would fail too.
                self.pause(name)
            raise
        finally:
            await channel.release()

    async def _lock(self, queue: Queue, channel: RenewingChannel) -> str:
        name = self._topology.name(f"reading.{queue.name.partition('.')[2]}")
        arguments = {"x-queue-type": "classic", "x-expires": 1000}  # In case its holder is interrupted.
        await channel.request("queue_declare", queue=name, exclusive=True, arguments=arguments)
        return name


async def _has_long_waits(queue: Queue, channel: RenewingChannel) -> bool:
    if int(queue.arguments.get("x-message-ttl") or 0) < _SHORT_RUNG_MS:
        return False
    return bool((await channel.request("queue_declare", queue=queue.name, passive=True)).message_count)


def enters_unread_queue(route: Route) -> bool:
    """Whether it has a rung or a forwarder, besides the exchanges that every message needs."""
    return len(route.needs) > 1 and TO_HEADER in route.headers
