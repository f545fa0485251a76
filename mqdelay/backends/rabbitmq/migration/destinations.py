"""Where imported messages go, and what must change in them on the way."""

from collections import Counter
from functools import partial
from typing import NamedTuple

from pika import BasicProperties

from mqdelay._contract.setup import Forwarding
from mqdelay.backends.rabbitmq.bridge.broker_clock import BrokerClock
from mqdelay.backends.rabbitmq.broker import Broker
from mqdelay.backends.rabbitmq.migration.export import Exported
from mqdelay.backends.rabbitmq.sending.forwarder_choice import ForwarderChoice
from mqdelay.backends.rabbitmq.topology import wire
from mqdelay.backends.rabbitmq.topology.pass_through import DELAY_HEADER, highest_priority, read_delay, resent
from mqdelay.backends.rabbitmq.topology.resources import TO_HEADER


class Addressed(NamedTuple):
    to: str
    """A `mqdelay-to` value."""
    properties: BasicProperties
    due_ms: int
    """By this process's clock."""


async def address_own(message: Exported) -> Addressed:
    """For one from `?delay=plugin`. Its header has the due time, as the plugin knows 49.7 days at most."""
    headers = message.properties.headers or {}
    if not isinstance(to := headers.get(TO_HEADER), str):
        raise wire.Unreadable(f"it has no {TO_HEADER} header, so mqdelay did not publish it")
    return Addressed(to, wire.fresh(message.properties), wire.due_time(headers, message.due_ms))


class ToExchange:
    """Unlike `OwnExchange` it delivers nothing itself, or a kill would make copies that it cannot name."""

    def __init__(self, broker: Broker, forwarding: Forwarding, changes: Counter[str]) -> None:
        self._broker = broker
        self._choice = ForwarderChoice(broker.router.topology, broker.forwarder_for(forwarding))
        self._changes = changes
        self._highest_priority = self._skew_ms = 0

    async def start(self) -> None:
        broker = self._broker
        channel = await broker.outbound.retry(broker.outbound.channel)
        self._highest_priority = highest_priority(channel.broker_version)
        channel.close()

        # The due times are by the broker's clock, so ours would make messages early if it were ahead.
        clock = BrokerClock(broker.router.topology, broker.outbound, broker.publisher)
        for _ in range(2):  # The first may read an answer that was left long ago.
            await clock.set()
        if broker_now_ms := clock.now_ms():
            self._skew_ms = broker.clock.now_ms() - broker_now_ms

    async def address(self, message: Exported) -> Addressed:
        original, changes, connector = message.properties, self._changes, self._broker.outbound
        properties, (key, *more_keys) = resent(original, message.due_ms), message.routing_keys
        to = self._choice.known(key) or await connector.retry(partial(self._choice.choose, key, connector))
        headers = properties.headers
        assert headers is not None
        if delay_ms := read_delay(headers.get(DELAY_HEADER)):
            headers[DELAY_HEADER] = -delay_ms  # As the plugin does.
        if set(more_keys) - {key, *map(str, headers.get("CC") or ())}:
            headers["CC"] = more_keys
            changes["have their BCC keys in CC"] += 1
        if (properties.priority or 0) > self._highest_priority:
            properties.priority = self._highest_priority
            changes[f"have their priority lowered to {self._highest_priority}"] += 1
        changes.update(f"lost their {name}" for name in ("expiration", "user_id") if getattr(original, name))
        return Addressed(to, properties, message.due_ms + self._skew_ms)
