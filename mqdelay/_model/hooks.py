"""Hooks and their events. `mqdelay.hooks` is their public name."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, TypeAlias, TypeVar

_log = logging.getLogger("mqdelay")

Outcome: TypeAlias = Literal["done", "retry", "snooze", "dead", "expired", "withdrawn", "interrupted"]
"""How an attempt ended. "withdrawn" is a failure after its key was cancelled or replaced, and "interrupted"
is a handler that was still running when its worker stopped."""


@dataclass(slots=True)
class Publication:
    """One message on its way out, as `Hook.publishing` sees it."""

    id: str
    """The id that its receipt will have."""
    topic: str
    """The topic's name."""
    key: str | None
    """Its key, as text."""
    due_at: datetime
    """When it falls due."""
    headers: dict[str, Any]
    """A hook may change these before it yields. A value that `publish` would refuse fails the publish."""
    error: BaseException | None = None
    """Why the publish failed. It is set by the time the hook's block ends."""


@dataclass(slots=True)
class Run:
    """One attempt at one message. `body`, `outcome` and `error` are set by the time the hook's block ends.

    A message that has expired, or that the worker sends straight to dead letters, has a run too, although
    its handler is not called.
    """

    id: str
    """The message's id, which is the same on every attempt."""
    topic: str
    """The topic's name."""
    group: str
    """The worker's group."""
    key: str | None
    """The message's key, as text."""
    headers: Mapping[str, Any]
    """The publisher's headers, and any that its hooks added."""
    attempt: int
    """Counted from 1."""
    due_at: datetime
    """When this attempt fell due."""
    started_at: datetime
    """When it started, by the worker's clock."""
    body: Any = None
    """None if the payload could not be read."""
    outcome: Outcome = "interrupted"
    """What became of the message."""
    error: BaseException | None = None
    """What the handler raised, including a `Retry`, `Snooze` or `Reject`."""
    _first_due_at: datetime | None = field(default=None, repr=False)

    @property
    def first_due_at(self) -> datetime:
        """The time that the publisher asked for, which retries, snoozes and replays leave as it is."""
        return self._first_due_at or self.due_at


class Hook:
    """Watches publishes and attempts. Pass one in the `hooks=` of a client or a worker.

    Override either method with a context manager, such as one made by `contextlib.contextmanager`. It runs
    on the event loop, so it must not block. One that raises is logged, and changes nothing.
    """

    def publishing(self, publication: Publication) -> AbstractContextManager[object]:
        """Surrounds the storing of one message. A failure is in `publication.error`, not raised here."""
        return nullcontext()

    def handling(self, run: Run) -> AbstractContextManager[object]:
        """Surrounds one attempt. Its result is in `run.outcome` and `run.error`, not raised here."""
        return nullcontext()


_Event = TypeVar("_Event", Publication, Run)


@contextmanager
def observed(
    observers: Iterable[Callable[[_Event], AbstractContextManager[object]]], event: _Event
) -> Iterator[None]:
    entered = []
    try:
        for observe in observers:
            try:
                block = observe(event)
                block.__enter__()
                entered.append(block)
            except Exception:
                _log_failure(event)
        yield
    finally:
        for block in reversed(entered):
            try:
                block.__exit__(None, None, None)
            except Exception:
                _log_failure(event)


def _log_failure(event: Publication | Run) -> None:
    fields: dict[str, object] = {"topic": event.topic, "message_id": event.id}
    if isinstance(event, Run):
        fields |= {"group": event.group, "attempt": event.attempt}
    _log.exception("A hook failed; the message is not affected", extra=fields)
