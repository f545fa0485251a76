"""Every exchange and queue that mqdelay declares, as data.

RabbitMQ never lets a queue's arguments change, so changing one here needs a new name for the queue.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from mqdelay._contract.ledger import HORIZON_MS
from mqdelay._model.envelope import Inbox
from mqdelay._model.limits import DAY_MS
from mqdelay._model.periodic import JOB_PREFIX

Arguments: TypeAlias = Mapping[str, str | int | None]

TO_HEADER = "mqdelay-to"
TO_TOPICS = "topics"

# The default delivery limit of 4.x drops messages, and 3.10 reads "unlimited" (-1) as none at all.
_QUORUM: Arguments = {"x-queue-type": "quorum", "x-delivery-limit": 2**31 - 1}

StreamKind: TypeAlias = Literal["keys", "snapshots", "ticks"]
"""A topic's key records, the snapshots of those, and the key records of a periodic job's ticks."""
# A limit on size never takes a stream's newest messages, however long it has been idle.
_RETENTION: Mapping[StreamKind, Arguments] = {
    "keys": {"x-max-age": f"{HORIZON_MS // DAY_MS}D", "x-stream-max-segment-size-bytes": 20_000_000},
    "snapshots": {"x-max-length-bytes": 200_000_000, "x-stream-max-segment-size-bytes": 20_000_000},
    "ticks": {"x-max-length-bytes": 500_000, "x-stream-max-segment-size-bytes": 100_000},
}
STREAM_KINDS = tuple(_RETENTION)


@dataclass(frozen=True, slots=True)
class Exchange:
    name: str
    type: str
    arguments: Arguments = field(default_factory=dict)


class SourceExchange(Exchange):
    """A user's, created if it is missing. Any type will do that can route everything to one binding."""


@dataclass(frozen=True, slots=True)
class Queue:
    name: str
    arguments: Arguments


@dataclass(frozen=True, slots=True)
class Binding:
    source: str
    destination: Exchange | Queue
    routing_key: str = ""
    arguments: Arguments = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class UsersExchange:
    """Checked for, but never declared."""

    name: str


Declaration: TypeAlias = Exchange | Queue | Binding | UsersExchange


@dataclass(frozen=True, slots=True)
class ResourceSet:
    """Exchanges, queues and bindings that are declared together, in order, such as one rung."""

    name: str
    declarations: tuple[Declaration, ...] = field(compare=False)
    hint: str = field(default="", compare=False)
    """What to tell the user if the broker refuses them."""
    parks: bool = field(default=False, compare=False)
    """Whether a message that finds it missing is parked, so that a sweep declares it again."""


def forwarding_queue(name: str, exchange: str, extra: Arguments | None = None) -> Queue:
    """A quorum queue that lets go of a dead-lettered message only once the next queue has it."""
    forwarding = {"x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish"}
    return Queue(name, {**_QUORUM, **forwarding, "x-dead-letter-exchange": exchange, **(extra or {})})


def on_header(source: str, destination: Exchange | Queue, header: str, value: str) -> Binding:
    return Binding(source, destination, arguments={"x-match": "all", header: value})


def to_ready(inbox: Inbox) -> str:
    return f"ready.{inbox.group}:{inbox.topic}"


def to_dead(inbox: Inbox) -> str:
    return f"dead.{inbox.group}:{inbox.topic}"


class Topology:
    """The objects of one namespace that do not depend on how messages wait."""

    def __init__(self, namespace: str) -> None:
        self.namespace = namespace
        self.parked = self.name("parked")
        self.unreadable = self.name("unreadable")
        self.due = self.headers_exchange("due")
        self.core = self._core()

    def name(self, suffix: str) -> str:
        """An object's name. The suffix of a queue that `due` feeds is also its `mqdelay-to` value."""
        return f"{self.namespace}.{suffix}"

    def headers_exchange(self, suffix: str) -> Exchange:
        return Exchange(self.name(suffix), "headers", {"alternate-exchange": self.parked})

    def from_due(self, destination: Exchange | Queue) -> Binding:
        return on_header(self.due.name, destination, TO_HEADER, destination.name.partition(".")[2])

    def inbox(self, inbox: Inbox) -> ResourceSet:
        dead = self._holding_queue(self.name(to_dead(inbox)))
        # pika rejects a message that it cannot parse without telling us; this is how it is kept.
        ready = forwarding_queue(
            self.name(to_ready(inbox)), self.name("dead"), {"x-dead-letter-routing-key": dead.name}
        )
        return ResourceSet(
            ready.name,
            (
                dead,
                self.from_due(dead),
                Binding(self.name("dead"), dead, dead.name),
                ready,
                self.from_due(ready),
                Binding(self.name(TO_TOPICS), ready, inbox.topic),
                *self.unclaimed(inbox.topic).declarations,
            ),
        )

    def unclaimed(self, topic: str) -> ResourceSet:
        """Where a topic's messages rest while it has no group, so that nobody sifts through them."""
        queue = self._holding_queue(self.name(f"unclaimed.{topic}"))
        return ResourceSet(queue.name, (queue, Binding(self.name("unclaimed"), queue, topic)))

    def key_stream(self, topic: str, kind: StreamKind = "keys") -> ResourceSet:
        exchange = Exchange(self.name(kind), "direct")
        stream = Queue(self.name(f"{kind}.{topic}"), {"x-queue-type": "stream", **_RETENTION[kind]})
        return ResourceSet(stream.name, (exchange, stream, Binding(exchange.name, stream, topic)))

    def key_streams(self, topic: str) -> list[ResourceSet]:
        """All that a topic's keys may need."""
        kinds = [kind for kind in STREAM_KINDS if kind != "ticks" or topic.startswith(JOB_PREFIX)]
        return [self.key_stream(topic, kind) for kind in kinds]

    def key_store(self, identity: str) -> ResourceSet:
        """Records where the namespace keeps its keys: the broker refuses a second, different answer.

        The exchange that is named for the store lets users with no configure rights check too.
        """
        store = Exchange(self.name(f"keystore.{identity}"), "fanout")
        choice = Exchange(self.name("keystore"), "fanout", {"alternate-exchange": store.name})
        hint = (
            "This namespace may keep its keys in another place: give every publisher and worker the same "
            f"?keys= option. To move them once no keyed message waits, delete the exchanges {choice.name}*"
        )
        return ResourceSet(store.name, (choice, store), hint)

    def _core(self) -> ResourceSet:
        unreadable, parked = Queue(self.unreadable, _QUORUM), self._holding_queue(self.parked)
        unclaimed = Exchange(self.name("unclaimed"), "direct", {"alternate-exchange": self.parked})
        topics = Exchange(self.name(TO_TOPICS), "direct", {"alternate-exchange": unclaimed.name})
        return ResourceSet(
            self.due.name,
            (
                Exchange(self.unreadable, "fanout"),
                unreadable,
                Binding(self.unreadable, unreadable),
                Exchange(self.parked, "fanout"),
                parked,
                Binding(self.parked, parked),
                Exchange(self.name("dead"), "direct"),
                unclaimed,
                topics,
                self.due,
                self.from_due(topics),
            ),
        )

    def _holding_queue(self, name: str) -> Queue:
        return forwarding_queue(name, self.unreadable)
