"""Everything that is measured. To add a row, add a `Row` to a table here."""

from functools import partial
from typing import NamedTuple

from benchmarks.rig.runner import Workload
from benchmarks.roster import BULLMQ, CELERY, PGQUEUER, PIKA_LOOP, PLUGIN, ROCKETMQ_CLIENT, Contender, ours
from benchmarks.workloads import outbox
from benchmarks.workloads.delivery import backlog, burst, steady
from benchmarks.workloads.first_publish import first_publish
from benchmarks.workloads.key_history import key_history
from benchmarks.workloads.limits import limits
from benchmarks.workloads.open_transaction import beside_open_transaction
from benchmarks.workloads.operations import bridge, dead_letters, empty_topics, plugin_import
from benchmarks.workloads.prefix import cancel_by_prefix
from benchmarks.workloads.publishing import round_delay, spread


class Row(NamedTuple):
    contender: Contender
    workload: Workload
    case: str = ""
    """What to call the row, if not by its contender's label."""


class Table(NamedTuple):
    columns: dict[str, str]
    """The heading for each figure that the workloads return."""
    rows: list[Row]
    runs: int = 1


def each(workload: Workload, *contenders: Contender) -> list[Row]:
    return [Row(contender, workload) for contender in contenders]


def tenfold(workload: Workload, count: int, *contenders: Contender, case: str = "") -> list[Row]:
    """Rows at two sizes, which show whether a cost grows faster than its job."""
    return [
        Row(contender, partial(workload, count=size), f"{size:,} {case}".strip())
        for contender in contenders
        for size in (count, 10 * count)
    ]


RABBITMQ, RABBITMQ_4_0, REDIS, POSTGRES = map(ours, ("rabbitmq", "rabbitmq-4.0", "redis", "postgres"))
SERVERS = [RABBITMQ, REDIS, POSTGRES]
BRIDGE = ours("rabbitmq", module="mqdelay_bridge")
ADMINS = [ours(one.server, module="mqdelay_admin") for one in SERVERS]
OUTBOXES = [ours(server, module="mqdelay_outbox") for server in ("postgres", "mariadb", "sqlite")]

CPU = {"publisher_us": "Publisher, µs", "worker_us": "Worker, µs", "server_us": "Server, µs"}
BURST = {"drain_s": "Drain, s", "publish_per_s": "Publishes/s", **CPU}
STEADY = {"p50_ms": "Median, ms", "p99_ms": "99th percentile, ms"}
PUBLISHING = {"publish_per_s": "Publishes/s", "publisher_us": "Publisher, µs", "server_us": "Server, µs"}
MOVING = {"per_s": "Messages/s", "worker_us": "Process, µs", "server_us": "Server, µs"}
LIMITS = {
    "busiest": "Most starts in a second",
    "used_percent": "Allowance used, %",
    "resume_s": "Resumes after a kill, s",
    "others_late_s": "Others' worst lateness, s",
    "fetches": "Most fetches of a held message",
}

# The tables of docs/reference/performance.md.
MANUAL = {
    "burst": Table(
        BURST,
        [
            *each(burst, RABBITMQ_4_0, ours("rabbitmq-4.0", "ahead=1s"), PLUGIN),
            *each(burst, RABBITMQ, PIKA_LOOP, ours("rabbitmq-tuned")),
            *each(burst, REDIS, BULLMQ, POSTGRES, PGQUEUER),
        ],
        runs=5,
    ),
    "publishing": Table(
        PUBLISHING,
        [
            Row(RABBITMQ, round_delay, "64 in flight"),
            Row(RABBITMQ, partial(round_delay, keyed=True), "64 in flight, with keys"),
            Row(RABBITMQ, partial(round_delay, count=1000, in_flight=1), "One at a time"),
            Row(
                RABBITMQ,
                partial(round_delay, count=1000, in_flight=1, keyed=True),
                "One at a time, with keys",
            ),
            Row(RABBITMQ, partial(round_delay, in_flight=16), "16 in flight"),
            Row(ours("rabbitmq", module="mqdelay_threads"), round_delay, "`BlockingClient`, 16 threads"),
            Row(RABBITMQ, spread, "`at=` within 30 days"),
            Row(ours("rabbitmq", "ahead=1s"), spread, "The same, with `?ahead=1s`"),
        ],
        runs=5,
    ),
    "steady": Table(STEADY, each(steady, RABBITMQ_4_0, ours("rabbitmq-4.0", "ahead=100ms"), PLUGIN, CELERY)),
    "limits": Table(LIMITS, each(partial(limits, starts=2000, hang_seconds=10), *SERVERS)),
    "key-history": Table(
        {
            "first_get_s": "First `get`, s",
            "first_message_s": "First message, s",
            "full_read_s": "Full read, s",
            "pause_ms": "Its longest pause, ms",
        },
        [
            Row(
                RABBITMQ,
                partial(key_history, paid=paid, waiting=waiting),
                f"{paid:,} paid, {waiting:,} waiting",
            )
            for paid, waiting in [(0, 1000), (1_000_000, 1000), (0, 1_000_000)]
        ],
    ),
    "rocketmq": Table(BURST, each(partial(burst, count=4000), ours("rocketmq"), ROCKETMQ_CLIENT), runs=5),
}

TABLES = MANUAL | {
    "lines": Table(BURST, each(partial(burst, writes_lines=True), POSTGRES, PGQUEUER), runs=5),
    "other-bursts": Table(
        BURST,
        [
            *each(burst, CELERY, ours("sqlite"), ours("memory")),
            Row(RABBITMQ, partial(burst, keyed=True), "With keys"),
            *tenfold(burst, 10_000, *SERVERS),
        ],
    ),
    "other-steady": Table(STEADY, each(steady, *SERVERS, BULLMQ, PGQUEUER, ours("sqlite"), ours("rocketmq"))),
    "backlog": Table(
        {"p99_ms": STEADY["p99_ms"], "idle_mb": "Idle worker, MB", "grown_mb": "Growth, MB"},
        each(backlog, *SERVERS),
    ),
    "large-bodies": Table(
        PUBLISHING, tenfold(partial(round_delay, body_bytes=100_000), 200, *SERVERS, case="of 100 KB")
    ),
    "longer-limits": Table(LIMITS, each(partial(limits, starts=6000, hang_seconds=60), *SERVERS)),
    "prefix": Table(
        {
            "few_ms": "Cancel ten, ms",
            "rest_ms": "The rest, ms",
            "slowest_publish_ms": "Slowest publish meanwhile, ms",
        },
        tenfold(cancel_by_prefix, 10_000, *SERVERS, ours("sqlite"), ours("memory"), case="keys"),
    ),
    "dead-letters": Table(
        {
            "first_few_ms": "List 20, ms",
            "list_per_s": "Listed/s",
            "few_again_ms": "List 20 again, ms",
            "replay_per_s": "Replayed/s",
            "drop_per_s": "Dropped/s",
        },
        tenfold(dead_letters, 5000, *ADMINS),
    ),
    "empty-topics": Table({"list_ms": "List, ms"}, tenfold(empty_topics, 25, *ADMINS, case="topics")),
    "first-publish": Table(
        {"publish_ms": "First publish, ms", "process_ms": "Whole process, ms"},
        [Row(RABBITMQ, partial(first_publish, library=name), name) for name in ("mqdelay", "pika")],
        runs=5,
    ),
    "open-transaction": Table(
        MOVING,
        [
            *tenfold(partial(beside_open_transaction, burst), 35_000, POSTGRES, case="due at once"),
            *tenfold(
                partial(beside_open_transaction, outbox.relay, kind="plain"),
                20_000,
                OUTBOXES[0],
                case="relayed",
            ),
        ],
    ),
    "bridge": Table(
        MOVING,
        [
            *tenfold(bridge, 2000, BRIDGE),
            *tenfold(partial(bridge, keyed=True), 2000, BRIDGE, case="with keys"),
        ],
    ),
    "import": Table({"per_s": "Messages/s"}, tenfold(plugin_import, 10_000, BRIDGE)),
    "outbox": Table(
        {"bare_us": "A transaction, µs", "outbox_us": "With a publish, µs"},
        tenfold(outbox.writes, 250, *OUTBOXES),
    ),
    "relay": Table(
        {"per_s": "Rows/s", "worker_us": "Relay and worker, µs"},
        [
            *tenfold(partial(outbox.relay, kind="plain"), 2000, *OUTBOXES),
            *tenfold(partial(outbox.relay, kind="keyed"), 2000, *OUTBOXES, case="with keys"),
            *tenfold(partial(outbox.relay, kind="one-key"), 200, *OUTBOXES, case="of one key, replace=False"),
        ],
    ),
}
