"""Retiring a group, and renaming one."""

from mqdelay._client.session import Session
from mqdelay._contract.admin import GroupStats
from mqdelay._model.envelope import Inbox
from mqdelay._model.errors import ConfigurationError, InvalidArgument
from mqdelay._model.periodic import job_topic
from mqdelay._worker.worker import Worker
from mqdelay.admin._pauses import carry_over, count_with_pauses, forget
from mqdelay.admin._scope import AnyTopic, Scope


async def unsubscribe_group(
    session: Session, group: str | Worker, topic: AnyTopic, dry_run: bool
) -> list[GroupStats]:
    scope = Scope(group, topic)
    if scope.group is None:
        raise InvalidArgument("name the group to unsubscribe")
    retired = await _count_stopped(session, scope)
    if not dry_run:
        for had in retired:
            await session.use().admin.remove(Inbox(had.group, had.topic))
        await forget(session, scope.group, [had.topic for had in retired], maybe_all=topic is None)
    return retired


async def rename_group(
    session: Session, group: str | Worker, to: str | Worker, topic: AnyTopic, dry_run: bool
) -> list[GroupStats]:
    old, new = Scope(group, topic), Scope(to, topic)
    if old.group is None or new.group is None:
        raise InvalidArgument("name the group to rename, and its new name")
    if old.group == new.group:
        raise InvalidArgument(f"group {old.group!r} has that name already: give the old name, then the new")
    found = await _count_stopped(session, old.within(new))
    # A periodic job's topic has the group's name in it, so the new group would never read the old one's.
    moved = [had for had in found if not had.topic.startswith(job_topic(old.group, ""))]
    if not dry_run:
        for had in moved:
            await carry_over(session, Inbox(had.group, had.topic), new.group)
            await session.use().admin.move(Inbox(had.group, had.topic), new.group)
        await forget(session, old.group, [had.topic for had in moved], maybe_all=False)
    return moved


async def _count_stopped(session: Session, scope: Scope) -> list[GroupStats]:
    """What the group has on each topic. Raises if any of its workers is seen to run."""
    inboxes = await scope.inboxes(session.use().admin)
    counts = {(g.group, g.topic): g for g in (await count_with_pauses(session, scope)).groups or ()}
    found = [counts.get(inbox, GroupStats(*inbox, None, None)) for inbox in inboxes]
    if running := [g.topic for g in found if g.consumers or g.limited]:
        raise ConfigurationError(
            f"group {scope.group!r} is still consuming {', '.join(running)}: "
            "stop its workers first, or they would subscribe again"
        )
    return found
