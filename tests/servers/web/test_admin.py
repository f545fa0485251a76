"""What `Admin` offers for the pages: cursors, estimates, and choosing dead letters."""

import secrets
from datetime import UTC, datetime, timedelta

import psycopg
import pytest

from mqdelay import InvalidArgument, Outgoing
from mqdelay.admin import Admin
from tests.servers.operations.helpers import kill
from tests.servers.web.helpers import Visitor
from tests.targets import with_options

STORES = ("memory", "sqlite", "postgres", "redis")


async def check_pages(mq):
    admin, at = Admin(mq), datetime.now(UTC) + timedelta(hours=1)
    keys = ["a", "B", "é", "a:b", "a b", "\n", "10", "9"]
    await mq.publish_many(Outgoing(topic, 0, at=at, key=key) for topic in ("order", "other") for key in keys)
    assert await admin.topics() == ["order", "other"]
    pages = [await admin.waiting(limit=3)]
    await mq.cancel(pages[0][-1].topic, key=pages[0][-1].key)
    await mq.publish("order", 0, delay="1m", key="sooner")
    while pages[-1].next:
        pages.append(await admin.waiting(["other", "order"], limit=3, after=pages[-1].next))
    seen = [(pending.topic, pending.key) for page in pages for pending in page]
    assert sorted(seen) == sorted((topic, key) for topic in ("order", "other") for key in keys)
    assert (await admin.waiting(limit=16)).next is None


@pytest.mark.targets(*STORES, "rabbitmq-4.3")
async def test_pages_skip_and_repeat_nothing(site, url):
    await check_pages(await site.client(url))


@pytest.mark.targets("rabbitmq-4.3")
async def test_pages_of_a_key_store(site):
    await check_pages(await site.client(with_options(site.url, keys=f"sqlite:///{site.folder}/keys.db")))


@pytest.mark.targets("memory")
async def test_a_cursor_is_checked(mq):
    for cursor in ("", "1", "x:order:1", "1:order:\0", 7):
        with pytest.raises(InvalidArgument, match="after="):
            await Admin(mq).waiting(after=cursor)


@pytest.mark.targets("memory")
async def test_dead_letters_can_be_chosen_and_scanned(mq):
    await kill(mq, [1, 2, 3])
    admin, seen = Admin(mq), []
    assert (await admin.drop(where=lambda letter: letter.body == b"2")).done == 1
    await admin.scan_dead_letters(seen.append)
    assert [letter.body for letter in seen] == [b"1", b"3"]
    assert await admin.dead_letters(where=lambda letter: letter.body == b"3", limit=1) == seen[1:]


@pytest.mark.targets("postgres")
async def test_large_counts_are_estimated_on_request_and_small_ones_stay_exact(site, server, new_app):
    namespace = f"t{secrets.token_hex(4)}"
    mq = await site.client(with_options(server.url, namespace=namespace))
    await mq.publish("order", "x" * 300, delay="2h")
    await mq.publish_many([Outgoing("other", 1, delay="5m")] * 7)
    assert not (await Admin(mq).stats(estimate=True)).estimated
    with psycopg.connect(server.url) as database:
        database.execute(f"""
            INSERT INTO mqdelay.{namespace}_messages (topic, wake_ms, record) SELECT topic, wake_ms, record
            FROM mqdelay.{namespace}_messages, generate_series(2, 50000) WHERE topic = 'order'""")

    exact, estimate = await Admin(mq).stats(), await Admin(mq).stats(estimate=True)
    assert (exact.waiting_by_topic, exact.estimated) == ({"order": 50_000, "other": 7}, False)
    assert estimate.waiting_by_topic == {"order": pytest.approx(50_000, rel=0.15), "other": 7}
    assert estimate.estimated
    page = await Visitor(new_app(with_options(server.url, namespace=namespace))).open()
    assert "Waiting ≈" in page.text
