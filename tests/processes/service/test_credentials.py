"""A password that rotates, on each server that has passwords. RocketMQ's is with its cluster's tests."""

import asyncio
import logging
import secrets
import threading
from urllib.parse import urlsplit

import psycopg
import pytest
import redis

from harness import Proxy
from mqdelay import BlockingClient, Client, ConfigurationError, InvalidArgument, Unavailable
from mqdelay.admin import Admin
from tests.support import Recorder, eventually, insist
from tests.targets import with_options


class Account:
    """A user of its own on a shared server, and a vault that knows its password."""

    def __init__(self, target, server, url):
        self.name, self.lock = f"u{secrets.token_hex(4)}", threading.Lock()  # A lock cannot be copied.
        self._kind, self._server, self._url = target.name, server, url
        if self._kind == "postgres":
            self._sql(f"CREATE USER {self.name} SUPERUSER")
        self.rotate()

    def rotate(self):
        self.password = f"s3cret'@/ {secrets.token_hex(4)}"
        if self._kind == "postgres":
            self._sql(f"ALTER USER {self.name} PASSWORD $${self.password}$$")
        elif self._kind == "redis":
            with redis.Redis.from_url(self._server.url) as raw:
                rules = ["reset", "on", f">{self.password}", "~*", "&*", "+@all"]
                raw.execute_command("ACL SETUSER", self.name, *rules)
        else:
            self._server.api("PUT", f"users/{self.name}", {"password": self.password, "tags": "monitoring"})
            rights = dict.fromkeys(["configure", "write", "read"], ".*")
            self._server.api("PUT", f"permissions{urlsplit(self._url).path}/{self.name}", rights)

    def login(self, url):
        parts = urlsplit(url)
        return parts._replace(netloc=f"{self.name}@{parts.hostname}:{parts.port}").geturl()

    def ask(self):
        return self.password

    async def ask_async(self):
        return self.password

    def _sql(self, statement):
        with psycopg.connect(self._server.url) as database:
            database.execute(statement)


@pytest.fixture
def account(target, server, site):
    return Account(target, server, site.url)


@pytest.mark.targets("rabbitmq-4.3", "redis", "postgres")
async def test_each_connection_asks_for_the_password(site, account, caplog):
    caplog.set_level(logging.DEBUG)
    proxy, file = site.enter_context(Proxy(site.url)), site.folder / "password"
    url = account.login(proxy.url)
    file.write_text(account.password + "\n")
    seen = await site.record(url=with_options(url, password_file=file))
    mq = await site.client(url, password=account.ask_async)
    blocking = site.enter_context(BlockingClient(url, password=account.ask))
    await mq.publish("other", "before")
    await asyncio.to_thread(blocking.publish, "other", "before")

    account.rotate()
    file.write_text(account.password + "\n")
    proxy.refuse()
    await eventually(lambda: not seen.worker.healthy)
    proxy.heal()
    await insist(lambda: mq.publish("order", "async"))
    await insist(lambda: asyncio.to_thread(blocking.publish, "order", "blocking"))
    await eventually(lambda: set(seen.bodies) == {"async", "blocking"})

    with pytest.raises(ConfigurationError) as refusal:
        await site.client(url, password=lambda: "old s3cret")
    assert "s3cret" not in caplog.text + str(refusal.value) + repr(mq)


@pytest.mark.targets("rabbitmq-4.3")
async def test_the_management_api_gets_the_new_password_too(site, server, account):
    await site.run(Recorder().worker)
    url = with_options(account.login(site.url), management=server.management_url.replace("guest:guest@", ""))
    admin = Admin(await site.client(url, password=account.ask))
    account.rotate()
    assert await admin._session.backend.admin._management.get("queues")


@pytest.mark.targets("rabbitmq-4.3", "redis", "postgres")
async def test_a_vault_that_is_down_is_an_outage(site, account):
    answers = [OSError("the vault is sealed")] * 2

    def ask():
        if answers:
            raise answers.pop()
        return account.password

    mq = Client(account.login(site.url), password=ask)
    site.push_async_callback(mq.close)
    await insist(lambda: mq.publish("order", 1))
    assert not answers

    with pytest.raises(Unavailable, match=r"cannot get the password.*FileNotFoundError"):
        async with Client(with_options(account.login(site.url), password_file="absent"), timeout="1s"):
            pass


def test_a_password_is_given_once_and_as_a_function():
    with pytest.raises(InvalidArgument, match="takes a function") as refusal:
        Client("redis://localhost", password="s3cret")
    assert "s3cret" not in str(refusal.value)
    with pytest.raises(ConfigurationError, match="password once"):
        Client("redis://localhost?password=a", password=str)
