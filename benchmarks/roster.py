"""Who competes, on which server, and the commands that start them."""

from dataclasses import dataclass

APP = "benchmarks.contenders"
DECLARE_LADDER = f"mqdelay setup {APP}.mqdelay:worker"
SERVER_LABELS = {
    "rabbitmq": "RabbitMQ 4.3",
    "rabbitmq-tuned": "RabbitMQ 4.3, tuned",
    "rabbitmq-4.0": "RabbitMQ 4.0",
    "redis": "Redis",
    "postgres": "PostgreSQL",
    "mariadb": "MariaDB",
    "sqlite": "SQLite",
    "rocketmq": "RocketMQ",
    "memory": "Memory",
}


@dataclass(frozen=True)
class Contender:
    label: str
    server: str
    module: str
    """Its module in contenders/."""
    worker: str | None
    """None if the producer's own process handles the messages."""
    setup: str | None = None
    options: str = ""
    producer: str | None = None
    """The command that publishes, if that is not rig/producer.py with `module`."""

    @property
    def ours(self) -> bool:
        return self.module.startswith("mqdelay")

    @property
    def tick_ms(self) -> int:
        """A burst's instant is a multiple of this, so that rounding is not counted as draining."""
        return 1000 if self.server == "rocketmq" else 1


def ours(server: str, options: str = "", module: str = "mqdelay") -> Contender:
    worker = None if server == "memory" else f"mqdelay run {APP}.mqdelay:worker"
    setup = DECLARE_LADDER if server.startswith("rabbitmq") else None
    return Contender(
        f"mqdelay, `?{options}`" if options else "mqdelay", server, module, worker, setup, options
    )


def _peer(label: str, server: str, module: str, worker: str | None = None, **more: str) -> Contender:
    return Contender(label, server, module, worker or f"python -m {APP}.{module}", **more)


_CELERY = f"celery -A {APP}.celery worker --without-gossip --without-mingle --without-heartbeat"

PLUGIN = _peer("The plugin, with aio-pika", "rabbitmq-4.0", "aio_pika_plugin")
PIKA_LOOP = _peer("A bare pika loop on the same ladder", "rabbitmq", "pika_loop", setup=DECLARE_LADDER)
CELERY = _peer("Celery", "rabbitmq", "celery", _CELERY)
BULLMQ = _peer(
    "BullMQ, on Node", "redis", "bullmq", "node bullmq-worker.js", producer="node bullmq-producer.js"
)
PGQUEUER = _peer("pgqueuer", "postgres", "pgqueuer", setup=f"python -m {APP}.pgqueuer install")
ROCKETMQ_CLIENT = _peer("rocketmq-python-client", "rocketmq", "rocketmq_client")
