"""Listing the messages that are not yet due."""

import re
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, Self

from mqdelay._client.answers import to_pending
from mqdelay._client.session import Session
from mqdelay._contract.schedule import Place, Waiting
from mqdelay._model.durations import Duration, to_ms
from mqdelay._model.errors import InvalidArgument
from mqdelay._model.pending import Pending
from mqdelay._model.topic import Topic, as_topic
from mqdelay.admin._scope import AnyTopic

_CURSOR = re.compile(r"([0-9]{1,14}):([^:]+):([^\0\ud800-\udfff]{1,255})")


class PendingList(list[Pending[Any]]):
    """Waiting messages, soonest first.

    `note` says what the backend cannot list, and is None where it lists everything. `next` is text to pass
    as `after=` for the next page, and is None on the last one.
    """

    def __init__(
        self, messages: Iterable[Pending[Any]] = (), note: str | None = None, next: str | None = None
    ) -> None:
        super().__init__(messages)
        self.note = note
        self.next = next


class _Cursor(NamedTuple):
    """Messages are in the order of their times, then of their topics, and then as the backend has them."""

    time_ms: int = 0
    topic: str = ""
    tie_break: str = ""

    @classmethod
    def read(cls, text: str) -> Self:
        if not isinstance(text, str) or not (parts := _CURSOR.fullmatch(text)):
            raise InvalidArgument("after= takes the `next` of an earlier list, or None for the first page")
        return cls(int(parts[1]), parts[2], parts[3])

    def place_in(self, topic: str) -> Place:
        if topic == self.topic:
            return self.time_ms, self.tie_break
        return self.time_ms + (topic < self.topic), ""


async def list_waiting(
    session: Session,
    topic: AnyTopic | Sequence[str | Topic[Any]],
    within: Duration | None,
    limit: int | None,
    after: str | None,
    progress: Callable[[int], object] | None,
) -> PendingList:
    if limit is not None and (not isinstance(limit, int) or limit < 1):
        raise InvalidArgument(f"a limit is a whole number from 1, or None for all, not {limit!r}")
    within_ms = None if within is None else to_ms(within)
    cursor = _Cursor() if after is None else _Cursor.read(after)
    schedule = session.use().schedule
    asked: Any = await schedule.topics() if topic is None else topic
    several = asked if isinstance(asked, list | tuple) else [asked]
    topics = {each.name: each for each in map(as_topic, several)}
    one_more = limit and limit + 1  # To learn whether a page follows.
    found: list[Waiting] = []
    for name in sorted(topics):
        await schedule.catch_up(name, progress)
        found += await schedule.waiting(name, within_ms, one_more, cursor.place_in(name))
        found = sorted(found, key=lambda each: each.place[0])[:one_more]
    page, next = found[:limit], None
    if len(page) < len(found):
        time_ms, tie_break = page[-1].place
        next = f"{time_ms}:{page[-1].topic}:{tie_break}"
    page.sort(key=attrgetter("due_ms"))  # A store's own times may be a few milliseconds off these.
    return PendingList((to_pending(each, topics[each.topic]) for each in page), schedule.note, next)
