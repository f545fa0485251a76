"""A broker that grew from one node to three. It is one test, since a cluster is slow to start."""

import asyncio
import shlex

import pytest

from harness import RabbitCluster
from mqdelay import Client, PublishError, Unavailable
from mqdelay.admin import Admin
from tests.servers.operations.helpers import at_level, command, managed
from tests.support import Site, declare, eventually
from tests.targets import with_options


@pytest.mark.xdist_group("rabbitmq-cluster")
@pytest.mark.timeout(600)
async def test_a_cluster_that_grew(own_server, tmp_path, no_leaked_tasks, caplog):
    cluster = own_server(RabbitCluster(started=1))
    first, second, _ = cluster.nodes

    def url(namespace, node=second, api=True):
        plain = with_options(node.url, namespace=namespace)
        return managed(plain, node) if api else plain

    def replicas(namespace):
        queues = second.api("GET", "queues/%2F?disable_stats=true")
        return {q["name"]: len(q["members"]) for q in queues if q["name"].startswith(f"{namespace}.")}

    for namespace in ["grown", "manual", "left"]:
        async with Client(url(namespace, first)) as mq:
            await declare(mq)
            await mq.publish("order", 1, delay="1h", key="7")
    await asyncio.to_thread(cluster.grow)

    async with Site(url("grown"), tmp_path) as site:
        doctor = await command(site.url, "doctor")
        assert doctor.returncode == 1 and "rabbitmq-queues grow" in doctor.stdout
        await site.record()
        await eventually(lambda: "fewer than 3 replicas" in caplog.text)

        setup = await command(site.url, "setup", "--timeout", "1m")
        assert setup.returncode == 0 and "rabbitmq-queues" not in setup.stdout, setup.stdout + setup.stderr
        assert [name for name, count in replicas("grown").items() if count != 3] == ["grown.keys.order"]
        [fault] = [f for f in await Admin(await site.client(url("manual"))).doctor() if f.level == "fault"]
        for line in [*setup.stdout.splitlines(), *fault.fix.splitlines()]:
            if line.startswith("rabbitmq-"):
                await asyncio.to_thread(second.exec, *shlex.split(line))

        async def is_sound():
            return not at_level(await Admin(await site.client()).doctor(), "fault")

        await eventually(lambda: {*replicas("grown").values(), *replicas("manual").values()} == {3})
        assert set(replicas("left").values()) == {1}
        await eventually(is_sound)

    async with Site(url("left"), tmp_path) as site:
        with_api, without = [await site.client(url("left", api=api), timeout="4s") for api in (True, False)]
        for mq in [with_api, without]:
            await mq.publish("order", 1, delay="1h")
        with pytest.raises(Unavailable):  # Not a ConfigurationError: a node that restarts says the same.
            await without.get("order", key="7")
        await asyncio.to_thread(first.ctl, "stop_app")

        async def fails_with(cause, mq, **options):
            async def names_it():  # Just after a node stops, the others can be too slow to say why.
                with pytest.raises(PublishError) as caught:
                    await mq.publish("order", 1, **options)
                return cause in caught.value.reason

            await eventually(names_it)

        stopped = f"has no leader, since {first.name} stopped"
        await asyncio.gather(
            fails_with(f"left.wait.1h {stopped}", with_api, delay="1h"),
            fails_with("left.wait.1h has no leader", without, delay="1h"),
        )
        await fails_with(f"left.ready.a:order {stopped}", with_api)
        await fails_with("left.unclaimed.order has no leader", without)
        await fails_with(f"left.keys.order {stopped}", with_api, delay="1h", key="8")

        for mq in [with_api, without]:
            stats = await Admin(mq).stats("a", "order")
            assert (stats.waiting, stats.groups[0].ready, stats.groups[0].dead) == (None, None, None)

        async def survivor():
            return (await Admin(await site.client(url("grown"))).stats()).waiting == 1

        await eventually(survivor)
