"""Each server starts once, and is paused whenever it is not being measured."""

import os
import secrets
from contextlib import ExitStack, contextmanager

import psycopg
import pymysql
import redis

from harness import MariaDB, Postgres, RabbitMQ, Redis
from harness.base import LOOPBACK, free_port
from harness.mariadb import login
from harness.rocketmq import GRPC, RocketMQ

PLUGIN_FILE = os.environ.get("MQDELAY_TEST_PLUGIN_FILE")


@contextmanager
def _vhost(server):
    url = server.new_vhost()
    yield url
    server.delete_vhost(url)


@contextmanager
def _flushed(server):
    yield server.url
    with redis.Redis.from_url(server.url, socket_timeout=60) as client:
        client.flushall()


@contextmanager
def _database(server):
    with psycopg.connect(server.url, autocommit=True) as connection:
        connection.execute("CREATE DATABASE bench")
        yield server.url.removesuffix("postgres") + "bench"
        connection.execute("DROP DATABASE bench WITH (FORCE)")


@contextmanager
def _mariadb_database(server):
    with pymysql.connect(**login(server.url)) as connection:
        connection.cursor().execute("CREATE DATABASE bench")
        yield server.url.removesuffix("app") + "bench"
        connection.cursor().execute("DROP DATABASE bench")


@contextmanager
def _namespace(server):
    namespace = f"b{secrets.token_hex(4)}"
    server.set_up(namespace, ["bench"], ["bench"])
    yield f"{server.url}?namespace={namespace}"


def _rocketmq():
    """The official client connects to the port that the proxy advertises, so that must be the host's too."""
    port = free_port()
    server = RocketMQ(grpcServerPort=port, metricCollectorMode="off")
    del server.ports[GRPC]
    server.ports[port], server.url = port, f"rocketmq://{LOOPBACK}:{port}"
    return server


_KINDS = {
    "rabbitmq": (lambda: RabbitMQ("4.3"), _vhost),
    "rabbitmq-tuned": (lambda: RabbitMQ("4.3", tuned=True), _vhost),
    "rabbitmq-4.0": (lambda: RabbitMQ("4.0", plugin_file=PLUGIN_FILE), _vhost),
    "redis": (Redis, _flushed),
    "postgres": (Postgres, _database),
    "mariadb": (MariaDB, _mariadb_database),
    "rocketmq": (_rocketmq, _namespace),
}


class Servers(ExitStack):
    def __init__(self):
        super().__init__()
        self._started = {}

    @contextmanager
    def empty(self, kind, folder):
        """Gives a URL with nothing in it, and a function that tells the server's CPU seconds so far."""
        if kind not in _KINDS:
            yield {"sqlite": f"sqlite:///{folder}/bench.db", "memory": "memory://"}[kind], None
            return
        create, fresh_url = _KINDS[kind]
        if server := self._started.get(kind):
            server.unpause()
        else:
            server = self._started[kind] = self.enter_context(create())

        def cpu_seconds():
            stats = server.container.stats(stream=False, one_shot=True)
            return stats["cpu_stats"]["cpu_usage"]["total_usage"] / 1e9

        with ExitStack() as cleanup:
            cleanup.callback(server.pause)
            site = fresh_url(server)
            url = site.__enter__()
            cleanup.callback(site.__exit__, None, None, None)  # After a failed run too.
            yield url, cpu_seconds
