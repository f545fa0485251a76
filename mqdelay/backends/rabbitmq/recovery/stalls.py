"""Getting a stalled rung or forwarder to try again, without waiting 3 minutes for the broker to.

A broker that is starting may expire a message before the exchange that it goes to is back. Any change of
the queue's policy makes it try such a message again, so this sets a policy that alters nothing, and
removes it. It cannot help a message that the next queue has refused: only the broker's timer retries those.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Collection, Mapping

from mqdelay._runtime.supervision import BackgroundLoop
from mqdelay.backends.rabbitmq.inspection.counts import FORWARDING_SLOTS
from mqdelay.backends.rabbitmq.inspection.management import (
    RETRY_AT_ONCE,
    Management,
    NoManagement,
    exact_pattern,
)
from mqdelay.backends.rabbitmq.inspection.policies import some_of
from mqdelay.backends.rabbitmq.topology.forwarder import Forwarder
from mqdelay.backends.rabbitmq.topology.resources import Topology
from mqdelay.backends.rabbitmq.transport.connection import Connection
from mqdelay.backends.rabbitmq.transport.connector import Connector

_log = logging.getLogger("mqdelay")

_PAUSE_SECONDS = 5.0
_LOOKS_AFTER_CONNECTING = 4  # The API may take ten seconds to show a stall.
_LOOK_EVERY_SECONDS = 60.0
_LOOK_AFTER_FAILURE_SECONDS = 300.0  # The broker logs each login that it refuses.


class StallWatch:
    """Looks closely after each new connection, since the broker may have restarted, and then now and then."""

    def __init__(self, connector: Connector, management: Management, topology: Topology) -> None:
        self._connector = connector
        self._management = management
        self._topology = topology
        self._policy = topology.name("retry")
        self._connection: Connection | None = None
        self._close_looks_left = 0
        self._next_look_at = 0.0
        self._last_counts: Mapping[str, int | None] = {}
        self._loop = BackgroundLoop("stall watch", self._pause_and_look)

    def start(self) -> None:
        if self._management.api_endpoints:
            self._loop.start()

    async def close(self) -> None:
        await self._loop.stop()

    async def _pause_and_look(self) -> None:
        await asyncio.sleep(_PAUSE_SECONDS)
        if self._connection is not self._connector.connection:
            self._connection, self._close_looks_left = self._connector.connection, _LOOKS_AFTER_CONNECTING
        if not self._close_looks_left and time.monotonic() < self._next_look_at:
            return
        try:
            counts = await self._count()
            stalled = self._suspects(counts) if self._close_looks_left else self._lasting(counts)
            self._last_counts = counts
            if stalled:
                await self._retry(stalled)
            elif self._policy in await self._management.policies():  # The process that set it was killed.
                await self._management.delete_policy(self._policy)
            self._next_look_at = time.monotonic() + _LOOK_EVERY_SECONDS
        except NoManagement as reason:
            _log.debug("Cannot make a stalled queue try again: %s", reason)
            self._next_look_at = time.monotonic() + _LOOK_AFTER_FAILURE_SECONDS
        self._close_looks_left = max(0, self._close_looks_left - 1)

    async def _count(self) -> dict[str, int | None]:
        """What each rung and forwarder has yet to pass on. None where the API has no statistics."""
        queues = await self._management.get("queues", "name,messages_dlx")
        return {
            name: queue.get("messages_dlx")
            for queue in queues
            if self._is_rung(name := queue["name"]) or self._is_forwarder(name)
        }

    def _suspects(self, counts: Mapping[str, int | None]) -> list[str]:
        """By the last close look, a queue with no statistics may never have any, so it is tried blindly."""
        is_last = self._close_looks_left == 1
        return [name for name, count in counts.items() if count or (count is None and is_last)]

    def _lasting(self, counts: Mapping[str, int | None]) -> list[str]:
        """A busy rung always has a few for a moment, and a forwarder keeps unroutable messages by design."""
        stalled = {
            name: count
            for name, count in counts.items()
            if count and self._is_rung(name) and 0 < (self._last_counts.get(name) or 0) <= count
        }
        if blocked := [name for name, count in stalled.items() if count >= FORWARDING_SLOTS]:
            text = "The broker has not passed on %d due messages from %s: run `mqdelay doctor`"
            _log.warning(text, sum(stalled[name] for name in blocked), some_of(blocked, 3))
        return list(stalled)

    async def _retry(self, names: Collection[str]) -> None:
        # Only one policy applies to a queue, so this one carries on whatever the current one sets.
        by_policy = defaultdict(list)
        for queue in await self._management.get("queues", "name,policy", stats=False):
            if queue["name"] in names:
                by_policy[queue.get("policy") or ""].append(queue["name"])
        policies = await self._management.policies()
        for current, queues in by_policy.items():
            definition = {**policies.get(current, {}).get("definition", {}), **RETRY_AT_ONCE}
            await self._management.put_policy(self._policy, "queues", exact_pattern(*queues), definition)
            await self._management.delete_policy(self._policy)
        _log.debug("Asked the broker to try again from %s", some_of(sorted(names), 3))

    def _is_rung(self, name: str) -> bool:
        """A bridge's stamper counts as one: it too must never keep a message."""
        return name.startswith((self._topology.name("wait."), self._topology.name("stamp.")))

    def _is_forwarder(self, name: str) -> bool:
        prefix = self._topology.name("")
        return name.startswith(prefix) and Forwarder.parse(name.removeprefix(prefix)) is not None
