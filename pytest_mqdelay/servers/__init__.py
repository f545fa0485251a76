"""Servers in containers, on loopback. Use each in a `with` block."""

try:
    from pytest_mqdelay.servers._base import NoEngine, Server
except ModuleNotFoundError as error:
    from mqdelay import ConfigurationError

    raise ConfigurationError(
        f"servers for tests need {error.name}: install mqdelay with its extra, mqdelay[testing]"
    ) from None
from pytest_mqdelay.servers._postgres import Postgres
from pytest_mqdelay.servers._rabbitmq import RabbitMQ
from pytest_mqdelay.servers._redis import Redis

__all__ = ["NoEngine", "Postgres", "RabbitMQ", "Redis", "Server"]
