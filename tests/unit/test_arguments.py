"""Bad arguments are refused, with the fix, before any I/O."""

import re
import time
import traceback
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from mqdelay import BlockingClient, Client, ConfigurationError, InvalidArgument, Outgoing, Topic, Worker
from mqdelay.testing import VirtualClient
from tests.support import Recorder


class Price(BaseModel):
    amount: float = Field(alias="Amount")


def nested(depth):
    body = []
    for _ in range(depth):
        body = [body]
    return body


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"delay": 30}, "'30m'"),
        ({"at": datetime(2030, 1, 1)}, "no time zone"),  # noqa: DTZ001
        ({"at": "tomorrow"}, "must be a datetime"),
        ({"at": datetime.max.replace(tzinfo=UTC)}, "999 days"),
        ({"at": datetime.now(UTC), "delay": "1s"}, "not both"),
        ({"topic": "order unpaid"}, "letters, digits"),
        ({"topic": "order\n"}, "letters, digits"),
        ({"topic": "o" * 101}, "1 to 100"),
        ({"topic": ["order"]}, "not a valid topic"),
        ({"key": 7.5}, r"str\(\)"),
        ({"key": ""}, "1 to 255 bytes"),
        ({"id": "é" * 128}, "1 to 255 bytes"),
        ({"key": "a\0"}, "NUL"),
        ({"headers": {"x-delay": 5}}, "steers delivery"),
        ({"headers": {"Mqdelay-Due": 5}}, "steers delivery"),
        ({"headers": {"x-opt-delivery-time": 5}}, "steers delivery"),
        ({"headers": {"BCC": "x"}}, "steers delivery"),
        ({"headers": {"x-death": "x"}}, "steers delivery"),
        ({"headers": {"a": None}}, "must be text"),
        ({"headers": {"a": float("nan")}}, "finite"),
        ({"headers": {"a": 2**63}}, "64-bit"),
        ({"headers": {"a": "x" * 8192}}, "8,192 bytes"),
        ({"headers": dict.fromkeys(map(str, range(65)), 1)}, "limit of 64"),
        ({"body": "x" * 2**20}, "publish a reference"),
        ({"body": object()}, "not JSON"),
        ({"body": float("nan")}, "no NaN"),
        ({"body": nested(5000)}, "not JSON"),
        ({"body": b"\xff"}, r"Topic\('order', bytes\)"),
        ({"topic": Topic("order", bytes), "body": "text"}, "takes bytes"),
        ({"topic": Topic("order", Price), "body": {"Amount": "lots"}}, "Amount: Input should be"),
        ({"topic": Topic("order", Price), "body": Price(Amount=float("inf"))}, "does not fit"),
    ],
)
async def test_a_bad_message_is_refused_and_its_batch_sends_nothing(arguments, cause):
    seen = Recorder()
    bad = {"topic": "order", "body": 1, **arguments}
    async with VirtualClient(seen.worker) as mq:
        with pytest.raises(InvalidArgument, match=cause):
            await mq.publish(**bad)
        with pytest.raises(InvalidArgument, match=r"messages\[1\]"):
            await mq.publish_many([Outgoing("order", 1), Outgoing(**bad)])
        assert await mq.advance("999d") == []


def test_a_lone_message_for_a_batch_and_a_missing_key_are_named():
    with BlockingClient("memory://") as mq:
        with pytest.raises(InvalidArgument, match="takes a list"):
            mq.publish_many(Outgoing("order", 1))
        with pytest.raises(InvalidArgument, match=r"key must be text, an int or a UUID, not None$"):
            mq.cancel("order", key=None)


def test_a_model_with_aliases_reads_back():
    topic = Topic("price", Price)
    assert topic.decode(topic.encode(Price(Amount=1.5))) == Price(Amount=1.5)


async def test_a_time_across_a_daylight_saving_change_is_the_right_instant(monkeypatch):
    seen, berlin = Recorder(), ZoneInfo("Europe/Berlin")
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "America/Los_Angeles")
        time.tzset()
        async with VirtualClient(seen.worker, start=datetime(2027, 10, 30, 12, tzinfo=berlin)) as mq:
            for fold in (0, 1):
                await mq.publish("order", fold, at=datetime(2027, 10, 31, 2, 30, fold=fold, tzinfo=berlin))
            runs = await mq.advance("2d")
    time.tzset()
    first = datetime(2027, 10, 31, 0, 30, tzinfo=UTC)
    assert [run.started_at for run in runs] == [first, first + timedelta(hours=1)]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("localhost", "begin with a scheme"),
        ("kafka://u:s3cret@localhost", "no backend serves kafka"),
        ("amqp://u:s3cret@localhost?heartbeet=5", "no option 'heartbeet'.*heartbeat"),
        ("amqp://u:s3cret@localhost?heartbeat=often", "not valid"),
        ("amqp://u:s3cret@localhost?delay=soon", "ttl or plugin"),
        ("amqp://u:s3cret@localhost?delay=ttl&delay=plugin", "twice"),
        ("amqp://u:s3cret@localhost?cafile=ca.pem", "amqps://"),
        ("amqps://u:s3cret@localhost?cafile=missing.pem", "missing.pem"),
        ("amqp://u:s3cret@localhost?keys=amqp://u:s3cret@localhost", "redis://"),
        ("amqp://u:s3cret/x@localhost", "percent-encoded"),
        ("amqp://u:123/s3cret@localhost", "percent-encoded"),
        ("amqp://u:123?s3cret@localhost", "percent-encoded"),
        ("amqp://u:123?s3cret=x@localhost", "percent-encoded"),
        ("amqp://u:s3cret@localhost:port", "malformed"),
        ("amqp://u:Xk@9f?TqZ2s3cret@localhost", "percent-encoded"),
        ("amqp://u:Xk@9f?delay=s3cret@localhost", "percent-encoded"),
        ("amqp://u:Xk@9f?s3cret=a://b@localhost", "percent-encoded"),
        ("amqp:///u:s3cret@localhost", "malformed"),
        ("amqp:u:s3cret@localhost?keys=redis://localhost", "begin with a scheme"),
        ("amqp://u%3As3cret%40localhost", "malformed"),
        ("amqp://localhost?exchange=amqp%3A%2F%2Fu%3As3cret%40localhost", "malformed"),
        ("amqp://localhost?keys=redis://:a%2Fs3cret@localhost", "encoded twice"),
        ("amqp://localhost?keys=redis://localhost?password=a&s3cret", "%26"),
        ("redis://localhost?password=a&s3cret=b", "%26"),
        ("redis://localhost?db=0?password=s3cret", "malformed"),
        ("redis://localhost:6379,password=s3cret,ssl=True", "malformed"),
        ("postgresql://localhost/shop&password=s3cret", "malformed"),
        ("postgresql://localhost;Password=s3cret", "malformed"),
        ("postgresql://localhost?password:s3cret", "unknown option"),
        ("postgresql://u:s3cret%00@localhost", "malformed"),
        ("postgresql://u:s3cret\udcff@localhost", "malformed"),
        ("amqp://u:s3cret@localhost?password_file=secret", "password once"),
        ("amqps://localhost?auth_mechanism=external", "certfile"),
        ("amqps://u:s3cret@localhost?auth_mechanism=external&certfile=a.pem", "no password"),
        ("amqps://localhost?auth_mechanism=plain&certfile=a.pem", "needs a user"),
        ("memory://elsewhere", "namespace"),
    ],
)
@pytest.mark.parametrize("client", [Client, BlockingClient])
def test_a_bad_url_is_refused_without_showing_its_password(client, url, cause):
    with pytest.raises(ConfigurationError, match=cause) as failure:
        client(url)
    assert "s3cret" not in str(failure.getrepr(style="native")).replace(url, "")


@pytest.mark.parametrize(
    "template",
    [
        "amqp://u:{}@localhost/v?heartbeat=5",
        "redis://:{}@localhost",
        "postgresql://u:{}@localhost/shop",
        "rocketmq://u:{}@localhost",
        "amqp://u:p@localhost?keys=redis://:{}@localhost",
        "amqp://u:p@localhost?management=https://u:{}@localhost",
    ],
)
@given(st.lists(st.sampled_from([*"@:/?#&=,[]% ", "://", "%2F", "%40", "12", "db=", "delay=", "zq", "ZQ"])))
@example(["zq", "@", "zq", "?", "zq"])
def test_no_part_of_a_password_that_was_not_encoded_is_shown(template, pieces):
    try:
        shown = repr(Client(template.format("".join(pieces))))
    except ConfigurationError as error:
        shown = "".join(traceback.format_exception(error))
    assert not re.search("(?i)zq", shown)


def test_a_password_stays_out_of_repr():
    assert repr(Client("amqp://u:s3@cret@a:1,b/v?heartbeat=5")) == "<Client amqp://a:1,b/v>"


def test_a_namespace_has_no_dots():
    with pytest.raises(InvalidArgument, match="namespace"):
        Client("memory://?namespace=a.b")


def test_the_url_defaults_to_the_environment(monkeypatch):
    monkeypatch.setenv("MQDELAY_URL", "amqp://somewhere")
    assert "somewhere" in repr(Client())
    monkeypatch.delenv("MQDELAY_URL")
    with pytest.raises(ConfigurationError, match="MQDELAY_URL"):
        Client()


async def async_handler(message): ...
def plain_handler(message): ...
def generator(message):
    yield


@pytest.mark.parametrize(
    ("handler", "options", "cause"),
    [
        (plain_handler, {"timeout": "0s"}, "longer than zero"),
        (async_handler, {"timeout": "0s"}, "longer than zero"),
        (async_handler, {"retry": "1s"}, "lists the waits"),
        (async_handler, {"retry": 3}, "lists the waits"),
        (async_handler, {"retry": [1]}, "bare number"),
        (async_handler, {"concurrency": 0}, "from 1"),
        (generator, {}, "generator"),
        (lambda: None, {}, "one argument"),
    ],
)
def test_a_bad_handler_is_refused_at_registration(handler, options, cause):
    with pytest.raises(InvalidArgument, match=cause):
        Worker("a").on("order", **options)(handler)


def test_a_group_handles_a_topic_once():
    worker = Worker("a")
    worker.on("order")(async_handler)
    with pytest.raises(InvalidArgument, match="another group"):
        worker.on("order")(plain_handler)
