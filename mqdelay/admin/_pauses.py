"""Pausing and resuming a group, and showing what holds it back."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from mqdelay._client.session import Session
from mqdelay._contract.admin import GroupPause, GroupStats, Stats
from mqdelay._contract.controls import Pause
from mqdelay._model.clock import to_datetime
from mqdelay._model.durations import Duration, to_ms
from mqdelay._model.envelope import Inbox
from mqdelay._model.errors import InvalidArgument, MqdelayError, PublishError, Unavailable, Unsupported
from mqdelay._model.topic import as_topic
from mqdelay._runtime.lanes import for_each
from mqdelay._worker.worker import Worker
from mqdelay.admin._scope import AnyTopic, Scope


async def pause_group(
    session: Session, group: str | Worker, topic: AnyTopic, duration: Duration | None
) -> GroupPause:
    scope, name = _read(group, topic)
    left_ms = None if duration is None else to_ms(duration)
    if left_ms == 0:
        raise InvalidArgument("a pause needs a duration above zero: to end one, resume the group")
    controls = session.use().controls
    await _refuse_a_typo(session, scope, name)
    pause = Pause(_topic_name(topic), left_ms)
    shown = _shown(session, name, pause)
    await controls.pause(name, pause)
    return shown


async def resume_group(session: Session, group: str | Worker, topic: AnyTopic) -> list[GroupPause]:
    (scope, name), only = _read(group, topic), _topic_name(topic)
    controls = session.use().controls
    stored = await controls.pauses(name)
    if not any(only in (None, pause.topic) for pause in stored):
        await _refuse_a_typo(session, scope, name)
    ended = [pause for pause in stored if only in (None, pause.topic)]
    if only and (whole := next((pause for pause in stored if pause.topic is None), None)):
        await _split(session, group, name, whole, stored, only)
        ended.append(whole._replace(topic=only))
    await controls.resume(name, only)
    return [_shown(session, name, pause) for pause in ended]


async def list_pauses(session: Session, scope: Scope, groups: Sequence[str]) -> list[GroupPause]:
    controls, found = session.use().controls, list[GroupPause]()

    async def read(group: str) -> None:
        for pause in await controls.pauses(group):
            if pause.topic is None or Inbox(group, pause.topic) in scope:
                found.append(_shown(session, group, pause))

    await for_each([scope.group] if scope.group else set(groups), read)
    return sorted(found, key=lambda pause: (pause.group, pause.topic or "", pause.throttled))


async def count_with_pauses(session: Session, scope: Scope, estimate: bool = False) -> Stats:
    stats = await scope.stats(session.use().admin, estimate)
    groups = stats.groups or ()
    try:
        pauses = await list_pauses(session, scope, [one.group for one in groups])
        led = await session.use().controls.led([Inbox(one.group, one.topic) for one in groups if one.ready])
    except Unsupported:
        return stats
    except MqdelayError:
        return replace(stats, pauses=None)
    if stats.groups is None:
        return replace(stats, pauses=pauses if scope.group else None)
    return replace(stats, pauses=pauses, groups=[_marked(one, pauses, led) for one in groups])


async def carry_over(session: Session, old: Inbox, group: str) -> None:
    """Pause a renamed group where its old name is paused."""
    with suppress(Unsupported):
        controls = session.use().controls
        is_paused = any(pause.topic is None for pause in await controls.pauses(group))
        for pause in await controls.pauses(old.group):
            if pause.topic == old.topic:
                await controls.pause(group, pause)
            elif pause.topic is None and not is_paused:
                is_new = await _topics_of(session, group) == []
                await controls.pause(group, pause if is_new else pause._replace(topic=old.topic))


async def forget(session: Session, group: str, topics: Sequence[str], *, maybe_all: bool) -> None:
    """Delete the pauses of topics that a group has left, and everything once it has left them all."""
    with suppress(Unsupported):
        controls, left = session.use().controls, await _topics_of(session, group)
        if left == [] or (left is None and maybe_all):
            await controls.remove(group)
            return
        for pause in await controls.pauses(group):
            if pause.topic in topics:
                await controls.resume(group, pause.topic)


def _marked(one: GroupStats, pauses: Sequence[GroupPause], led: set[Inbox]) -> GroupStats:
    paused = any(pause.group == one.group and pause.topic in (None, one.topic) for pause in pauses)
    limited = Inbox(one.group, one.topic) in led
    # A worker that may start nothing fetches nothing, so the server does not count it.
    consumers = None if (paused or limited) and not one.consumers else one.consumers
    return replace(one, paused=paused, limited=limited, consumers=consumers)


async def _split(
    session: Session, group: str | Worker, name: str, whole: Pause, stored: Sequence[Pause], but: str
) -> None:
    """Turn the pause of a whole group into one for each of its other topics."""
    topics = await _topics_of(session, name) or (group.topics if isinstance(group, Worker) else None)
    if topics is None:
        raise InvalidArgument(
            f"all of group {name!r} is paused, and its other topics cannot be listed to keep them so: "
            "resume the whole group, or name its worker (app:worker) in place of the group"
        )
    controls = session.use().controls
    longer = {one.topic for one in stored if not one.throttled and _length(one) > _length(whole)}
    try:
        for other in set(topics) - longer - {but}:
            await controls.pause(name, whole._replace(topic=other))
        await controls.pause(name, whole._replace(left_ms=0))
    except (PublishError, Unavailable) as error:
        raise Unavailable(
            f"all of group {name!r} is paused, and pauses for its other topics cannot be stored: {error}. "
            "Resuming the whole group stores nothing"
        ) from None


async def _refuse_a_typo(session: Session, scope: Scope, group: str) -> None:
    try:
        await scope.inboxes(session.use().admin)
    except Unsupported as cannot_list:
        if not await session.use().controls.may_know(group):
            raise InvalidArgument(
                f"no worker of group {group!r} has run with pauses yet: check its spelling. {cannot_list}"
            ) from None


async def _topics_of(session: Session, group: str) -> list[str] | None:
    try:
        return [inbox.topic for inbox in await session.use().admin.inboxes() if inbox.group == group]
    except Unsupported:
        return None


def _read(group: str | Worker, topic: AnyTopic) -> tuple[Scope, str]:
    scope = Scope(group, topic)
    if scope.group is None:
        raise InvalidArgument("name the group")
    return scope, scope.group


def _topic_name(topic: AnyTopic) -> str | None:
    return None if topic is None else as_topic(topic).name


def _length(pause: Pause) -> float:
    return math.inf if pause.left_ms is None else pause.left_ms


def _shown(session: Session, group: str, pause: Pause) -> GroupPause:
    until = None if pause.left_ms is None else to_datetime(session.clock.now_ms() + pause.left_ms)
    return GroupPause(group, pause.topic, until, pause.throttled)
