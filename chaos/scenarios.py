"""Which servers and processes each scenario has, and which faults it meets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from urllib.parse import quote

from chaos import brake_faults, faults, key_faults
from chaos.faults import SKEW_SECONDS, Harm, named, signal, skew
from chaos.processes.plain_amqp import SOURCE, TARGET
from chaos.processes.stage import TOPIC, URGENT_TOPIC
from chaos.world import World
from harness import MariaDB, Postgres, RabbitCluster, RabbitMQ, Redis, Server
from harness.rocketmq import RocketMQ


@dataclass(frozen=True)
class Scenario:
    build: Callable[[World], None]
    rate: float
    """Messages a second, from all publishers."""
    shuffled: Sequence[Harm]
    first: Sequence[Harm] = ()
    last: Sequence[Harm] = ()
    recovery_limit: float = 15
    hold_up_limit: float = 5
    """How late a message of the second topic may be, once no fault is in force."""
    soak_seconds: float = 0
    """If set, the faults are spread over this long, and nothing may grow."""


def add_workers(world: World, url: str) -> None:
    for group in ("a", "a", "b"):
        world.add("worker", "worker", url, group=group)


def add_clients(world: World, url: str) -> None:
    add_workers(world, url)
    for timeout in ("10s", "2s"):  # The impatient one meets more deadlines.
        world.add("publisher", "publisher", url, rate=world.rate / 2, timeout=timeout)


def serve_one(make_server: Callable[[], Server], world: World) -> str:
    world.url = world.serve(make_server()).url
    return world.through_proxy(world.url)


def one(make_server: Callable[[], Server]) -> Callable[[World], None]:
    return lambda world: add_clients(world, serve_one(make_server, world))


def rabbitmq(version: str, tuned: bool = False) -> Callable[[World], None]:
    def build(world: World) -> None:
        url = serve_one(partial(RabbitMQ, version, tuned=tuned), world)
        # On the usual ports, clients find the management API by themselves.
        add_clients(world, f"{url}?management={world.servers[0].management_url}")

    return build


def ahead(world: World) -> None:
    """The longest setting, so that faults find workers holding messages that are not due."""
    add_clients(world, serve_one(partial(RabbitMQ, "4.3"), world) + "?ahead=1s")


def serve_cluster(world: World, conf: str = "") -> str:
    world.cluster = world.enter_context(RabbitCluster("4.3", conf=conf))
    world.servers += world.cluster.nodes
    world.url = world.cluster.url
    return world.url


def cluster(world: World, conf: str = "") -> None:
    add_clients(world, serve_cluster(world, conf))


def keys_in(make_store: Callable[[], Server]) -> Callable[[World], None]:
    def build(world: World) -> None:
        broker, store = world.serve(RabbitMQ("4.3")), world.serve(make_store())
        world.url = f"{broker.url}?keys={quote(store.url)}"
        add_clients(world, world.url)

    return build


def service(serve: Callable[[World], str]) -> Callable[[World], None]:
    """One worker process with handlers of a minute, and a second topic that they must not hold up."""

    def build(world: World) -> None:
        url = serve(world)
        world.topics.append(URGENT_TOPIC)
        world.add("worker", "worker", url, group="a", long_seconds=60)
        world.add("publisher", "publisher", url, rate=world.rate / 2)
        world.add("publisher", "blocking_publisher", url, rate=world.rate / 2)

    return build


def limited(make_server: Callable[[], Server] | None) -> Callable[[World], None]:
    """Three workers that share a limit, each behind a proxy of its own. With no server, on a cluster."""

    def build(world: World) -> None:
        world.is_limited = True
        world.url = url = world.serve(make_server()).url if make_server else serve_cluster(world)
        for _ in range(3):
            world.add("worker", "limited_worker", world.through_proxy(url) if make_server else url, group="a")
        world.add("publisher", "publisher", url, rate=world.rate)

    return build


def sqlite(world: World) -> None:
    world.url = f"sqlite:///{world.folder}/messages.db"
    add_clients(world, world.url)


def rocketmq(world: World) -> None:
    server = world.serve(RocketMQ())
    server.set_up("mqdelay", [TOPIC], ["a", "b"])
    options = f"?keys=sqlite:///{world.folder}/keys.db"
    world.url = server.url + options
    add_clients(world, world.through_proxy(server.url) + options)


def bridge(world: World) -> None:
    world.url = world.serve(RabbitMQ("4.3")).url
    proxied = world.through_proxy(world.url)
    world.add("worker", "plain_amqp", world.url, group="a", through="bridge")
    world.add("publisher", "plain_amqp", world.url, rate=world.rate)
    for _ in range(2):
        world.add_daemon("bridge", "--from", SOURCE, "--to", TARGET, "--url", proxied)


def own_exchange(through: str) -> Callable[[World], None]:
    """No mqdelay worker or bridge runs, and the unroutable share of the traffic stays stalled throughout."""

    def build(world: World) -> None:
        proxied = serve_one(partial(RabbitMQ, "4.3"), world)
        world.add("worker", "plain_amqp", world.url, group="a")
        for _ in range(2):
            world.add("publisher", "exchange_publisher", proxied, rate=world.rate / 2, through=through)

    return build


def relay(make_database: Callable[[], Server]) -> Callable[[World], None]:
    def build(world: World) -> None:
        database, world.url = world.serve(make_database()).url, world.serve(RabbitMQ("4.3")).url
        add_workers(world, world.url)
        world.add("publisher", "outbox_writer", database, rate=world.rate)
        source, target = world.through_proxy(database), world.through_proxy(world.url)
        world.add_daemon("relay", "--from", source, "--to", target)

    return build


# These come first, since they make messages minutes late. Those then wait through all the other faults.
SKEWS = [
    skew("worker", -SKEW_SECONDS),
    skew("publisher", SKEW_SECONDS),
    skew("worker", SKEW_SECONDS),
    skew("publisher", -SKEW_SECONDS),
]
SIGNALS = [signal(how, role) for how in ("SIGKILL", "SIGTERM") for role in ("publisher", "worker")]
KILL = named(faults.kill_server)
CUT = named(faults.cut_connections)
NETWORK = CUT + named(faults.stall_then_deliver, faults.stall_then_drop)
ALARMS = named(faults.memory_alarm, faults.disk_alarm)
EVERYTHING = KILL * 2 + NETWORK + SIGNALS
DAEMON = KILL + NETWORK + [signal(how, "daemon") for how in ("SIGKILL", "SIGKILL", "SIGTERM")]
PUBLISHER = KILL + NETWORK + [signal(how, "publisher") for how in ("SIGKILL", "SIGTERM")]
RESTARTS = KILL * 2 + named(faults.restart_in_turn)
TWO_KILLS = named(faults.kill_a_worker_twice)
LOST_LEADERS = named(brake_faults.kill_the_leading_worker, brake_faults.cut_off_the_leading_worker)
PAUSES = [*map(brake_faults.while_paused, KILL + named(brake_faults.replace_every_worker))]

CHAOS = {
    "cluster-nodes": Scenario(
        cluster,
        60,
        KILL + named(faults.kill_leader, faults.kill_leader, faults.restart_in_turn),
        first=named(faults.new_rung_with_a_node_down),
        last=named(faults.lose_leader_for_good),
    ),
    "cluster-network": Scenario(
        cluster,
        60,
        # Erlang gives a silent peer up after 60 to 75 seconds.
        [faults.partition_leader(15), faults.partition_leader(80), *named(faults.pause_leader), *ALARMS],
    ),
    # Here every partition lasts until the node is given up, so its queues and streams must rejoin.
    "cluster-short-tick": Scenario(
        partial(cluster, conf="net_ticktime = 10"), 60, [faults.partition_leader(15)] * 4
    ),
    "keys-cluster": Scenario(cluster, 60, named(faults.disk_alarm), first=key_faults.WITH_STREAMS),
    "keys-redis": Scenario(keys_in(Redis), 60, key_faults.WITH_A_STORE),
    "keys-postgres": Scenario(keys_in(Postgres), 60, key_faults.WITH_A_STORE),
    "rabbitmq-4.3": Scenario(rabbitmq("4.3"), 60, EVERYTHING, first=SKEWS),
    "rabbitmq-tuned": Scenario(rabbitmq("4.3", tuned=True), 60, EVERYTHING),
    "rabbitmq-ahead": Scenario(ahead, 60, EVERYTHING),
    "rabbitmq-4.0": Scenario(rabbitmq("4.0"), 60, RESTARTS, recovery_limit=60),
    "rabbitmq-3.10": Scenario(rabbitmq("3.10"), 60, RESTARTS, recovery_limit=60),
    "redis": Scenario(one(Redis), 1000, EVERYTHING, first=SKEWS),
    "postgres": Scenario(one(Postgres), 700, EVERYTHING, first=SKEWS),
    "sqlite": Scenario(sqlite, 600, SIGNALS * 2 + named(faults.lock_the_database), first=SKEWS),
    "rocketmq": Scenario(rocketmq, 60, KILL + NETWORK + SIGNALS, first=SKEWS, recovery_limit=60),
    "bridge": Scenario(bridge, 100, DAEMON, hold_up_limit=15),
    "service-cluster": Scenario(service(serve_cluster), 40, TWO_KILLS + named(faults.restart_in_turn)),
    **{
        f"service-{name}": Scenario(service(partial(serve_one, server)), 40, TWO_KILLS + CUT * 3)
        for name, server in {"rabbitmq": RabbitMQ, "redis": Redis, "postgres": Postgres}.items()
    },
    **{
        f"exchange-{through}": Scenario(own_exchange(through), 60, PUBLISHER, hold_up_limit=15)
        for through in ("client", "aio-pika", "pika")
    },
    # A backlog is worked off no faster than the limit, so recovery takes longer.
    **{
        f"limits-{name}": Scenario(limited(server), 30, LOST_LEADERS + PAUSES + KILL + CUT, recovery_limit=45)
        for name, server in {
            "rabbitmq": partial(RabbitMQ, "4.3", tuned=True),
            "redis": Redis,
            "postgres": Postgres,
        }.items()
    },
    "limits-cluster": Scenario(
        limited(None),
        30,
        [*[faults.partition_leader(15)] * 3, brake_faults.while_paused(faults.partition_leader(15))],
        recovery_limit=45,
    ),
    "relay": Scenario(relay(Postgres), 200, DAEMON),
    "relay-mariadb": Scenario(relay(MariaDB), 200, DAEMON),
}
SOAK = {
    f"soak-{name}": Scenario(build, 40, CUT * 30, soak_seconds=900)
    for name, build in {"rabbitmq": rabbitmq("4.3"), "redis": one(Redis), "postgres": one(Postgres)}.items()
}
# A shared machine can be slow for reasons of its own, so this one has time to spare.
# It is tuned, since CI cannot wait for a stock broker's stalls.
SHORT = Scenario(
    rabbitmq("4.3", tuned=True),
    60,
    [*KILL, *named(faults.stall_then_drop), signal("SIGKILL", "worker"), signal("SIGKILL", "publisher")],
    recovery_limit=60,
)
SCENARIOS = {**CHAOS, **SOAK, "short": SHORT}
