"""The contract for looking into a backend and repairing it."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, Protocol, runtime_checkable

from mqdelay._contract.delivery import Delivery
from mqdelay._model.envelope import Envelope, Inbox
from mqdelay._model.errors import Unavailable
from mqdelay._model.limits import DAY_MS, MAX_DELAY_MS

TIME_LEFT_BOUNDS_MS = (60_000, 600_000, 3_600_000, DAY_MS, 30 * DAY_MS, MAX_DELAY_MS)


@dataclass(frozen=True, slots=True)
class GroupStats:
    """One group's share of one topic. None means that the backend cannot know."""

    group: str
    topic: str
    ready: int | None
    """Due, and not held by a worker."""
    dead: int | None
    consumers: int | None = None
    """Unknown while a pause or a limit keeps its workers from fetching."""
    paused: bool = False
    """Whether one of `Stats.pauses` applies to it."""
    limited: bool = False
    """Whether it has a backlog, and a worker that runs it under a `limit=`."""


@dataclass(frozen=True, slots=True)
class GroupPause:
    """A time in which a group starts no message. `str()` puts it in a sentence."""

    group: str
    topic: str | None
    """None for all of the group's topics."""
    until: datetime | None
    """None if it lasts until it is resumed."""
    throttled: bool = False
    """Whether a handler raised `Throttled`. If not, an operator paused it."""

    def __str__(self) -> str:
        who = f"Group {self.group} on {self.topic}" if self.topic else f"Group {self.group}"
        until = f"{self.until:%Y-%m-%d %H:%M:%SZ}" if self.until else "it is resumed"
        return f"{who} is {'throttled' if self.throttled else 'paused'} until {until}"


@dataclass(frozen=True, slots=True)
class KeptStats:
    """RabbitMQ: due messages that an exchange of yours has not taken."""

    exchange: str
    keys: str | None
    """The kind of routing key, such as `shop.*.idle`. None if they are of any kind."""
    count: int | None
    """None if the broker does not say."""
    set_aside: bool = False
    """If true, they wait to be released and hold nothing up. If false, the broker keeps trying them."""


@dataclass(frozen=True, slots=True)
class BridgeStats:
    """RabbitMQ: a queue that `mqdelay bridge` reads. None means that it could not be counted."""

    exchange: str
    side: Literal["from", "to"]
    """Side "from" counts what is published and not yet delayed. "to" counts what is due and not delivered."""
    backlog: int | None
    readers: int | None
    """The bridges that are reading it. Only one at a time reads a "from" queue."""


@dataclass(frozen=True, slots=True)
class KeptTally:
    """What releasing or discarding did. Routable messages that were only held up arrive, uncounted."""

    delivered: int
    discarded: int
    left: int
    """Set aside until the next release or discard."""
    note: str | None = None
    """Why more may be kept than these numbers show."""


@dataclass(frozen=True, slots=True)
class Stats:
    """What `Admin.stats` counted. None means that the backend cannot know, and never means zero.

    The counts are taken one after another, so a message that moves meanwhile may be missed or counted
    twice.
    """

    waiting: int | None
    """Not yet due, retries included."""
    waiting_by_topic: Mapping[str, int] | None
    waiting_by_time_left: Mapping[int, int] | None
    """For each of `TIME_LEFT_BOUNDS_MS`, how many fall due between the bound before and that one."""
    parked: int | None
    """Due, with no group to go to."""
    parked_by_topic: Mapping[str, int] | None
    groups: Sequence[GroupStats] | None
    waiting_by_rung: Mapping[int, int] | None = None
    """RabbitMQ: by the wait, in milliseconds, of the queue that they are in now. Longer ones may follow."""
    unsorted: int | None = 0
    """RabbitMQ: parked, and not under any topic."""
    unreadable: int | None = 0
    """RabbitMQ: set aside outside any group's dead letters."""
    note: str | None = None
    """How to learn what is unknown, or why no group is shown."""
    kept: int | None = 0
    """RabbitMQ: due, and not taken by the exchange of yours that they were published for."""
    kept_by_kind: Sequence[KeptStats] | None = ()
    estimated: bool = False
    """If true, the numbers of waiting messages that are 10,000 or more may come from a sample."""
    stalled: int | None = 0
    """RabbitMQ: done with a rung that has not passed them on, as after a restart. They are not in `waiting`.

    The figure can be ten seconds old, and a busy rung has a few for a moment.
    """
    bridge_backlog: int | None = 0
    """RabbitMQ: waiting for a bridge to read or to deliver them. They are not in `waiting`."""
    bridges: Sequence[BridgeStats] | None = ()
    pauses: Sequence[GroupPause] | None = ()
    """Those in force for the groups and topics that were asked about."""


@dataclass(frozen=True, slots=True)
class Finding:
    """One result of `Admin.doctor`: `text` says what was seen, and `fix` says what to do about it.

    `level` is "ok", "unknown" if the check could not be made, "warning", or "fault". The texts are for
    people and may change, so have programs look only at the level.
    """

    level: Literal["ok", "unknown", "warning", "fault"]
    text: str
    fix: str | None = None


class Unreplayable:
    """Marks a dead letter that could not be sent again as it is. It can only be dropped."""


class Admin(Protocol):
    """`named` is the inboxes that the caller is asking about, for a server that cannot list them."""

    async def inboxes(self, named: Sequence[Inbox] = ()) -> Sequence[Inbox]:
        """Every declared inbox, or just those of `named` that may exist.

        Raises `Unsupported`, with the way out, where none is named and they cannot be listed.
        """

    async def stats(self, named: Sequence[Inbox] = (), estimate: bool = False) -> Stats:
        """Count, and change nothing. `estimate` allows what `Stats.estimated` describes."""

    def dead_letters(self, inbox: Inbox) -> AsyncGenerator[Sequence[Delivery], None]:
        """The dead letters that are there now, oldest first, a page at a time. The caller closes this.

        The caller settles a page's letters, many at once, before it asks for the next.
        `ack` drops one and `replace` replays it; both have reached the server once the generator is
        closed, and the others are as they were. A replay of a withdrawn message never runs.
        """

    async def remove(self, inbox: Inbox) -> None:
        """Delete an inbox with its backlog and its dead letters."""

    async def move(self, inbox: Inbox, group: str) -> None:
        """Give an inbox's place, backlog, retries and dead letters to another group, which may exist.

        If it is interrupted nothing is lost, and the inbox is listed until a later call has finished.
        """

    async def diagnose(self) -> Sequence[Finding]:
        """Check the server's version and settings, and its clock where that can be seen."""


@runtime_checkable
class SendsCanary(Protocol):
    """An `Admin` that can try a delay without making a group for it."""

    async def round_trip(self, canary: Envelope, delay_ms: int, timeout: float) -> float:
        """Send a delayed message to this process alone, and return the seconds that it took.

        Raises `Unsupported` if it cannot be tried, and `TimeoutError` after `timeout` seconds.
        """


@runtime_checkable
class Glances(Protocol):
    """An `Admin` whose `stats` costs the server too much to call every few seconds."""

    async def glance(self, named: Sequence[Inbox]) -> Stats:
        """Count the named inboxes. `waiting` and `stalled` may be minutes old, and the rest incomplete."""


@runtime_checkable
class SkipsEmpty(Protocol):
    """An `Admin` whose `dead_letters` takes many round trips, even to find none."""

    async def without_letters(self, inboxes: Sequence[Inbox]) -> set[Inbox]:
        """Some or all of those that have no dead letter. It looks at many at once."""


@runtime_checkable
class KeepsUnroutable(Protocol):
    """An `Admin` of a backend that delivers to the user's own exchanges."""

    async def settle_kept(self, exchange: str, keys: str, *, discard: bool) -> KeptTally:
        """Deliver or delete the kept messages whose routing keys match the shell-style pattern."""


def judge_clock(theirs_ms: float, asked_ms: int, answered_ms: int, tolerance_ms: int) -> Finding:
    """The server read its clock at some time between the two of ours: a slow answer is no skew."""
    server_ahead_ms = theirs_ms - min(max(theirs_ms, asked_ms), answered_ms)
    if abs(server_ahead_ms) <= tolerance_ms:
        return Finding("ok", f"The server's clock is within {tolerance_ms / 1000:g}s of this machine's")
    side = "ahead of" if server_ahead_ms > 0 else "behind"
    return Finding(
        "warning",
        f"The server's clock is {abs(server_ahead_ms) / 1000:,.1f}s {side} this machine's",
        "Run NTP everywhere: a worker whose clock is behind the publisher's runs messages late",
    )


class LettersHidden(Unavailable):
    """A pass over dead letters has ended, and the server may be holding others out of sight."""
