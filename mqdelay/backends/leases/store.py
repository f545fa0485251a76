"""The contract between the lease loop and a store.

A message waits under its topic. When it falls due, the first worker to notice gives a copy to each of the
topic's inboxes. Claiming a copy moves its time to the end of a lease, so one that is never settled simply
falls due again.

Every call is atomic, ends within the timeout and raises only `MqdelayError`s. Times are the store's own.
"""

import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from mqdelay._contract.admin import Finding, GroupStats
from mqdelay._model.envelope import Inbox
from mqdelay._model.errors import ConfigurationError, Unavailable

BATCH_SIZE = 500
BATCH_BYTES = 4 * 1024 * 1024
"""A batch ends with the record that takes it past this."""
KEY_PAGE_SIZE = 200
"""A cancel by prefix withdraws about this many keys at a time."""
LONGEST_SLEEP_MS = 5000
"""A worker looks at least this often, so a wake-up that goes missing only makes a message late."""
NOTICE_MS = 2 * LONGEST_SLEEP_MS
"""Workers are told of waits shorter than this. They come across the longer ones in time."""
UNATTENDED_MS = LONGEST_SLEEP_MS + 1000
"""An inbox has no consumer if it has had something due for this long, and nobody holds anything."""


class Declined(Unavailable):
    """The store answered that it changed nothing."""


class Lease(NamedTuple):
    """The right to settle a copy, until someone else claims it."""

    copy: int
    token: int


class NewMessage(NamedTuple):
    topic: str
    topic_key: str | None
    wait_ms: int
    record: bytes


class Stored(NamedTuple):
    """A copy that is not yet due."""

    wake_ms: int
    copy: int
    record: bytes


class Successor(NamedTuple):
    lease: Lease
    wait_ms: int
    dead: bool
    record: bytes


class Copy(NamedTuple):
    lease: Lease
    interruptions: int
    record: bytes


@dataclass(slots=True)
class Request:
    """All that a worker has to say, applied in this order. A lease that was lost changes nothing."""

    inbox: Inbox
    acks: Sequence[Lease] = ()
    successors: Sequence[Successor] = ()
    renewals: Sequence[Lease] = ()
    claims: int = 0
    lease_ms: int = 0
    """How long renewals and claims last. A renewal for 0 lets go."""
    token: int = field(default_factory=lambda: 1 + secrets.randbits(62))
    """Marks the copies that it claims, so that they can be found if the reply is lost."""

    def soonest(self) -> dict[str, int]:
        waits = [successor.wait_ms for successor in self.successors if not successor.dead]
        if self.renewals and not self.lease_ms:
            waits.append(0)
        return {self.inbox.topic: min(waits)} if waits else {}


@dataclass(slots=True)
class Reply:
    lost: Sequence[Lease] = ()
    """The renewals that came too late."""
    claimed: Sequence[Copy] = ()
    wait_ms: int | None = None
    """Until there is more to claim. It is known only if claims were asked for."""
    groups: frozenset[str] | None = None
    """The topic's groups. They are known only if claims or renewals were asked for."""


@dataclass(slots=True)
class StoreCounts:
    waiting: list[tuple[str, int, int]] = field(default_factory=list)
    """A topic, one of `TIME_LEFT_BOUNDS_MS`, and a count."""
    parked: dict[str, int] = field(default_factory=dict)
    groups: list[GroupStats] = field(default_factory=list)
    estimated: bool = False


Notify = Callable[[str | None, int], None]
"""Takes a topic, or None for all of them, and the milliseconds until it has something due."""


class Store(Protocol):
    waits_for_disk: bool
    """Whether each `write` does."""

    async def connect(self) -> None:
        """Make sure of a live connection, and of a layout that this release can use."""

    def clone(self) -> "Store":
        """The same store on connections of its own, for another event loop."""

    async def declare_some(self, inboxes: Sequence[Inbox]) -> bool:
        """Add the inboxes that are missing, in order, and wake their topics. True once all are there.

        What is due already belongs to a topic's earlier inboxes, so an inbox is added only when all that
        has been copied to them. Each call copies a batch. A topic's first inbox gets all that is due.
        """

    async def restore(self, inboxes: Sequence[Inbox]) -> None:
        """Add inboxes that the store has lost, all at once. Each gets a copy of what is due."""

    async def write(
        self,
        withdrawals: Sequence[tuple[str, str]],
        messages: Sequence[NewMessage],
        offers: Sequence[NewMessage] = (),
    ) -> Sequence[bytes | None]:
        """Withdraw these topics and keys, then add the messages, then each offer that `find` has nothing for.

        Withdrawing deletes every copy but dead letters, which stay, and vanish if they are replayed.
        Returns, for each offer, None if it was added, or else the record that was found.
        """

    async def find(self, topic: str, key: str) -> Stored | None:
        """The key's message, if it is not yet due and so has not been copied to any inbox."""

    async def keys_starting(self, start: str, cursor: str | None) -> tuple[Sequence[str], str | None]:
        """A page of the `topic_key`s that start with this text, and a cursor unless it is the last page.

        A key that has a copy throughout is in some page. It may be in several, and a page may be empty.
        """

    async def reschedule(self, copy: int, message: NewMessage) -> bool:
        """Give what `find` returned a new wait and record. False if it would no longer find it."""

    async def topics(self) -> Sequence[str]:
        """Those that have any message."""

    async def waiting(
        self, topic: str, group: str | None, after: tuple[int, int], until_ms: int, limit: int
    ) -> Sequence[Stored]:
        """A batch of a group's retries, or of what no group has yet. `after` is a time and a copy."""

    async def exchange(self, request: Request) -> Reply: ...

    async def undo_claim(self, request: Request) -> None:
        """Make due again what it claimed, if it was applied. That does not count as an interruption."""

    async def leased_copy(self, inbox: Inbox, copy: int) -> Copy | None:
        """A copy with its latest lease, whoever has that. It may be a dead letter."""

    async def holds(self, leases: Sequence[Lease]) -> set[Lease]:
        """Those whose copy has been neither withdrawn nor claimed by another."""

    async def check_wake_ups(self) -> None:
        """Raise if the server is set up so that `listen` cannot work."""

    async def listen(self, notify: Notify) -> None:
        """Pass on notices until the connection fails. Notifies every topic once it is listening."""

    async def inboxes(self) -> Sequence[Inbox]: ...

    async def count_messages(self, estimate: bool = False) -> StoreCounts:
        """See `Admin.stats`."""

    async def dead_letters(
        self, inbox: Inbox, after: tuple[int, int], until_ms: int
    ) -> Sequence[tuple[int, Copy]]:
        """A batch, each with the time that it died. `after` is such a time, and a copy's number."""

    async def remove_some(self, inbox: Inbox) -> bool:
        """Delete a batch of an inbox's copies, and the inbox with the last. True once it is gone."""

    async def move_some(self, inbox: Inbox, group: str) -> bool:
        """Give a batch of an inbox's copies to another group. True once none is left.

        That group takes the inbox's place with the last batch, so no message is copied to both.
        A copy that a worker holds moves too, and may lose its lease.
        """

    async def now_ms(self) -> int: ...

    async def diagnose(self) -> Sequence[Finding]: ...

    async def close(self) -> None: ...


def topic_key(topic: str, key: str) -> str:
    return f"{topic} {key}"


def soonest(messages: Iterable[NewMessage]) -> dict[str, int]:
    """The shortest wait of each topic."""
    waits: dict[str, int] = {}
    for topic, _, wait_ms, _ in messages:
        if topic not in waits or wait_ms < waits[topic]:
            waits[topic] = wait_ms
    return waits


def pass_on(notice: str, notify: Notify) -> None:
    """Read a notice, which is a topic and a wait. Others may write to the same channel."""
    topic, _, wait_ms = notice.partition(" ")
    if wait_ms.isdecimal():
        notify(topic, int(wait_ms))


def check_format(version: int, newest: int, where: object) -> None:
    if version > newest:
        raise ConfigurationError(
            f"{where} holds format {version}, and this release reads up to {newest}: upgrade mqdelay"
        )
