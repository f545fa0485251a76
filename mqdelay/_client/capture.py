"""Where clients and outboxes look for a test that is capturing what they publish."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple, TypeVar

from mqdelay._client.session import Session
from mqdelay._contract.urls import Url
from mqdelay._model.clock import Clock
from mqdelay._model.envelope import Envelope
from mqdelay._model.errors import ConfigurationError

T = TypeVar("T")

active: "Capture | None" = None
"""One for the process, not for a context: the app may run on threads that the test did not start."""

_order = count()


class Cancel(NamedTuple):
    topic: str
    key: str
    is_prefix: bool = False


class Reschedule(NamedTuple):
    topic: str
    key: str
    due_ms: int


Change = Envelope | Cancel | Reschedule


@dataclass(eq=False)
class OutboxWrite:
    """One call of an outbox, which takes effect only if its transaction commits."""

    operations: Sequence[Change]
    committed: bool = False
    order: int = field(default_factory=_order.__next__)

    def commit(self) -> None:
        """For a commit that is seen as it happens, and so gives the write its place among the others."""
        self.order = next(_order)
        self.committed = True


class Capture(ABC):
    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.lock = threading.RLock()
        """Hold it to change `writes` or `polls`."""
        self.writes: list[OutboxWrite] = []
        self.polls: dict[Hashable, Any] = {}
        """Functions that find the commits that nothing announces, by what they look at."""
        self.cleanup = ExitStack()

    @abstractmethod
    def stand_in(self, session: Session) -> Session:
        """What a client uses meanwhile, in place of its own session."""

    @abstractmethod
    def call(self, session: Session, call: Callable[[Session], Awaitable[T]]) -> T:
        """Run a blocking client's call on the stand-in for its session."""

    @abstractmethod
    def _apply(self, operation: Change) -> None: ...

    def check(self, change: Change) -> None:  # noqa: B027
        """Raise for an outbox's write that the backend under test would refuse."""

    def relay(self) -> None:
        """Apply the outbox writes that have been committed since the last call."""
        with self.lock:
            for poll in self.polls.values():
                poll()
            for write in sorted((w for w in self.writes if w.committed), key=lambda write: write.order):
                self.writes.remove(write)
                for operation in write.operations:
                    self._apply(operation)

    @contextmanager
    def activated(self) -> Iterator[None]:
        global active
        if active:
            raise ConfigurationError("another VirtualClient is capturing: give one client all the workers")
        active = self
        with self.cleanup:
            try:
                yield
            finally:
                active = None


def url_or_stand_in(url: Url | None) -> Url | None:
    """A client that is made during a capture needs no URL."""
    return "memory://" if active and url is None and not os.environ.get("MQDELAY_URL") else url
