"""Redis Cluster: three primaries and their replicas, in one container."""

import asyncio
from contextlib import ExitStack

import pytest
import redis

from harness import Server
from harness.base import LOOPBACK, free_port
from mqdelay import Outgoing
from tests.support import Site, eventually


class Cluster(Server):
    """A node's port is the same inside and out, so that the address it announces works from both."""

    def __init__(self):
        super().__init__("redis")
        self.ports = {port: port for port in (free_port() for _ in range(6))}

    def configure(self, container):
        nodes = [
            f"mkdir {port} && redis-server --dir {port} --port {port} --protected-mode no"
            f" --cluster-port {7000 + number} --cluster-announce-ip {LOOPBACK} --cluster-node-timeout 5000"
            " --cluster-enabled yes --repl-diskless-sync-delay 0 &"
            for number, port in enumerate(self.ports)
        ]
        container.with_command(["sh", "-c", " ".join([*nodes, "wait"])])

    def is_ready(self):
        return all(self.reply_to(b"PING\r\n", port).startswith(b"+PONG") for port in self.ports)


@pytest.fixture
async def nodes(own_server):
    """A driver for each node, by port."""
    cluster = own_server(Cluster())
    addresses = [f"{LOOPBACK}:{port}" for port in cluster.ports]
    cluster.exec("redis-cli", "--cluster", "create", *addresses, "--cluster-replicas", "1", "--cluster-yes")
    with ExitStack() as stack:
        nodes = {
            port: stack.enter_context(
                redis.Redis(LOOPBACK, port, decode_responses=True, protocol=2, retry=None, socket_timeout=120)
            )
            for port in cluster.ports
        }
        await eventually(lambda: all(n.cluster("INFO")["cluster_state"] == "ok" for n in nodes.values()))
        yield nodes


def ask(node, *words):
    return node.execute_command("CLUSTER", *words)


def holders(node, slot):
    """The ports of a slot's primary, and then of its replicas."""
    [ports] = [[n[1] for n in found] for first, last, *found in ask(node, "SLOTS") if first <= slot <= last]
    return ports


async def test_messages_follow_their_slot_through_a_migration_and_a_failover(nodes, tmp_path):
    anyone = next(iter(nodes.values()))
    slot = ask(anyone, "KEYSLOT", "{mqdelay}")
    [source_port, *_] = holders(anyone, slot)
    primaries = [primary[1] for _, _, primary, *_ in ask(anyone, "SLOTS")]
    target_port = next(port for port in primaries if port != source_port)
    source, target = nodes[source_port], nodes[target_port]

    # The only node in the URL has to redirect at first, and is dead at the end.
    async with Site(f"redis://{LOOPBACK}:{target_port}", tmp_path) as site:
        mq, seen = await site.client(timeout="30s"), await site.record()
        await mq.publish_many(Outgoing("order", n, key=str(n), delay=f"{10 * n}ms") for n in range(100))

        ask(target, "SETSLOT", slot, "IMPORTING", ask(source, "MYID"))
        ask(source, "SETSLOT", slot, "MIGRATING", ask(target, "MYID"))
        source.migrate(LOOPBACK, target_port, "{mqdelay}:meta", 0, 5000)
        meanwhile = asyncio.ensure_future(mq.publish("order", 100))
        await asyncio.sleep(0.3)
        if rest := ask(source, "GETKEYSINSLOT", slot, 100):
            source.migrate(LOOPBACK, target_port, rest, 0, 5000)
        for port in dict.fromkeys([target_port, *primaries]):
            ask(nodes[port], "SETSLOT", slot, "NODE", ask(target, "MYID"))
        await meanwhile
        await eventually(lambda: set(seen.bodies) == set(range(101)))

        await eventually(lambda: len(holders(source, slot)) == 2)
        await mq.publish("order", "replicated", delay="1s")
        target.set("{mqdelay}:barrier", 1)
        assert target.wait(1, 30_000) == 1
        target.shutdown(nosave=True)
        await eventually(lambda: "replicated" in seen.bodies)
        await mq.publish("order", "after")
        await eventually(lambda: "after" in seen.bodies)
        assert not seen.early
