"""MariaDB, which only an outbox can be in."""

from urllib.parse import urlsplit

import pymysql
from testcontainers.core.container import DockerContainer

from .base import LOOPBACK, Server

PORT = 3306


class MariaDB(Server):
    def __init__(self) -> None:
        super().__init__("mariadb", PORT)
        self.url = f"mysql://root:mariadb@{LOOPBACK}:{self.ports[PORT]}/app"

    def configure(self, container: DockerContainer) -> None:
        container.with_env("MARIADB_ROOT_PASSWORD", "mariadb")

    def is_ready(self) -> bool:
        try:
            with pymysql.connect(**login(self.url) | {"database": "mysql"}, read_timeout=5) as connection:
                connection.cursor().execute("CREATE DATABASE IF NOT EXISTS app")
        except pymysql.OperationalError:
            return False
        return True


def login(url: str) -> dict[str, object]:
    """A mysql:// URL as the arguments of PyMySQL's or mysqlclient's `connect`."""
    parts = urlsplit(url)
    where = {"host": parts.hostname, "port": parts.port, "database": parts.path[1:]}
    return where | {"user": parts.username, "password": parts.password}
