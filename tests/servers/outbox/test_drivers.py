"""The outbox does the same on every library's connection."""

import secrets
import sqlite3

import pytest
from sqlalchemy import create_engine
from sqlalchemy.ext.asyncio import AsyncSession

from mqdelay import Client, ConfigurationError, InvalidArgument, Outgoing, Topic, Worker
from mqdelay.outbox import AsyncOutbox, Outbox, Relay
from tests.servers.outbox.drivers import ON_POSTGRES, RollBack, done
from tests.support import Recorder, eventually


async def test_rows_follow_the_transaction_from_the_first_use_on(app):
    for order in (1, 2, 3, 4):
        async with app.transaction():
            await app.publish("order", order, id=str(order))
            await app.execute(f"INSERT INTO orders VALUES ({order})")
            async with app.savepoint():
                await app.publish("order", "undone", key=order, replace=False)
                raise RollBack
            if order % 2:
                raise RollBack
    assert app.database.column("SELECT id FROM orders") == [2, 4]
    assert app.database.waiting() == ["2", "4"]


async def test_what_was_written_is_relayed_whole(app):
    raw, text = Topic("order", bytes), "it's 100% %s :key? $1 @now é\n\\"
    key, body = text.replace("\n", ""), bytes(range(256))
    async with app.transaction():
        await done(app.outbox.create_table())
        assert await done(app.outbox.publish_many([])) == []
        await done(app.outbox.publish_many(Outgoing(raw, b"cancelled", key=7) for _ in range(2)))
        await done(app.outbox.cancel(raw, key=7))
        receipt = await app.publish(raw, body, key=key, headers={"text": text}, replace=False, expires="1h")

    seen = Recorder(topics=[raw])
    async with Client(f"memory://?namespace=t{secrets.token_hex(4)}") as mq, seen.worker.running(mq):
        async with Relay(app.database.url).running(mq):
            await eventually(lambda: not app.database.waiting())
        await seen.wait_for(1)
    assert [(m.id, m.key, m.body, m.headers) for m in seen.messages] == [
        (receipt.id, key, body, {"text": text})
    ]


async def test_autocommit_is_refused(unconnected_app):
    async with unconnected_app as app:
        await app.connect(autocommit=True)
        with pytest.raises(InvalidArgument, match="no transaction open"):
            await app.publish("order", 1)


@pytest.mark.xdist_group("postgres")
@pytest.mark.parametrize("unconnected_app", ON_POSTGRES, indirect=True)
async def test_a_user_who_cannot_create_the_table_keeps_the_transaction(app):
    role = f"r{secrets.token_hex(4)}"
    app.database.admin.execute(f"CREATE ROLE {role}; REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    async with app.transaction():
        await app.execute("INSERT INTO orders VALUES (1)")
        await app.execute(f"SET LOCAL ROLE {role}")
        with pytest.raises(ConfigurationError, match=r"permission denied.*create_table"):
            await app.publish("order", 1)
    assert app.database.column("SELECT id FROM orders") == [1]


@pytest.mark.parametrize(
    ("make", "fix"),
    [
        (lambda: Outbox(AsyncSession()), "is async: use AsyncOutbox"),
        (lambda: AsyncOutbox(sqlite3.Connection.__new__(sqlite3.Connection)), "is not async: use Outbox"),
        (lambda: Outbox(create_engine("sqlite://")), r"Engine\. Give it the one that your transaction"),
        (lambda: AsyncOutbox(Worker("a")), "takes SQLAlchemy's AsyncSession"),
    ],
)
def test_a_wrong_connection_is_refused_with_the_fix(make, fix):
    with pytest.raises(InvalidArgument, match=fix):
        make()
