"""Counting a namespace's messages.

Names come from the management API, where there is one. Numbers come from AMQP, since the API's lag.
"""

from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

from mqdelay.backends.admin import GroupStats, Stats
from mqdelay.backends.rabbitmq.admin.management import NAME_IT, Management, NoManagement
from mqdelay.backends.rabbitmq.admin.probe import MISSING, UNCOUNTED, Probe, Sighting
from mqdelay.backends.rabbitmq.ladder import Ladder
from mqdelay.backends.rabbitmq.plugin import Plugin
from mqdelay.backends.rabbitmq.topology import Queue, Topology, to_dead, to_ready
from mqdelay.backends.seam import Inbox

_QUEUE_COLUMNS = ("name", "type", "leader", "members", "online")


def way_out(reason: NoManagement) -> str:
    return (
        f"AMQP cannot list queues, and {reason}. "
        f"Name the group and the topic, or the worker (app:worker), or {NAME_IT}"
    )


def suffixes(topology: Topology, kind: str, queues: Iterable[str]) -> list[str]:
    prefix = topology.name(f"{kind}.")
    return [name.removeprefix(prefix) for name in queues if name.startswith(prefix)]


def inboxes_among(topology: Topology, queues: Collection[str]) -> list[Inbox]:
    """Either queue counts: the dead letters of a group whose queue was deleted are still there."""
    names = {*suffixes(topology, "ready", queues), *suffixes(topology, "dead", queues)}
    return sorted(Inbox(*name.split(":")) for name in names if name.count(":") == 1)


def rungs(topology: Topology) -> list[Queue]:
    return [d for part in Ladder(topology).parts() for d in part.declarations if isinstance(d, Queue)]


async def list_queues(management: Management, *more_columns: str) -> dict[str, Mapping[str, Any]]:
    queues = await management.get("queues", ",".join([*_QUEUE_COLUMNS, *more_columns]))
    return {queue["name"]: queue for queue in queues}


def is_down(queue: Mapping[str, Any]) -> bool:
    """Whether a listed quorum queue has lost its leader, or most of its members."""
    online, members = queue.get("online") or [], queue.get("members") or []
    is_led = queue.get("leader") in online and 2 * len(online) > len(members)
    return queue.get("type") == "quorum" and not is_led


async def count_inbox(
    look: Callable[[str], Awaitable[Sighting]], topology: Topology, inbox: Inbox
) -> GroupStats | None:
    """None if it does not exist."""
    ready = await look(topology.name(to_ready(inbox)))
    dead = await look(topology.name(to_dead(inbox)))
    return None if ready == dead == MISSING else GroupStats(*inbox, ready.ready, dead.ready, ready.consumers)


async def take_census(
    probe: Probe, management: Management, topology: Topology, named: Sequence[Inbox]
) -> Stats:
    try:
        listed, note = await list_queues(management), None
    except NoManagement as reason:
        listed, note = None, way_out(reason)

    async def look(queue: str) -> Sighting:
        if listed is None:
            return await probe.queue(queue)
        if queue not in listed:  # The broker logs an error for each name that it does not have.
            return MISSING
        return UNCOUNTED if is_down(listed[queue]) else await probe.queue(queue)  # AMQP would say 0.

    inboxes = sorted(named) if listed is None else inboxes_among(topology, listed)
    topics = {inbox.topic for inbox in named} if listed is None else suffixes(topology, "unclaimed", listed)
    groups = [group for inbox in inboxes if (group := await count_inbox(look, topology, inbox))]
    unclaimed = {topic: (await look(topology.unclaimed(topic).name)).ready for topic in sorted(topics)}
    unsorted = (await look(topology.parked)).ready
    by_rung = {cast(int, r.arguments["x-message-ttl"]): (await look(r.name)).ready for r in rungs(topology)}
    return Stats(
        waiting=_total(
            [*by_rung.values(), await _in_plugin(probe, management, topology, listed is not None)]
        ),
        waiting_by_topic=None,
        waiting_by_time_left=None,
        parked=None if listed is None else _total([unsorted, *unclaimed.values()]),
        parked_by_topic=None if listed is None and not named else {t: n for t, n in unclaimed.items() if n},
        groups=None if listed is None and not named else groups,
        waiting_by_rung=None if None in by_rung.values() else {ms: n for ms, n in by_rung.items() if n},
        unsorted=unsorted,
        unreadable=(await look(topology.unreadable)).ready,
        note=None if named else note,
    )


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
