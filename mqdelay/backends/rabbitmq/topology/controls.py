"""The queues behind pauses and leads. A worker needs only to read and write them, once they exist."""

from mqdelay._contract.setup import Plan
from mqdelay._model.envelope import Inbox
from mqdelay.backends.rabbitmq.topology.resources import (
    _QUORUM,
    Binding,
    Exchange,
    Queue,
    ResourceSet,
    Topology,
)


class PauseQueues:
    """`pauses` holds a message for each of a group's pauses. `notices` tells its workers of a new one."""

    def __init__(self, topology: Topology, group: str) -> None:
        self.exchange = topology.name("controls")
        self.pauses = topology.name(f"pauses.{group}")
        self.notices = topology.name(f"notices.{group}")
        queues = [Queue(self.pauses, _QUORUM), Queue(self.notices, _QUORUM)]
        bindings = [Binding(self.exchange, queue, queue.name) for queue in queues]
        self.resources = ResourceSet(self.pauses, (Exchange(self.exchange, "direct"), *queues, *bindings))


def lead_queue(topology: Topology, inbox: Inbox) -> ResourceSet:
    """It stays empty. Its one consumer leads the topic."""
    queue = Queue(topology.name(f"lead.{inbox.group}:{inbox.topic}"), _QUORUM)
    return ResourceSet(queue.name, (queue,))


def control_resources(topology: Topology, plan: Plan) -> list[ResourceSet]:
    groups = dict.fromkeys(inbox.group for inbox in plan.inboxes)
    return [
        *(PauseQueues(topology, group).resources for group in groups),
        *(lead_queue(topology, inbox) for inbox in plan.limited),
    ]
