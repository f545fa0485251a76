"""`VirtualClient(like=)` and `published`."""

import sqlite3
from contextlib import closing
from dataclasses import dataclass
from datetime import timedelta

import pytest

from mqdelay import BlockingClient, ConfigurationError, MqdelayError, Outgoing, Topic, Unsupported
from mqdelay.outbox import Outbox
from mqdelay.testing import VirtualClient
from tests.support import Recorder


@dataclass
class Parcel:
    number: int


PARCEL = Topic("parcel", Parcel)


async def answers(mq):
    async def answer(call):
        try:
            result = await call
        except MqdelayError as error:
            return type(error), str(error)[-60:]  # The start may have a time in it.
        return getattr(result, "raw_body", bool(result))

    return [
        await answer(mq.publish("order", 1, delay="450d", key="far")),
        await answer(mq.publish("order", 1, delay="450d")),
        await answer(mq.publish("order", 1, delay="2d", key="7")),
        await answer(mq.get("order", key="7")),
        await answer(mq.reschedule("order", key="7", delay="3d")),
        await answer(mq.reschedule("order", key="7", delay="1d")),
        await answer(mq.reschedule("order", key="7", delay="450d")),
        await answer(mq.reschedule("order", key="unknown", delay="450d")),
        await answer(mq.cancel("order", key="7")),
    ]


@pytest.mark.targets("rabbitmq-4.3", "rocketmq", "redis", "sqlite")
async def test_it_answers_as_the_real_backend_does(site, mq):
    async with VirtualClient(like=site.url) as virtual:
        assert await answers(virtual) == await answers(mq)


@pytest.mark.parametrize(
    ("like", "refused"),
    [
        ("memory://", 0),
        ("sqlite://", 0),
        ("postgresql://", 0),
        ("amqp://", 3),
        ("rocketmq://?keys=sqlite://", 3),
        ("rocketmq://", 8),
        ("amqp://?exchange=events", 8),
        ("amqps://localhost?server_name_indication=b-1.mq.eu-west-1.on.aws", 8),
    ],
)
async def test_a_scheme_is_enough_and_options_count(like, refused, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("socket.getaddrinfo", lambda *_, **__: pytest.fail("it must not connect"))
    async with VirtualClient(like=like) as mq:
        errors = [answer[0] for answer in await answers(mq) if isinstance(answer, tuple)]
    assert errors == [Unsupported] * refused and not list(tmp_path.iterdir())


def test_an_unknown_backend_is_named():
    with pytest.raises(ConfigurationError, match="no backend serves kafka://"):
        VirtualClient(like="kafka://")


def test_the_limit_on_postponing_counts_from_the_virtual_publish():
    with VirtualClient(like="amqp://") as mq:
        mq.advance("500d")
        mq.publish("order", 1, delay="300d", key="7")
        mq.advance("200d")
        assert mq.reschedule("order", key="7", delay="160d")
        with pytest.raises(Unsupported, match="after its publish"):
            mq.reschedule("order", key="7", delay="170d")


def test_captured_clients_and_outboxes_are_refused_and_listed():
    with VirtualClient(capture=True, like="amqp://") as mq, closing(sqlite3.connect(":memory:")) as database:
        for sender in (BlockingClient(), Outbox(database)):
            with pytest.raises(Unsupported, match="366 days"), database:
                database.execute("BEGIN")
                sender.publish("order", 0, delay="450d", key="7")
        with database:
            database.execute("BEGIN")
            Outbox(database).publish("order", "committed")
        database.execute("BEGIN")
        Outbox(database).publish("order", "rolled back")
        database.rollback()
        assert [one.body for one in mq.published] == ["committed"]


async def test_published_has_each_message_once_as_it_was_sent():
    async def fail_once(message):
        if message.attempt == 1:
            await message.client.publish("audit", b'"seen"')
            raise OSError

    seen = Recorder(act=fail_once, retry=["1m"])
    seen.worker.every("1m", name="job")(lambda message: None)
    async with VirtualClient(seen.worker) as mq:
        start = mq.now
        receipt = await mq.publish(PARCEL, Parcel(7), delay="1h", key=7, headers={"a": "b"})
        await mq.publish(PARCEL, Parcel(8), delay="1h", key=7, replace=False)
        await mq.reschedule(PARCEL, key=7, delay="2h")
        await mq.cancel(PARCEL, key=7)
        await mq.publish_many([Outgoing("order", 1), Outgoing(Topic("blob", bytes), b"\xff")])
        await mq.advance("5m")

    assert [(one.topic, one.body) for one in mq.published] == [
        ("parcel", Parcel(7)),
        ("order", 1),
        ("blob", b"\xff"),
        ("audit", "seen"),
    ]
    first = mq.published[0]
    assert (first.id, first.key, first.headers) == (receipt.id, "7", {"a": "b"})
    assert first.due_at == start + timedelta(hours=1)
