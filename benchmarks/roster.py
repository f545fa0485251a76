"""Who competes, on which server, and the commands that start them."""

from dataclasses import dataclass

APP = "benchmarks.contenders"
MQDELAY_WORKER = f"mqdelay run {APP}.mqdelay:worker"
DECLARE_LADDER = f"mqdelay setup {APP}.mqdelay:worker"


@dataclass(frozen=True)
class Contender:
    name: str
    label: str
    server: str
    module: str
    worker: str | None
    """None if the producer's own process handles the messages."""
    setup: str | None = None
    options: str = ""
    producer: str | None = None
    """The command that publishes, if that is not producer.py with `module`."""
    tick_ms: int = 1
    """A burst's instant is a multiple of this, so that rounding is not counted as draining."""

    @property
    def ours(self) -> bool:
        return self.module.startswith("mqdelay")


def _ours(name, server, label="mqdelay", module="mqdelay", **more):
    worker = None if server == "memory" else MQDELAY_WORKER
    setup = DECLARE_LADDER if server.startswith("rabbitmq") else None
    return Contender(f"mqdelay-{name}", label, server, module, worker, setup, **more)


def _peer(name, label, server, module=None, worker=None, **more):
    module = module or name
    return Contender(name, label, server, module, worker or f"python -m {APP}.{module}", **more)


def _interface(name, label, module, server="rabbitmq", worker=MQDELAY_WORKER, **more):
    return Contender(f"mqdelay-{name}", label, server, f"mqdelay_interfaces.{module}", worker, **more)


_CELERY = f"celery -A {APP}.celery worker --without-gossip --without-mingle --without-heartbeat"
_BULLMQ_WORKER, _BULLMQ_PRODUCER = "node bullmq-worker.js", "node bullmq-producer.js"
_CELERY_INSTALLED = _CELERY.replace(".celery", ".mqdelay_interfaces.celery_installed")
_DJANGO = f"mqdelay run {APP}.mqdelay_interfaces.django_backend:worker"
_SCHEMA = f"procrastinate --app {APP}.procrastinate.app schema --apply"

CONTENDERS = {
    contender.name: contender
    for contender in [
        _ours("rabbitmq", "rabbitmq"),
        _ours("ahead", "rabbitmq", "mqdelay, ahead=100ms", options="ahead=100ms"),
        _ours("blocking", "rabbitmq", "mqdelay, blocking", "mqdelay_blocking"),
        _peer("pika", "pika loop, same ladder", "rabbitmq", "pika_loop", setup=DECLARE_LADDER),
        _peer("aio-pika", "aio-pika, same ladder", "rabbitmq", "aio_pika_ladder", setup=DECLARE_LADDER),
        _peer("celery", "Celery", "rabbitmq", worker=_CELERY),
        _ours("tuned", "rabbitmq-tuned"),
        _ours("rabbitmq-4.0", "rabbitmq-4.0"),
        _ours("ahead-4.0", "rabbitmq-4.0", "mqdelay, ahead=100ms", options="ahead=100ms"),
        _peer("plugin", "aio-pika with the plugin", "rabbitmq-4.0", "aio_pika_plugin"),
        _ours("redis", "redis"),
        _ours("redis-expiry", "redis-expiry", "mqdelay, wake=expiry", options="wake=expiry"),
        _peer("bullmq", "BullMQ, on Node", "redis", worker=_BULLMQ_WORKER, producer=_BULLMQ_PRODUCER),
        _peer("arq", "arq", "redis"),
        _peer("saq", "saq", "redis", tick_ms=1000),
        _peer("dramatiq", "Dramatiq", "redis"),
        _ours("postgres", "postgres"),
        _peer("pgqueuer", "pgqueuer", "postgres", setup=f"python -m {APP}.pgqueuer install"),
        _peer("procrastinate", "procrastinate", "postgres", setup=_SCHEMA),
        _ours("sqlite", "sqlite"),
        _ours("rocketmq", "rocketmq", tick_ms=1000),
        _peer("rocketmq-client", "rocketmq-python-client", "rocketmq", "rocketmq_client", tick_ms=1000),
        _ours("admin", "rabbitmq", "Admin", "mqdelay_admin"),
        _ours("command", "rabbitmq", "mqdelay dead replay", "mqdelay_admin"),
        *(
            _ours(f"admin-{store}", store, "Admin", "mqdelay_admin")
            for store in ("redis", "postgres", "sqlite")
        ),
        _ours("topics", "rabbitmq", "mqdelay", "mqdelay_topics"),
        _ours("topics-released", "rabbitmq", "mqdelay, last release", "mqdelay_topics"),
        _ours("bridge", "rabbitmq", "mqdelay bridge", "mqdelay_bridge"),
        _ours("heap", "memory", "mqdelay, heap"),
        _ours("wheel", "memory", "mqdelay, wheel", options="timer=wheel"),
        _interface("aio-pika", "The aio-pika adapter", "aio_pika_adapter"),
        _peer("bare-aio-pika", "Bare aio-pika, no delay", "rabbitmq", "undelayed.bare_aio_pika"),
        _interface("pika", "The pika adapter", "pika_adapter"),
        _peer("bare-pika", "Bare pika, no delay", "rabbitmq", "undelayed.bare_pika"),
        _interface("threads", "BlockingClient, 16 threads", "threads"),
        _interface("client", "Client", "client"),
        _interface("keyed", "Client, with keys", "keyed"),
        _interface("batch", "publish_many", "batch"),
        _interface("celery", "Celery on mqdelay", "celery_installed", worker=_CELERY_INSTALLED),
        _peer("celery-unpooled", "Celery, no pool", "rabbitmq", "celery_unpooled", worker=_CELERY),
        _interface("celery-unpooled", "Celery on mqdelay, no pool", "celery_unpooled", worker=_CELERY),
        _interface("django", "Django's tasks on mqdelay", "django_backend", worker=_DJANGO),
        _interface("outbox-postgres", "Outbox on psycopg", "outbox", "postgres"),
        _interface("outbox-mariadb", "Outbox on PyMySQL", "outbox", "mariadb"),
        _interface("outbox-sqlite", "Outbox on sqlite3", "outbox", "sqlite"),
    ]
}

SERVER_LABELS = {
    "rabbitmq": "RabbitMQ 4.3",
    "rabbitmq-tuned": "RabbitMQ 4.3, tuned",
    "rabbitmq-4.0": "RabbitMQ 4.0",
    "redis": "Redis",
    "redis-expiry": "Redis",
    "postgres": "PostgreSQL",
    "mariadb": "MariaDB",
    "sqlite": "SQLite",
    "rocketmq": "RocketMQ",
    "memory": "Memory",
}
