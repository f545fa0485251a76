"""Counting a namespace's messages.

Names come from the management API, where there is one. Numbers come from AMQP, since the API's lag.
"""

from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, cast
from urllib.parse import unquote

from mqdelay._contract.admin import BridgeStats, GroupStats, Stats
from mqdelay._model.envelope import Inbox
from mqdelay.backends.rabbitmq.inspection.management import ADD_MANAGEMENT_OPTION, Management, NoManagement
from mqdelay.backends.rabbitmq.inspection.policies import Policies, policy_advice
from mqdelay.backends.rabbitmq.inspection.probe import MISSING, UNCOUNTED, Probe, QueueState
from mqdelay.backends.rabbitmq.inspection.reading_lock import lock_name, reader_finishes
from mqdelay.backends.rabbitmq.topology.ladder import Ladder
from mqdelay.backends.rabbitmq.topology.plugin import Plugin
from mqdelay.backends.rabbitmq.topology.resources import Queue, Topology, to_dead, to_ready

FORWARDING_SLOTS = 32
"""A stock broker lets a queue have this many messages on their way to the next. The others wait behind."""

_BRIDGE_SIDES: Mapping[str, Literal["from", "to"]] = {"bridge": "from", "outlet": "to"}
_QUEUE_COLUMNS = ("name", "type", "leader", "members", "online", "state")


def cannot_list_advice(reason: NoManagement) -> str:
    return (
        f"AMQP cannot list queues, and {reason}. "
        f"Name the group and the topic, or the worker (app:worker), or {ADD_MANAGEMENT_OPTION}"
    )


def suffixes(topology: Topology, kind: str, queues: Iterable[str]) -> list[str]:
    prefix = topology.name(f"{kind}.")
    return [name.removeprefix(prefix) for name in queues if name.startswith(prefix)]


def inboxes_among(topology: Topology, queues: Collection[str]) -> list[Inbox]:
    """Either queue counts: the dead letters of a group whose queue was deleted are still there."""
    names = {*suffixes(topology, "ready", queues), *suffixes(topology, "dead", queues)}
    return sorted(Inbox(*name.split(":")) for name in names if name.count(":") == 1)


def rungs(topology: Topology) -> list[Queue]:
    return [
        d
        for resources in Ladder(topology).resource_sets()
        for d in resources.declarations
        if isinstance(d, Queue)
    ]


async def list_queues(
    management: Management, *more_columns: str, stats: bool = True
) -> dict[str, Mapping[str, Any]]:
    queues = await management.get("queues", ",".join([*_QUEUE_COLUMNS, *more_columns]), stats=stats)
    listed = {queue["name"]: queue for queue in queues}
    doubted = {name for name, queue in listed.items() if queue.get("type") == "stream" and is_down(queue)}
    if stats and doubted:  # After a stream's leader moves, its statistics can go on naming the old members.
        current = await list_queues(management, stats=False)
        listed |= {name: listed[name] | current[name] for name in doubted & current.keys()}
    return listed


def is_down(queue: Mapping[str, Any]) -> bool:
    """Whether a listed quorum queue or stream has lost its leader, or most of its members."""
    if queue.get("type") == "stream" and not queue.get("members"):
        return queue.get("state") == "down"
    online, members = queue.get("online") or [], queue.get("members") or []
    names_no_leader = queue.get("type") == "stream" and "leader" not in queue  # As on RabbitMQ 3.10.
    is_led = (names_no_leader or queue.get("leader") in online) and 2 * len(online) > len(members)
    return queue.get("type") in ("quorum", "stream") and not is_led


async def hiding_messages(
    management: Management, topology: Topology, listed: Mapping[str, Mapping[str, Any]]
) -> dict[str, str]:
    """The queues whose counts may leave out messages that were given back, each with the reason.

    `listed` must have the column `messages_delayed`.
    """
    own = {name: queue for name, queue in listed.items() if name.startswith(topology.name(""))}
    read = [Queue(name, {}) for name in own if not name.startswith(topology.name("wait."))]
    held_back = (await Policies.fetch(management, read)).holding_back()
    return {
        **{
            name: f"{setting}, so {name} hides the messages that were read and given back. "
            f"{policy_advice(topology.namespace)}"
            for name, setting in held_back.items()
        },
        **{
            name: f"Queue {name} is still hiding messages because of a delayed-retry policy that it had"
            for name, queue in own.items()
            if queue.get("messages_delayed") and name not in held_back
        },
    }


async def count_inbox(
    look: Callable[[str], Awaitable[QueueState]], topology: Topology, inbox: Inbox
) -> GroupStats | None:
    """None if it does not exist."""
    ready = await look(topology.name(to_ready(inbox)))
    dead = await look(topology.name(to_dead(inbox)))
    return None if ready == dead == MISSING else GroupStats(*inbox, ready.ready, dead.ready, ready.consumers)


async def count_bridge(
    look: Callable[[str], Awaitable[QueueState]], topology: Topology, queue: str
) -> BridgeStats | None:
    """None unless it is a queue that bridges read."""
    for kind, side in _BRIDGE_SIDES.items():
        for exchange in suffixes(topology, kind, [queue]):
            seen = await look(queue)
            return BridgeStats(unquote(exchange), side, seen.ready, seen.consumers)
    return None


async def count_namespace(
    probe: Probe, management: Management, topology: Topology, named: Sequence[Inbox], only_named: bool = False
) -> Stats:
    try:
        listed = await list_queues(management, "messages_delayed", "messages_dlx")
        hiding = await hiding_messages(management, topology, listed)
        note = next(iter(hiding.values()), None)
    except NoManagement as reason:
        listed, hiding, note = None, {}, None if named else cannot_list_advice(reason)

    async def look(queue: str) -> QueueState:
        may_be_read = queue in locks and (listed is None or locks[queue] in listed)
        if may_be_read and not await reader_finishes(probe, locks[queue]):
            return UNCOUNTED
        if listed is None:
            return await probe.queue(queue)
        if queue not in listed:  # The broker logs an error for each name that it does not have.
            return MISSING
        if is_down(listed[queue]):
            return UNCOUNTED
        seen = await probe.queue(queue, trust_zero=True)
        return seen._replace(ready=None) if queue in hiding else seen

    if listed is None or only_named:
        inboxes, topics = sorted(named), {inbox.topic for inbox in named}
    else:
        inboxes, topics = inboxes_among(topology, listed), set(suffixes(topology, "unclaimed", listed))
    locks = {topology.name(to_dead(inbox)): lock_name(topology, inbox) for inbox in inboxes}
    groups = [group for inbox in inboxes if (group := await count_inbox(look, topology, inbox))]
    unclaimed = {topic: (await look(topology.unclaimed(topic).name)).ready for topic in sorted(topics)}
    unsorted = (await look(topology.parked)).ready
    by_rung: dict[int, int | None] = {}
    for rung in rungs(topology):
        by_rung[cast(int, rung.arguments["x-message-ttl"])] = count = (await look(rung.name)).ready
        if count is None:  # So is the total, and each of the others might take as long to say so.
            break
    bridges = [one for queue in sorted(listed or ()) if (one := await count_bridge(look, topology, queue))]
    knows_topics = (listed is not None or bool(named)) and None not in unclaimed.values()
    return Stats(
        waiting=_total(
            [*by_rung.values(), await _in_plugin(probe, management, topology, listed is not None)]
        ),
        waiting_by_topic=None,
        waiting_by_time_left=None,
        parked=None if listed is None else _total([unsorted, *unclaimed.values()]),
        parked_by_topic={topic: n for topic, n in unclaimed.items() if n} if knows_topics else None,
        groups=None if listed is None and not named else groups,
        waiting_by_rung=None if None in by_rung.values() else {ms: n for ms, n in by_rung.items() if n},
        unsorted=unsorted,
        unreadable=(await look(topology.unreadable)).ready,
        note=note,
        bridges=None if listed is None else bridges,
        bridge_backlog=None if listed is None else _total([one.backlog for one in bridges]),
        stalled=None if listed is None else _stalled(topology, listed),
    )


def _stalled(topology: Topology, listed: Mapping[str, Mapping[str, Any]]) -> int | None:
    """AMQP leaves a message out of its rung's count once its time there is up."""
    return _total([listed[rung.name].get("messages_dlx") for rung in rungs(topology) if rung.name in listed])


async def _in_plugin(probe: Probe, management: Management, topology: Topology, can_list: bool) -> int | None:
    name = Plugin(topology).base.name
    if not can_list:
        return 0 if await probe.has_exchange(name) is False else None
    with suppress(NoManagement):
        exchanges = await management.get("exchanges", "name,messages_delayed")
        return _total([e.get("messages_delayed") for e in exchanges if e["name"] == name])
    return None


def _total(counts: Collection[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))
