"""The rules that a key stream and a `?keys=` store must share, step by step where clients would race."""

import time
from urllib.parse import quote

import pytest

from mqdelay import Client
from mqdelay._contract.ledger import NEVER, Entry, Record

pytestmark = pytest.mark.targets("sqlite", "postgres", "redis", "rabbitmq-4.3")

KEY = "é 7\n'%s :b? @now"
NOW = time.time_ns() // 1_000_000
SOON, LATER, LATEST = NOW + 1000, NOW + 2000, NOW + 3000


@pytest.fixture
def new_ledger(site, target):
    is_store = not target.name.startswith("rabbitmq")

    def open_one():
        client = Client(f"amqp://broker?keys={quote(site.url.partition('&')[0])}" if is_store else site.url)
        site.push_async_callback(client.close)
        return client._session.backend.ledger

    return open_one


@pytest.fixture
def ledger(new_ledger):
    return new_ledger()


async def begin(ledger, due_ms=SOON, key=KEY):
    return Entry(key, await ledger.write("order", Record("begin", key)), f"{key} {due_ms}", due_ms)


async def commit(ledger, entry):
    await ledger.write("order", Record("commit", *entry))


async def move(ledger, entry):
    await ledger.write("order", Record("move", *entry))


async def cancel(ledger, key, kind="cancel"):
    await ledger.write("order", Record(kind, key))


async def offer(ledger, entry, now_ms):
    """The entry that stays instead, if there is one."""
    await ledger.write("order", Record("offer", *entry, now_ms))
    first = await ledger.entry("order", entry.key)
    return None if first == entry else first


async def postpone(ledger, entry, due_ms):
    await ledger.write("order", Record("postpone", *entry._replace(due_ms=due_ms)))
    return await ledger.held_until("order", entry.key, entry.version)


async def holds(ledger, *entries):
    return [await ledger.held_until("order", entry.key, entry.version) for entry in entries]


async def test_an_offer_is_taken_only_once_the_entry_is_due_and_withdraws_nothing(ledger):
    first, second, third = await begin(ledger), await begin(ledger, LATER), await begin(ledger, LATEST)
    assert await ledger.entry("order", KEY) is None
    assert await offer(ledger, first, NOW) is None
    assert await offer(ledger, second, SOON - 1) == first
    assert await offer(ledger, third, SOON) is None
    assert await ledger.entry("order", KEY) == third
    assert await holds(ledger, first, third) == [0, 0]


async def test_a_commit_beats_an_offer_that_began_after_it(ledger):
    replacing, offered = await begin(ledger), await begin(ledger, LATER)
    assert await offer(ledger, offered, NOW) is None
    await commit(ledger, replacing)
    assert await holds(ledger, replacing, offered) == [0, NEVER]
    assert await ledger.entry("order", KEY) == replacing


async def test_what_was_cancelled_in_mid_publish_changes_nothing(ledger):
    replacing, too_late = await begin(ledger), await begin(ledger)
    await cancel(ledger, KEY)
    offered = await begin(ledger, LATER)
    assert await offer(ledger, too_late, NOW) is None
    assert await ledger.entry("order", KEY) is None
    assert await offer(ledger, offered, NOW) is None
    await commit(ledger, replacing)
    assert await holds(ledger, replacing, too_late, offered) == [NEVER, NEVER, 0]
    assert await ledger.entry("order", KEY) == offered


async def test_the_later_postponement_holds_and_shows_only_once_it_is_confirmed(ledger):
    await commit(ledger, entry := await begin(ledger))
    assert await postpone(ledger, entry, LATEST) == LATEST
    assert await ledger.entry("order", KEY) == entry
    assert await postpone(ledger, entry, LATER) == LATEST
    for due_ms in (LATEST, LATER):
        await move(ledger, entry._replace(due_ms=due_ms))
    assert await ledger.entries("order", (0, ""), NEVER // 100, 9) == [entry._replace(due_ms=LATEST)]

    # A worker that is behind must still learn of it once the key has its next message.
    assert await offer(ledger, following := await begin(ledger, LATEST + 1), LATEST) is None
    assert await holds(ledger, entry, following) == [LATEST, 0]


async def test_pages_go_through_entries_that_are_due_together(ledger, target):
    entries = [
        await begin(ledger, due_ms, key) for key, due_ms in zip("abcd", [SOON] * 3 + [LATER], strict=True)
    ]
    for entry in entries:
        await commit(ledger, entry)
    await cancel(ledger, "b")
    assert await ledger.entries("order", (0, ""), LATER, 1) == entries[:1]
    assert await ledger.entries("order", (SOON, "a"), LATER, 9) == entries[2:]
    assert await ledger.entries("order", (SOON, "c"), SOON, 9) == []
    if not target.name.startswith("rabbitmq"):
        assert await ledger.topics() == ["order"]


async def test_a_cancel_by_prefix_withdraws_what_began_before_it_and_is_plain_text(ledger, new_ledger):
    covered, spared = [await begin(ledger, key=key) for key in ("é%_*:1", "éab*:1")]
    unfinished = await begin(ledger, key="é%_*")
    for entry in (covered, spared):
        await commit(ledger, entry)
    await cancel(new_ledger(), "é%_*", "cancel-prefix")

    # This client hears of the cancel only in the answer to its next write.
    await commit(ledger, later := await begin(ledger, LATER, covered.key))
    await commit(ledger, unfinished)
    for reader in (ledger, new_ledger()):
        assert await holds(reader, covered, unfinished, spared, later) == [NEVER, NEVER, 0, 0]
        assert await reader.entries("order", (0, ""), LATEST, 9) == [spared, later]
    await cancel(ledger, "é", "cancel-prefix")
    assert await holds(ledger, spared, later) == [NEVER, NEVER]
    assert await ledger.entries("order", (0, ""), LATEST, 1) == []
    assert await ledger.entry("order", later.key) is None
