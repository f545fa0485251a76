"""Where a parked message was going, and what it found missing."""

import logging
from typing import NamedTuple

from pika import BasicProperties

from mqdelay._model.errors import InvalidArgument
from mqdelay._model.limits import check_name
from mqdelay.backends.rabbitmq.topology import wire
from mqdelay.backends.rabbitmq.topology.forwarder import Forwarder
from mqdelay.backends.rabbitmq.topology.pass_through import TO_BRIDGE, resent, with_key
from mqdelay.backends.rabbitmq.topology.resources import TO_HEADER, TO_TOPICS, ResourceSet
from mqdelay.backends.rabbitmq.topology.routing import Router

_log = logging.getLogger("mqdelay")


class Resend(NamedTuple):
    to: str
    due_ms: int
    properties: BasicProperties
    to_redeclare: list[ResourceSet]


def plan_resend(router: Router, routing_key: str, properties: BasicProperties) -> Resend | None:
    """None if the message does not say where it was going, and must be rejected."""
    headers = properties.headers or {}
    to = headers.get(TO_HEADER, TO_TOPICS)
    try:
        if not isinstance(to, str) or (TO_HEADER in headers and wire.DUE_HEADER not in headers):
            raise wire.Unreadable("it does not say where and when it is due")
        due_ms = wire.due_time(headers, 0)
        if forwarder := Forwarder.for_parked(to):
            to, properties = forwarder.to, resent(properties, due_ms)
        elif to.startswith(TO_BRIDGE):
            properties = with_key(resent(properties, due_ms), headers)
        else:
            properties = wire.fresh(properties)
        resource_sets = list(router.resources_named_in({**headers, TO_HEADER: to}))
        if to == TO_TOPICS:
            resource_sets.append(router.topology.unclaimed(check_name("topic", routing_key)))
    except (wire.Unreadable, InvalidArgument) as error:
        _log.error(
            "A parked message goes to %s: %s",
            router.topology.unreadable,
            error,
            extra={"topic": routing_key, "message_id": properties.message_id},
        )
        return None
    return Resend(to, due_ms, properties, resource_sets)
