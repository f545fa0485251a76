"""An inbox's consumer group, reading either its topic or its dead letters."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from mqdelay._model.clock import Clock
from mqdelay._model.envelope import Inbox
from mqdelay._model.errors import ConfigurationError, MqdelayError, Unavailable
from mqdelay._model.log_fields import message_fields
from mqdelay.backends.rocketmq.leases import LeaseRenewer, RocketDelivery
from mqdelay.backends.rocketmq.protocol import ANY_TAG, MAX_BATCH, SIMPLE_CONSUMER, to_time
from mqdelay.backends.rocketmq.proxy import Proxy, new_client_id
from mqdelay.backends.rocketmq.publisher import Publisher
from mqdelay.backends.rocketmq.topology import REDELIVERIES, Topology
from mqdelay.backends.rocketmq.wire import decode

_log = logging.getLogger("mqdelay")

LONGEST_POLL_SECONDS = 5
"""By default a proxy stretches a shorter wait to this."""
_DEFAULT_MAX_ATTEMPTS = 17
_MARKER_ATTEMPTS = REDELIVERIES - 1
"""A proxy replaces this number with the group's own, if it can find the group."""


class NotSetUp(ConfigurationError):
    """A topic or a group is missing."""

    def __init__(self, what: str, advice: str) -> None:
        super().__init__(what, advice)
        self.what = what
        self._advice = advice

    def __str__(self) -> str:
        return f"RocketMQ has no {self.what}. {self._advice}"


class Reader:
    def __init__(
        self,
        proxy: Proxy,
        topology: Topology,
        publisher: Publisher,
        clock: Clock,
        inbox: Inbox,
        lease_seconds: float,
        dead: bool = False,
    ) -> None:
        self.inbox = inbox
        self.renewer = LeaseRenewer(
            inbox.group, lease_seconds, self._call, lambda one: publisher.publish(one, inbox.group)
        )
        self._proxy = proxy
        self._topology = topology
        self._clock = clock
        self._group = proxy.resource(topology.group(inbox))
        self._topic = proxy.resource(topology.dead_topic(inbox) if dead else topology.topic(inbox.topic))
        self._reads_dead_letters = dead
        self._client_id = new_client_id()
        self._joined = False

    async def join(self) -> set[str]:
        """Tell the proxy who reads, which it forgets after two minutes. Returns the topic's brokers."""
        brokers = {}
        for topic in (self._topology.topic(self.inbox.topic), self._topology.dead_topic(self.inbox)):
            brokers[topic] = await self._proxy.brokers_of(topic)
            if not brokers[topic]:
                raise self._not_set_up(f"topic {topic}")
        subscription = {"group": self._group, "entries": [{"topic": self._topic, "filter": ANY_TAG}]}
        settings = {"client_type": SIMPLE_CONSUMER, "subscription": subscription}
        settings["retry"] = {"max_attempts": _MARKER_ATTEMPTS}
        replies = await self._proxy.call("Telemetry", {"settings": settings}, self._client_id)
        self._joined = True
        max_attempts, group = replies[0].settings.retry.max_attempts, f"consumer group {self._group['name']}"
        if max_attempts == _MARKER_ATTEMPTS:  # The proxy asks just one broker, which may be down.
            raise Unavailable(str(self._not_set_up(group)))
        if max_attempts <= _DEFAULT_MAX_ATTEMPTS:  # The broker made the group up when it was asked for it.
            raise self._not_set_up(f"{group} with mqdelay's settings")
        return brokers[self._topic["name"]]

    async def receive(self, broker: str, count: int, wait_ms: int) -> Sequence[RocketDelivery]:
        request = {
            "group": self._group,
            "queue": {"topic": self._topic, "broker": {"name": broker}},
            "filter": ANY_TAG,  # Any narrower filter would discard the untagged messages of other producers.
            "count": min(count, MAX_BATCH),
            "invisible": to_time(self.renewer.seconds * 1000),
            "wait": to_time(wait_ms),
        }
        leases, unreadable = [], []
        for reply in await self._proxy.call("ReceiveMessage", request, self._client_id, LONGEST_POLL_SECONDS):
            if reply.HasField("message"):
                envelope, group = decode(reply.message, self.inbox.topic, self._clock.now_ms())
                lease = self.renewer.hold(envelope, reply.message.system)
                if group not in (None, self.inbox.group):
                    lease.ack()
                elif envelope.error is None or self._reads_dead_letters:
                    leases.append(lease)
                else:
                    _log.error(
                        "%s:%s message %r goes to dead letters: %s",
                        *self.inbox,
                        envelope.id,
                        envelope.error,
                        extra=message_fields(self.inbox.group, envelope),
                    )
                    unreadable.append(lease)
        # An envelope with an error is stored as a dead letter.
        await asyncio.gather(*(lease.give_back() for lease in unreadable))
        return leases

    async def close(self, seconds: float) -> None:
        """Never raises."""
        joined, self._joined = self._joined, False
        with suppress(MqdelayError, TimeoutError):
            async with asyncio.timeout(seconds):
                await self.renewer.close()
                if joined:
                    await self._proxy.call("NotifyClientTermination", {"group": self._group}, self._client_id)

    async def _call(self, method: str, request: dict[str, Any]) -> list[Any]:
        request = {"group": self._group, "topic": self._topic, **request}
        return await self._proxy.call(method, request, self._client_id)

    def _not_set_up(self, what: str) -> NotSetUp:
        return NotSetUp(what, self._topology.advice([self.inbox]))
