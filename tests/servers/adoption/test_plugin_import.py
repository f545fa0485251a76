"""`mqdelay plugin import`, on files that are written here, so that it needs no plugin."""

import asyncio
import io
import json
import time
from base64 import b64encode
from decimal import Decimal
from urllib.parse import quote_plus

import pytest
from pika import BasicProperties

from mqdelay import InvalidArgument, Unavailable
from mqdelay._client.client import session_of
from mqdelay._model.clock import Clock
from mqdelay._model.limits import DAY_MS
from mqdelay.backends.rabbitmq.migration import importer
from mqdelay.backends.rabbitmq.migration.export import BadLine, export_script, read_export
from mqdelay.backends.rabbitmq.migration.journal import Journal
from tests.support import eventually
from tests.targets.rabbitmq import LADDERS

on_one_broker = pytest.mark.targets("rabbitmq-4.3")


def now_ms():
    return int(time.time() * 1000)


def heading(messages, exchange="orders", left=0):
    return json.dumps(
        {"mqdelay_export": 1, "vhost": "%2F", "exchange": exchange, "messages": messages, "left": left}
    )


def line(body, due_ms=0, keys=("order",), **properties):
    encoded = b"".join(BasicProperties(**properties).encode())
    fields = {"id": body.hex()[:40], "due_ms": due_ms, "routing_keys": [quote_plus(key) for key in keys]}
    return json.dumps(fields | {"properties": b64encode(encoded).decode(), "body": b64encode(body).decode()})


def numbered(count):
    return [heading(count), *(line(b"%d" % number) for number in range(count))]


def read(data):
    return list(read_export(io.BufferedReader(io.BytesIO(data))))


@pytest.fixture
def save(site):
    def save(*lines, name="waiting.jsonl"):
        (site.folder / name).write_text("\n".join([*lines, "ok\n"]))
        return str(site.folder / name)

    return save


@pytest.fixture
async def got(theirs):
    await theirs.exchange()
    return await theirs.listen()


@pytest.fixture
def run(site):
    """Import in this process, and return the tally and what was said of each line."""

    async def run(lines, to="events", mq=None):
        said = {}
        importing = importer.Importer(session_of(mq or await site.client()).backend.broker, said.__setitem__)
        await importing.run(read("\n".join(lines).encode()), to, "keep")
        return importing.tally, said

    return run


@pytest.mark.targets(*LADDERS)
async def test_a_message_arrives_whole_and_on_time(command, save, got):
    headers = {"text": "é", "raw": b"\xff", "list": [1, {"a": None}], "ratio": 0.5, "price": Decimal("1.25")}
    kept = {"content_type": "a/b", "content_encoding": "gzip", "priority": 3, "correlation_id": "c"}
    kept |= {"reply_to": "r", "message_id": "m", "type": "t", "app_id": "app"}
    due_ms, body = now_ms() + 3000, bytes(range(256))
    file = save(
        heading(3, left=7),
        line(body, due_ms, ["é +%.x"], headers=headers | {"x-delay": 9000}, timestamp=86_400, **kept),
        line(b"overdue", now_ms() - DAY_MS, expiration="1", user_id="someone"),
        line(b"next month", now_ms() + 30 * DAY_MS),
    )
    printed = await command("plugin", "import", file, "--to", "events")
    for words in ("Imported 3 of 3", "1 lost their expiration", "1 lost their user_id", "7 were left"):
        assert words in printed

    assert await got.wait_for(2) == [body, b"overdue"]
    message = next(message for message in got if message.body == body)
    assert due_ms <= got.times[body] * 1000 < got.times[b"overdue"] * 1000 + 8000
    assert {name: getattr(message, name) for name in kept} == kept
    assert (message.routing_key, message.timestamp.timestamp()) == ("é +%.x", 86_400)
    assert {name: message.headers[name] for name in headers} == headers
    assert message.headers["x-delay"] == -9000


@on_one_broker
async def test_the_queues_of_cc_and_bcc_get_their_copies(theirs, run, got):
    hidden = await theirs.listen(key="hidden", name="hidden")
    await run([heading(1), line(b"1", now_ms() + 50, ["a", "b", "hidden"], headers={"CC": ["b"]})])
    assert await hidden.wait_for(1) == await got.wait_for(1) == [b"1"]


@on_one_broker
@pytest.mark.parametrize("ahead_ms", [900, 3_600_000])
async def test_a_clock_that_is_ahead_of_the_brokers_makes_nothing_early(site, run, got, ahead_ms):
    mq = await site.client()
    broker = session_of(mq).backend.broker
    broker.clock = broker.publisher._clock = Clock(lambda: time.time_ns() + ahead_ms * 10**6)
    due_ms = now_ms() + 2000
    await run([heading(1), line(b"1", due_ms)], mq=mq)
    await got.wait_for(1)
    assert got.times[b"1"] * 1000 >= due_ms


@on_one_broker
async def test_a_later_export_sends_only_what_is_new(run, got):
    await run(numbered(3))
    tally, said = await run([*numbered(3), *numbered(5)])
    assert (tally.imported, tally.already, said) == (2, 3, {})
    assert await got.wait_for(5) == [b"0", b"1", b"2", b"3", b"4"]


@on_one_broker
async def test_a_killed_import_loses_nothing_and_names_all_that_arrives_twice(site, theirs, save, run):
    await theirs.queue("all", await theirs.exchange())
    lines = numbered(9000)
    process = site.process("plugin", "import", save(*lines), "--to", "events")

    async def has_begun():
        return await theirs.depth("all")

    await eventually(has_begun)
    process.kill()
    process.wait()
    tally, said = await run(lines)
    assert tally.imported + tally.already == 9000
    assert tally.imported and len(said) <= 500

    await run([heading(1), line(b"last")])
    got = await theirs.consume("all")
    await eventually(lambda: len(got.times) == 9001)
    twice = {body for body, after in zip(got.bodies, got.bodies[1:], strict=False) if body == after}
    assert twice <= {b"%d" % (number - 2) for number in said}


@on_one_broker
async def test_what_was_sent_but_not_noted_is_named_once(run, got, monkeypatch):
    note = Journal.note

    async def die_before_the_second_note(self, **ids):
        if "sent" in ids:
            raise Unavailable("gone")
        await note(self, **ids)

    with monkeypatch.context() as patch, pytest.raises(Unavailable):
        patch.setattr(Journal, "note", die_before_the_second_note)
        await run([heading(1), line(b"0", message_id="m")])
    _, said = await run([heading(2), line(b"0", message_id="m"), line(b"1")])
    assert said == {2: "may arrive twice: routing key 'order', message_id 'm'"}
    assert await got.wait_for(3) == [b"0", b"0", b"1"]
    assert (await run(numbered(2)))[1] == {}


@on_one_broker
async def test_two_imports_at_once_do_not_both_send(mq, run, got):
    async with Journal(session_of(mq).backend.broker, "events").held():
        with pytest.raises(Unavailable, match="another import"):
            await run(numbered(1))


@on_one_broker
async def test_bad_lines_are_named_and_hold_up_no_others(command, save, got):
    far, cut = line(b"far", now_ms() + 1000 * DAY_MS), line(b"cut")[:50]
    file = save(heading(4), line(b"0"), cut, far, line(b"1"))
    errors = await command("plugin", "import", file, "--to", "events", status=1)
    for words in (
        "Line 3 not imported: it is not whole",
        "Line 4 not imported: it is due in",
        "2 not imported",
    ):
        assert words in errors
    assert await got.wait_for(2) == [b"0", b"1"]
    assert "cut short" in await command(
        "plugin", "import", save(*numbered(3)[:-1]), "--to", "events", status=1
    )


@on_one_broker
async def test_a_mistake_is_named_before_anything_is_sent(command, save, run, got):
    assert "evnts" in await command("plugin", "import", save(*numbered(1)), "--to", "evnts", status=1)
    for lines, to, words in [
        (numbered(1), None, "pass --to"),
        ([heading(0, "mqdelay.plugin")], "events", "leave out --to"),
        (["Error: unable to connect"], "events", "first line.*unable to connect"),
        ([], "events", "first line"),
        ([*numbered(1), heading(1, "mail")], "events", "one for each exchange"),
    ]:
        with pytest.raises(InvalidArgument, match=words):
            await run(lines, to)
    await asyncio.sleep(0.1)
    assert not got


@pytest.mark.targets("rabbitmq-4.3", "plugin")
async def test_an_exchange_of_the_plugin_is_refused(site, target, theirs, run, monkeypatch):
    mq = await site.client(site.url.partition("?")[0])
    if target.name == "plugin":
        await theirs.exchange("orders", "x-delayed-message", **{"x-delayed-type": "topic"})
    else:  # It has no plugin, so another type stands in.
        monkeypatch.setattr(importer, "EXCHANGE_TYPE", "direct")
        await theirs.exchange("orders", "direct")
    for exported_from in ("orders", "mail"):
        with pytest.raises(InvalidArgument, match=r"exchange of the plugin.*'orders\.due'"):
            await run([heading(1, exported_from), line(b"1")], "orders", mq)


@on_one_broker
async def test_the_old_name_serves_only_for_an_ordinary_exchange(run, got):
    with pytest.raises(InvalidArgument, match="are leaving"):
        await run(numbered(1), "orders")
    await run([heading(1, "events"), line(b"1")], "events")
    assert await got.wait_for(1) == [b"1"]


@on_one_broker
async def test_our_own_messages_keep_their_whole_delay(site, run):
    seen, due_ms = await site.record(), now_ms() + 1000
    headers = {"mqdelay-to": "topics", "mqdelay-due": due_ms, "mqdelay-attempt": 3, "x-delay": 5}
    own = line(b"7", now_ms(), headers=headers, content_type="application/json")
    await run([heading(1, "mqdelay.plugin"), own], to=None)
    assert await seen.wait_for(1) == [7]
    assert (seen.messages[0].attempt, round(seen.messages[0].due_at.timestamp() * 1000)) == (3, due_ms)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \n\n"])
def test_a_file_reads_the_same_however_it_was_saved(encoding, newline):
    first, message = read(newline.join([heading(1), line(b"\xff", 5, ["é"]), "ok"]).encode(encoding))
    assert first == ("/", "orders", 1, 0)
    assert (message.due_ms, message.routing_keys, message.body) == (5, ["é"], b"\xff")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("due_ms", value) for value in ("5", 1.7e12, True, 10**30, None)),
        *(("routing_keys", value) for value in ([], [7], "order", ["x" * 256])),
        ("body", "a b="),
        ("properties", "gAA="),
        ("properties", ""),
        ("id", None),
    ],
)
def test_a_bad_field_is_named(name, value):
    [bad] = read(json.dumps(json.loads(line(b"1")) | {name: value}).encode())
    assert isinstance(bad, BadLine) and name in bad.reason


def test_a_name_is_never_code_in_the_script():
    assert "halt" not in export_script('">>, halt(), <<"', "halt", 0, undo=False)
