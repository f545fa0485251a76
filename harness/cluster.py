"""A RabbitMQ cluster whose nodes can be cut off from each other."""

import uuid
from contextlib import ExitStack
from typing import Self

from testcontainers.core.container import DockerContainer
from testcontainers.core.network import Network

from pytest_mqdelay.servers._rabbitmq import AMQP

from .base import LOOPBACK, require_engine
from .rabbitmq import RabbitMQ

INETRC = "/etc/rabbitmq/inetrc"


class Node(RabbitMQ):
    """Clients reach a node over the default network, and its peers over the cluster's own."""

    def __init__(
        self,
        cluster: "RabbitCluster",
        number: int,
        version: str,
        conf: str,
        tuned: bool,
        plugin_file: str | None,
    ) -> None:
        # Nodes start one by one, and would wait for any peer listed here that is not up yet.
        discovery = ["cluster_formation.peer_discovery_backend = classic_config"] + [
            f"cluster_formation.classic_config.nodes.{n} = rabbit@rabbit{n}" for n in range(1, number + 1)
        ]
        super().__init__(version, "\n".join([*discovery, conf]), tuned=tuned, plugin_file=plugin_file)
        self.cluster = cluster
        self.hostname = f"rabbit{number}"
        self.name = f"rabbit@{self.hostname}"

    def configure(self, container: DockerContainer) -> None:
        super().configure(container)
        container.with_envs(RABBITMQ_ERLANG_COOKIE=self.cluster.cookie, ERL_INETRC=INETRC)
        # A partition takes the node's own name out of /etc/hosts, and rabbitmqctl needs it.
        own_name = f'{{host, {{127,0,0,1}}, ["{self.hostname}"]}}.\n{{lookup, [file, native]}}.\n'
        container.with_copy_into_container(own_name.encode(), INETRC)
        # Looking up a peer that is gone must fail soon, and without asking an outside resolver.
        container.with_kwargs(hostname=self.hostname, dns=[LOOPBACK], dns_opt=["timeout:1", "attempts:1"])

    def after_create(self) -> None:
        self.cluster.heal(self)


class RabbitCluster:
    """Nodes that have joined each other. `url` lists them all.

    With `started`, only that many start at first, and `grow` starts the rest. A test that restarts
    nodes asks for `tuned`, or it may wait minutes for a message.
    """

    def __init__(
        self,
        version: str = "4.3",
        size: int = 3,
        conf: str = "",
        started: int | None = None,
        tuned: bool = False,
        plugin_file: str | None = None,
    ) -> None:
        self._started = started or size
        self.cookie = uuid.uuid4().hex
        self.nodes = [Node(self, number, version, conf, tuned, plugin_file) for number in range(1, size + 1)]
        self.url = f"amqp://guest:guest@{','.join(f'{LOOPBACK}:{node.ports[AMQP]}' for node in self.nodes)}/"

    def __enter__(self) -> Self:
        require_engine()
        with ExitStack() as stack:
            self._network = stack.enter_context(Network(docker_network_kw={"internal": True}))
            for node in self.nodes[: self._started]:
                stack.enter_context(node)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def grow(self) -> None:
        for node in self.nodes[self._started :]:
            self._cleanup.enter_context(node)

    def partition(self, node: Node) -> None:
        """Silently drop the traffic between a node and its peers. Its clients stay connected."""
        node.container.client.api.disconnect_container_from_network(node.container.id, self._network.id)

    def heal(self, node: Node) -> None:
        self._network.connect(node.container.id, [node.hostname])
