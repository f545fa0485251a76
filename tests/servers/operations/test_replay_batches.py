"""Dead letters are replayed many at once, and each is still accounted for alone."""

import asyncio

import pytest

from mqdelay import PublishError
from mqdelay.admin import Tally
from tests.servers.operations.helpers import bury, kill, newest_rabbitmq, put_policy
from tests.support import eventually


async def left(admin):
    return [letter.id for letter in await admin.dead_letters("a", limit=None)]


@pytest.mark.targets("memory", "sqlite")
async def test_a_limit_holds_across_batches_and_progress_comes_in_order(mq, admin):
    await kill(mq, range(620))
    ids, reported = await left(admin), []  # So many need not run, and die, in the order of their publishes.
    assert await admin.replay("a", limit=510, progress=lambda letter: reported.append(letter.id)) == Tally(
        510
    )
    assert (reported, await left(admin)) == (ids[:510], ids[510:])
    assert len(set(ids)) == 620


@newest_rabbitmq
async def test_a_cancelled_replay_reports_what_it_had_sent_and_leaves_no_double(site, mq, admin):
    ids, reported = await bury(site, mq, 700), []

    def cancel_during_the_next_batch(letter):
        reported.append(letter.id)
        if len(reported) == 1:
            loop = asyncio.get_running_loop()
            loop.call_soon(cancel_once_sending, loop, len(asyncio.all_tasks()))

    def cancel_once_sending(loop, tasks_before):
        if len(asyncio.all_tasks()) > tasks_before + 100:
            loop.call_soon(replaying.cancel)
        elif not replaying.done():
            loop.call_soon(cancel_once_sending, loop, tasks_before)

    replaying = asyncio.ensure_future(admin.replay("a", progress=cancel_during_the_next_batch))
    await asyncio.wait([replaying])
    assert replaying.cancelled()
    assert reported + await left(admin) == ids
    assert (await admin.stats("a", "order")).groups[0].ready == len(reported)


@newest_rabbitmq
async def test_letters_whose_copies_are_refused_stay(site, server, mq, url, admin, admin_at):
    put_policy(server, site, {"max-length": 1}, pattern=r"\.ready\.", name="full")
    ids, reported = await bury(site, mq, 300), []
    with pytest.raises(PublishError):
        await admin_at(url, timeout="2s").replay("a", progress=lambda letter: reported.append(letter.id))
    stayed = await left(admin)
    assert stayed and sorted(reported + stayed) == ids

    seen = await site.record()
    await eventually(lambda: {message.id for message in seen.messages} >= set(reported))
