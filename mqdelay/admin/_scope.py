"""Which groups and topics a call is about."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from mqdelay._contract.admin import Admin, GroupStats, Stats
from mqdelay._model.envelope import Inbox
from mqdelay._model.errors import InvalidArgument
from mqdelay._model.limits import check_name
from mqdelay._model.topic import Topic, as_topic
from mqdelay._worker.worker import Worker

AnyGroup: TypeAlias = str | Worker | None
AnyTopic: TypeAlias = str | Topic[Any] | None

_MOST_SUGGESTIONS = 10


class Scope:
    def __init__(self, group: AnyGroup, topic: AnyTopic) -> None:
        self.group = group.group if isinstance(group, Worker) else group
        if self.group is not None:
            check_name("group", self.group)
        self._topics: Sequence[str] | None = None
        if topic is not None:
            self._topics = [as_topic(topic).name]
        elif isinstance(group, Worker):
            self._topics = group.topics

    @property
    def named(self) -> list[Inbox]:
        """The inboxes that are known without asking for a list."""
        return [Inbox(self.group, name) for name in self._topics or ()] if self.group else []

    def within(self, other: "Scope") -> "Scope":
        """This group, on those of its topics that the other scope has too."""
        narrowed = Scope(self.group, None)
        narrowed._topics = self._topics
        if other._topics is not None:
            narrowed._topics = [name for name in other._topics if name in (self._topics or [name])]
        return narrowed

    def __contains__(self, item: Inbox | GroupStats) -> bool:
        return self.group in (None, item.group) and (self._topics is None or item.topic in self._topics)

    async def inboxes(self, admin: Admin) -> Sequence[Inbox]:
        """A name that matches nothing is an error, so that a slip is not taken for "no dead letters"."""
        listed = await admin.inboxes(self.named)
        found = [inbox for inbox in listed if inbox in self]
        if not found and self._narrows:
            raise InvalidArgument(self._no_match(listed))
        return found

    async def stats(self, admin: Admin, estimate: bool = False) -> Stats:
        stats = await admin.stats(self.named, estimate)
        if stats.groups is None:
            return stats
        found = [group for group in stats.groups if group in self]
        note = self._no_match(stats.groups) if not found and self._narrows else stats.note
        return replace(stats, groups=found, note=note)

    @property
    def _narrows(self) -> bool:
        return self.group is not None or self._topics is not None

    def _no_match(self, others: Sequence[Inbox | GroupStats]) -> str:
        who = f"group {self.group!r} is not" if self.group else "no group is"
        what = " or ".join(map(repr, self._topics)) if self._topics else "any topic"
        known = ", ".join(f"{other.group} on {other.topic}" for other in others[:_MOST_SUGGESTIONS])
        return f"{who} subscribed to {what}" + (f"; try {known}" if known else "")
