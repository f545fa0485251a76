"""The checks that are the same on every backend, around each backend's own."""

import asyncio
from collections.abc import Iterator

from mqdelay._client.session import Session
from mqdelay._contract.admin import Finding, GroupStats, Stats
from mqdelay._model.envelope import Inbox
from mqdelay._model.errors import MqdelayError
from mqdelay.admin._canary import PREFIX, send_canary
from mqdelay.admin._pauses import count_with_pauses
from mqdelay.admin._scope import Scope
from mqdelay.backends.registry import is_broker

_LOOKS, _SECONDS_BETWEEN_LOOKS = 3, 2.0


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


async def examine(session: Session, scope: Scope) -> list[Finding]:
    admin = session.use().admin
    findings: list[Finding] = []
    try:
        findings += await admin.diagnose()
        findings += _judge(*await _watch_backlogs(session, scope), scope, is_broker(session.address))
    except MqdelayError as error:
        fix = "Check the URL, its password if it has one, and that any server that it names is up"
        return [*findings, Finding("fault", f"Cannot examine {session.address}: {error}", fix)]
    return [*findings, await send_canary(session)]


async def _watch_backlogs(session: Session, scope: Scope) -> tuple[Stats, set[Inbox]]:
    """The latest counts, and the inboxes whose backlog never shrank.

    To a server, a worker whose handlers all hang is a consumer like any other.
    """
    stats = await count_with_pauses(session, scope)
    standing = {
        inbox: group.ready or 0
        for inbox, group in _backlogs(stats).items()
        if group.consumers != 0 and not (group.paused or group.limited)
    }
    for _ in range(_LOOKS):
        if standing:
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
            stats = await count_with_pauses(session, scope)
            now = {inbox: group.ready or 0 for inbox, group in _backlogs(stats).items()}
            standing = {inbox: now[inbox] for inbox, ready in standing.items() if now.get(inbox, 0) >= ready}
    return stats, set(standing)


def _backlogs(stats: Stats) -> dict[Inbox, GroupStats]:
    groups = [group for group in stats.groups or () if group.ready and not group.group.startswith(PREFIX)]
    return {Inbox(group.group, group.topic): group for group in groups}


def _judge(stats: Stats, standing: set[Inbox], scope: Scope, on_broker: bool) -> Iterator[Finding]:
    def arrived(count: int) -> str:
        if on_broker:  # Only a worker learns what has become of a key.
            return f"{counted(count, 'message')} (due, cancelled or postponed)"
        return counted(count, "due message")

    yield from _judge_groups(stats, scope)
    yield from _judge_pauses(stats)
    for inbox, group in _backlogs(stats).items():
        yield _judge_backlog(group, arrived(group.ready or 0), inbox in standing)
    counts = {"waiting": stats.waiting, "parked": stats.parked, "unreadable": stats.unreadable}
    if uncounted := [what for what, count in counts.items() if count is None]:
        yield Finding("unknown", f"These messages could not be counted: {', '.join(uncounted)}", stats.note)
    for topic, count in (stats.parked_by_topic or {}).items():
        text = f"Topic {topic} has no group, and {arrived(count)} parked"
        yield Finding("warning", text, "Start a worker for it, or check how the publisher spells the topic")
    if stats.unsorted:
        text = f"The parked queue holds {counted(stats.unsorted, 'message')} that had nowhere to go"
        fix = "A running worker sends them on, once their topic has a group and their group a queue"
        yield Finding("warning", text, fix)
    if stats.unreadable:
        text = f"The unreadable queue holds {counted(stats.unreadable, 'message')} that mqdelay cannot read"
        yield Finding(
            "warning", text, "Find their publisher with the broker's own tools, then purge the queue"
        )


def _judge_groups(stats: Stats, scope: Scope) -> Iterator[Finding]:
    if stats.groups is None:
        fix = stats.note or "Watch them with the server's own tools"
        yield Finding("unknown", "Backlogs and dead letters were not counted", fix)
        return
    found = {(group.group, group.topic) for group in stats.groups}
    if scope.group and not scope.named and not found:
        text = f"Group {scope.group} is not subscribed to any topic"
        yield Finding("fault", text, "Check its spelling against `mqdelay stats`, or start its worker")
    for inbox in scope.named:
        if inbox not in found:
            text = f"Group {inbox.group} is not subscribed to {inbox.topic}"
            yield Finding("fault", text, "Start its worker, or run `mqdelay setup app:worker`")
    for group in stats.groups:
        who, names = f"Group {group.group} on {group.topic}", f"{group.group} {group.topic}"
        counts = {"backlog": group.ready, "dead letters": group.dead}
        if uncounted := [what for what, count in counts.items() if count is None]:
            fix = stats.note or "Check that every node is up, and that this user may read the group's queues"
            yield Finding("unknown", f"{who}: its {' and '.join(uncounted)} could not be counted", fix)
        if group.dead:
            text = f"{who} has {counted(group.dead, 'dead letter')}"
            yield Finding(
                "warning", text, f"See why with `mqdelay dead list {names}`, then replay or drop them"
            )


def _judge_pauses(stats: Stats) -> Iterator[Finding]:
    if stats.pauses is None:
        fix = "Name the group" if stats.groups is None else "Check that this user may read them"
        yield Finding("unknown", "Pauses could not be read", fix)
    for pause in stats.pauses or ():
        if pause.throttled:
            yield Finding("ok", str(pause))
        else:
            names = f"{pause.group} {pause.topic}" if pause.topic else pause.group
            yield Finding("warning", str(pause), f"Once it may go on, run `mqdelay resume {names}`")


def _judge_backlog(group: GroupStats, backlog: str, is_standing: bool) -> Finding:
    has = f"Group {group.group} on {group.topic} has {backlog}"
    if group.paused or group.limited:
        return Finding("ok", f"{has}, held back by its {'pause' if group.paused else 'limit'}")
    if group.consumers == 0:
        fix = f"Start its worker; or, if it is retired, run `mqdelay unsubscribe {group.group} {group.topic}`"
        return Finding("fault", f"{has} and no consumer", fix)
    if is_standing:
        return Finding(
            "warning",
            f"{has}, and that backlog did not shrink in {_LOOKS * _SECONDS_BETWEEN_LOOKS:g}s",
            'If its handlers hang, its log says where after five minutes ("is still running"): give them a '
            "timeout=, and restart it. If they are only slow, raise concurrency= or start more workers",
        )
    return Finding("ok", f"{has}, and that backlog is moving")
