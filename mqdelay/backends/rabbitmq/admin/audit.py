"""Comparing what a virtual host has with what mqdelay declares."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mqdelay._model.envelope import Inbox
from mqdelay.backends.rabbitmq.inspection.counts import inboxes_among, is_down, list_queues, rungs, suffixes
from mqdelay.backends.rabbitmq.inspection.management import Management
from mqdelay.backends.rabbitmq.topology.forwarder import Forwarder
from mqdelay.backends.rabbitmq.topology.ladder import Ladder
from mqdelay.backends.rabbitmq.topology.resources import (
    STREAM_KINDS,
    Binding,
    Declaration,
    Exchange,
    Queue,
    ResourceSet,
)
from mqdelay.backends.rabbitmq.topology.routing import Router

_QUEUE_COLUMNS = ("arguments", "message_bytes", "messages_dlx")


@dataclass(frozen=True, slots=True)
class Listing:
    """A virtual host, as the management API describes it."""

    queues: Mapping[str, Mapping[str, Any]]
    exchanges: Mapping[str, Mapping[str, Any]]
    bindings: Mapping[tuple[str, str, str], Sequence[Mapping[str, Any]]]

    @classmethod
    async def fetch(cls, management: Management) -> "Listing":
        queues = await list_queues(management, *_QUEUE_COLUMNS)
        exchanges = await management.get("exchanges", "name,arguments")
        bindings: dict[tuple[str, str, str], list[Mapping[str, Any]]] = {}
        for b in await management.get("bindings"):
            bindings.setdefault((b["source"], b["destination"], b["routing_key"]), []).append(b["arguments"])
        return cls(queues, {e["name"]: e for e in exchanges}, bindings)

    def has(self, declaration: Declaration) -> bool:
        if isinstance(declaration, Binding):
            ends = (declaration.source, declaration.destination.name, declaration.routing_key)
            return declaration.arguments in self.bindings.get(ends, ())
        return declaration.name in (self.queues if isinstance(declaration, Queue) else self.exchanges)

    def resources_in_use(self, router: Router) -> list[ResourceSet]:
        """Resource sets are declared on first use, so only those that have been begun need to be whole."""
        topology, ladder = router.topology, Ladder(router.topology)
        forwarders = [Forwarder.parse(name.removeprefix(topology.name(""))) for name in self._own(router)]
        begun = [
            resources
            for resources in router.strategy.resource_sets()
            if any(map(self.has, resources.declarations))
        ]
        if any(rung.name in self.queues for rung in rungs(topology)):
            begun += [
                ladder.base,
                *(resources for resources in ladder.resource_sets() if resources.name in self.queues),
            ]
        return [
            topology.core,
            *dict.fromkeys(begun),
            *map(topology.inbox, inboxes_among(topology, self.queues)),
            *(
                topology.key_stream(topic, kind)
                for kind in STREAM_KINDS
                for topic in suffixes(topology, kind, self.queues)
            ),
            *(forwarder.resources(topology) for forwarder in forwarders if forwarder),
        ]

    def missing(self, resource_sets: Iterable[ResourceSet]) -> list[Declaration]:
        """A binding is left out if one of its ends is missing too."""
        absent = [d for resources in resource_sets for d in resources.declarations if not self.has(d)]
        ends = {d.name for d in absent if not isinstance(d, Binding)}
        return [d for d in absent if not (isinstance(d, Binding) and {d.source, d.destination.name} & ends)]

    def altered(self, resource_sets: Iterable[ResourceSet]) -> Iterator[tuple[str, list[str]]]:
        """The queues that were made with other arguments, and which arguments those are."""
        queues = {
            d.name: d for resources in resource_sets for d in resources.declarations if isinstance(d, Queue)
        }
        for name in sorted(queues.keys() & self.queues.keys()):
            wanted, actual = queues[name].arguments, self.queues[name]["arguments"]
            if keys := [key for key in sorted({*wanted, *actual}) if wanted.get(key) != actual.get(key)]:
                yield name, keys

    def policy_targets(self, router: Router) -> list[Queue | Exchange]:
        """What a policy could harm, and what is declared later: any rung, and a new group's queues."""
        topology = router.topology
        later = [topology.inbox(Inbox("GROUP", "TOPIC")), topology.key_stream("TOPIC")]
        declarations = [
            *(Queue(name, self.queues[name]["arguments"]) for name in self._own(router)),
            *rungs(topology),
            *(d for resources in [*self.resources_in_use(router), *later] for d in resources.declarations),
        ]
        targets: dict[str, Queue | Exchange] = {
            d.name: d
            for d in declarations
            if (isinstance(d, Queue) and d.arguments.get("x-queue-type") in ("quorum", "stream"))
            or (isinstance(d, Exchange) and d.type == "x-delayed-message")
        }
        return list(targets.values())

    def without_statistics(self, router: Router) -> list[str]:
        """The queues that could be stalled unseen: statistics are off, or the queue is seconds old."""
        forwarding = (n for n in self._own(router) if "x-dead-letter-strategy" in self.queues[n]["arguments"])
        return [name for name in forwarding if self.queues[name].get("messages_dlx") is None]

    def unforwarded(self, router: Router) -> dict[str, int]:
        """For each queue, the due messages that no next queue has taken yet."""
        return {name: n for name in self._own(router) if (n := self.queues[name].get("messages_dlx"))}

    def down(self, router: Router) -> set[str]:
        return {name for name in self._own(router) if is_down(self.queues[name])}

    def _own(self, router: Router) -> list[str]:
        return [name for name in self.queues if name.startswith(router.topology.name(""))]
