"""The pages of dead letters."""

import asyncio
import json
from string import ascii_lowercase

import pytest

from mqdelay import Outgoing, Reject, Unavailable
from mqdelay._client.client import session_of
from mqdelay._model.envelope import Inbox
from mqdelay.admin import Admin
from mqdelay.backends.rabbitmq.inspection.probe import Probe
from tests.servers.operations.helpers import add_user, bury, command, kill, ladders
from tests.servers.web.helpers import Visitor
from tests.support import Recorder, dead_letters, eventually, wait_for_dead
from tests.targets import with_options

on_each_kind = pytest.mark.targets("memory", "sqlite", "postgres", "redis", "rabbitmq-4.3")
in_memory = pytest.mark.targets("memory")


def odd_or_even(message):
    raise Reject("odd" if message.body % 2 else "even")


def name_the_order(message):
    if message.body % 2:
        raise LookupError(f"order {message.body} not found")
    raise ValueError(f"order {message.body} is paid")


async def bodies(mq):
    return sorted(int(letter.body) for letter in await dead_letters(mq))


async def finished(visit_again, page, words):
    async def says_so():
        return words in (await visit_again(str(page.response.url))).text

    await eventually(says_so)


@on_each_kind
async def test_replay_and_drop_by_error(site, mq, new_app):
    await kill(mq, [1, 2, 3, 4, 5], act=odd_or_even)
    visitor = Visitor(new_app(allow_changes=True))
    page = await visitor.open("dead")
    assert page.text.index("odd 3 dead letters") < page.text.index("even 2 dead letters")
    await kill(mq, [6, 7], act=odd_or_even)  # The page did not show these.

    question = await page.follow("Drop all 3…")
    assert await bodies(mq) == [1, 2, 3, 4, 5, 6, 7]
    for _ in range(2):
        await finished(visitor.open, await question.press("Drop 3 dead letters"), "Dropped 3 dead letters")
        assert await bodies(mq) == [2, 4, 6, 7]

    recorder = await site.record()
    for answer in await asyncio.gather(page.press("Replay all 2"), page.press("Replay all 2")):
        await finished(visitor.open, answer, "Replayed 2 dead letters")
    await recorder.wait_for(2)
    assert sorted(await recorder.up_to_now(mq)) == [2, 4]
    assert await bodies(mq) == [6, 7]


@in_memory
async def test_one_letter_among_those_with_its_id(mq, visit):
    async with Recorder(act=odd_or_even).worker.running(mq):
        await mq.publish_many(Outgoing("order", n, id="same", headers={"trace": "t1"}) for n in (1, 3))
        await wait_for_dead(mq, 2)
    page = await (await visit("dead")).follow("same")
    assert "trace t1" in page.text
    shown = int(page.text.partition("1 byte ")[2][0])
    await (await page.follow("Drop…")).press("Drop 1 dead letter")
    assert await bodies(mq) == [4 - shown]
    assert "Replayed 0 dead letters. 1 had already gone" in (await page.press("Replay")).text
    assert "has gone" in (await visit(str(page.response.url))).text


@on_each_kind
async def test_a_letter_whose_key_was_cancelled_is_marked_and_left(mq, visit, caplog):
    caplog.set_level("INFO", "mqdelay.web")
    async with Recorder(act=odd_or_even).worker.running(mq):
        await mq.publish_many(Outgoing("order", n, key=f"order-{n}") for n in (1, 3))
        await wait_for_dead(mq, 2)
    await mq.cancel("order", key="order-3")
    found = await visit("dead", search="ORDER-3")
    assert "order-1" not in found.text
    assert "Key cancelled or published again" in found.text
    assert "Replay" not in [label for label, _, _ in found.forms]
    assert "stays until you drop it" in (await found.follow("order-3")).text

    listed = await visit("dead")
    await mq.publish("order", 1, key="order-1", delay="1h")
    assert "Left 2 whose key has been cancelled" in (await listed.press("Replay 1 of 2")).text
    assert "replayed 0 dead letters of group 'a' on 'order', and left 2 whose key" in caplog.text
    assert await bodies(mq) == [1, 3]


@pytest.mark.targets("rabbitmq-4.3")
async def test_letters_that_look_alike_go_one_at_a_time(site, mq, new_app):
    for _ in range(2):
        await bury(site, mq, 1)
    visitor = Visitor(new_app(allow_changes=True))
    for left in (1, 0):
        question = await (await visitor.open("dead")).follow("Drop…")
        for _ in range(2):
            await finished(visitor.open, await question.press("Drop 1 dead letter"), "Dropped 1")
        assert len(await dead_letters(mq)) == left


@in_memory
async def test_letters_are_listed_but_not_replayed_while_their_keys_cannot_be_checked(mq, visit, monkeypatch):
    async def fail(keys, delivery):
        raise Unavailable("the key store is down")

    async with Recorder(act=odd_or_even).worker.running(mq):
        await mq.publish("order", 1, key=1)
        await wait_for_dead(mq, 1)
    monkeypatch.setattr(type(session_of(mq).use().keys), "is_current", fail)
    assert "and then stopped. the key store is down" in (await (await visit("dead")).press("Replay")).text
    assert await bodies(mq) == [1]


@in_memory
async def test_long_lists_come_in_pages(mq, visit):
    await kill(mq, [*ascii_lowercase, *"αβγδ"])
    assert (await (await visit("dead")).follow("Next")).text.count("1 dead letter of") == 5
    ids = await kill(mq, [100] * 30)
    first = await (await visit("dead")).follow("See all 30")
    assert set(ids) <= {label for page in (first, await first.follow("Next")) for label, _ in page.links}


@on_each_kind
async def test_letters_with_different_errors_go_together(mq, new_app):
    await kill(mq, [1, 10, 11, 2, 3], act=name_the_order)
    visitor = Visitor(new_app(allow_changes=True))
    found = await visitor.open("dead", search="order 1")
    await kill(mq, [12], act=name_the_order)  # The page did not show it.
    question = await found.follow("Drop all 3…")
    assert "2 LookupError: order … not found 1 ValueError: order 10 is paid" in question.text
    assert "Every kind of error, among those that match the search order 1" in question.text
    await finished(visitor.open, await question.press("Drop 3 dead letters"), "Dropped 3")
    assert await bodies(mq) == [2, 3, 12]
    await finished(visitor.open, await (await visitor.open("dead")).press("Replay all 3"), "Replayed 3")
    assert await bodies(mq) == []


@in_memory
async def test_a_search_puts_the_very_key_first_and_outlasts_a_change(mq, visit):
    async with Recorder(act=odd_or_even).worker.running(mq):
        await mq.publish_many(Outgoing("order", n, key=n) for n in (1, 10, 12, 14, 3))
        await wait_for_dead(mq, 5)
    replayed = await (await visit("dead", search="1")).press("Replay")
    assert await bodies(mq) == [3, 10, 12, 14]
    dropped = await (await replayed.follow("Drop…")).press("Drop 1 dead letter")
    for page in (replayed, dropped):
        assert ("even" in page.text, "odd" in page.text) == (True, False)


@in_memory
async def test_errors_and_bodies_stay_text(mq, visit):
    ids = await kill(mq, ["</code><b>\x1b/?#%"] * 2)
    listed = await visit("dead")
    question = await listed.follow("Drop all 2…")
    for page in (listed, question, await listed.follow(ids[0])):
        assert "no </code><b>\\x1b/?#%" in page.text
        assert "b" not in page.tags
    assert "Dropped 2" in (await question.press("Drop 2 dead letters")).text


@in_memory
async def test_long_work_shows_progress_and_then_how_it_ended(mq, new_app, monkeypatch):
    await kill(mq, [1, 3, 5], act=odd_or_even)
    go_on, replay = asyncio.Event(), Admin.replay

    async def stall_after_one(admin, *arguments, **options):
        await replay(admin, *arguments, **options | {"limit": 1})
        await go_on.wait()
        raise Unavailable("the server went away")

    monkeypatch.setattr(Admin, "replay", stall_after_one)
    visitor = Visitor(new_app(allow_changes=True))
    page = await (await visitor.open("dead")).press("Replay all 3")
    for each in (page, await visitor.open("waiting")):
        assert "Replaying: 1 of 3" in each.text
        assert "progress" in each.tags
    go_on.set()
    await finished(visitor.open, page, "Replayed 1 of 3 dead letters, and then stopped. the server went away")


@ladders
async def test_readers_take_turns_and_each_sees_every_letter(site, url, mq, new_app):
    ids, other = await bury(site, mq, 250), await site.client(url)
    tabs = [Visitor(new_app()) for _ in range(2)]

    async def look(tab):
        async def answered():
            page = await tab.open("dead")
            return page.status == 200 and page.text

        return await eventually(answered)

    listed, *pages, first, second, third = await asyncio.gather(
        command(url, "dead", "list", "--json", "--limit", "1000"),
        *map(look, tabs),
        *map(dead_letters, [mq, mq, other]),
    )
    assert [letter["id"] for letter in json.loads(listed.stdout)] == ids
    assert [[letter.id for letter in letters] for letters in (first, second, third)] == [ids] * 3
    assert all("250 dead letters" in page for page in pages)


@pytest.mark.targets("rabbitmq-4.3")
async def test_letters_that_a_reader_holds_are_not_taken_for_gone(site, server, url, mq):
    await bury(site, mq, 3)
    admin, reader = Admin(await site.client(url, timeout="2s")), session_of(mq).use().admin
    pages = reader.dead_letters(Inbox("a", "order"))
    await anext(pages)
    try:
        with pytest.raises(Unavailable, match="another command or page"):
            await admin.dead_letters()
        assert [group.dead for group in (await admin.stats()).groups] == [None]
        with_no_api = Admin(await site.client(with_options(site.url, management="off")))
        assert [group.dead for group in (await with_no_api.stats("a", "order")).groups] == [None]
    finally:
        await pages.aclose()
    assert [group.dead for group in (await admin.stats()).groups] == [3]
    assert len(await dead_letters(await site.client(add_user(server, site, configure="^$")))) == 3


@pytest.mark.targets("rabbitmq-4.3")
async def test_a_reader_that_stops_as_it_takes_its_turn_shuts_nobody_out(site, url, mq, monkeypatch):
    await bury(site, mq, 3)
    call = Probe.call

    async def stop_at_consuming(probe, method, *arguments, **options):
        if method == "basic_consume":
            raise asyncio.CancelledError
        return await call(probe, method, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(asyncio.CancelledError):
        patch.setattr(Probe, "call", stop_at_consuming)
        await Admin(mq).dead_letters("a", "order")
    assert len(await Admin(await site.client(url)).dead_letters()) == 3


@pytest.mark.targets("memory", "rabbitmq-4.3")
async def test_an_open_page_does_not_keep_taking_a_brokers_letters(site, target, mq, visit):
    await kill(mq, [1])
    listed = await visit("dead")
    letter = await visit(next(url for _, url in listed.links if "/letter?" in url))
    for page in (listed, letter):
        assert (
            ('data-refresh="0"' in page.html)
            == ("This is not live" in page.text)
            == (target.name != "memory")
        )


@in_memory
async def test_errors_with_ids_make_a_card_for_each_kind_and_no_page_is_left_empty(mq, visit):
    await kill(mq, [0, 2, *range(1, 53, 2)], act=name_the_order)
    page = await visit("dead")
    assert page.text.count("dead letters of group") == 2
    assert page.text.index("order … not found 26 dead") < page.text.index("order … is paid 2 dead")

    last = await (await page.follow("See all 26")).follow("Next")
    opened = await last.follow(next(label for label, url in last.links if "/letter?" in url))
    assert (await opened.follow("Back to the list")).text.count("Replay") == last.text.count("Replay") == 2
    page = await opened.press("Replay")
    assert page.text.count("Replay") == 25 + 2  # With "Replayed 1" and "Replay all 25".
    page = await (await page.follow("Drop all 25…")).press("Drop 25 dead letters")
    assert "Dropped 25" in page.text and "is paid 2 dead letters" in page.text


@pytest.mark.targets("rabbitmq-4.3", "rocketmq")
async def test_reading_again_reads_again_and_a_brokers_letters_can_be_changed(site, mq, new_app):
    failing = await site.record(act=name_the_order, retry=())
    await mq.publish_many(Outgoing("order", n, key=n) for n in (1, 3))
    await wait_for_dead(mq, 2)
    visitor = Visitor(new_app(allow_changes=True, group=failing.worker))
    page = await visitor.open_when_read("dead")
    assert "order … not found 2 dead letters" in page.text
    await mq.publish("order", 2)
    await wait_for_dead(mq, 3)
    await mq.cancel("order", key=3)
    page = await visitor.open_when_read((await page.press("Read them again")).response.url)
    assert "order 2 is paid" in page.text and "Key cancelled or published again" in page.text

    question = await visitor.open_when_read(dict(page.links)["Drop all 2…"])
    await finished(visitor.open, await question.press("Drop 2 dead letters"), "Dropped 2")
    page = await visitor.open_when_read("dead")
    await finished(visitor.open, await page.press("Replay"), "Replayed 1")
    assert (await failing.wait_for(4))[3] == 2
