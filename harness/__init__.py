"""Real servers in containers, for tests, benchmarks and fault injection. Use each in a `with` block."""

from .base import NoEngine, Server
from .cluster import RabbitCluster
from .mariadb import MariaDB
from .postgres import Postgres
from .proxy import Proxy
from .rabbitmq import RabbitMQ
from .redis import Redis, Valkey

__all__ = [
    "MariaDB",
    "NoEngine",
    "Postgres",
    "Proxy",
    "RabbitCluster",
    "RabbitMQ",
    "Redis",
    "Server",
    "Valkey",
]
