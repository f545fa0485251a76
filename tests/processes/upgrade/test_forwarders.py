"""What an earlier release left on its way to a user's exchange still arrives."""

import pytest

from mqdelay.admin import Admin
from tests.processes.upgrade.test_upgrade import run_on
from tests.servers.adoption.theirs import Theirs
from tests.targets import with_options


@pytest.mark.targets("rabbitmq-4.0")
async def test_messages_in_released_forwarders_arrive(site, server, release):
    theirs = await Theirs.on(site)
    events, _ = await theirs.exchange(), await theirs.exchange("rebuilt")
    queue = await theirs.queue("listener", events, "wanted")
    await queue.bind("rebuilt", "wanted")
    got = await theirs.consume("listener")
    await run_on(release, "leave_kept_messages", site.url)
    await theirs.channel.queue_delete("mqdelay.out-or-drop.rebuilt:wanted")  # Its message will be parked.

    mq = await site.client(with_options(site.url, exchange="events"))
    await mq.publish("shop.7.late", "today")
    admin = Admin(await site.client(with_options(site.url, management=server.management_url)))
    tally = await admin.release_kept("events")  # With nothing bound, this sets aside what is due.
    assert (tally.delivered, tally.note) == (0, None) and tally.left >= 3
    await queue.bind(events, "#")
    assert (await admin.release_kept("events")).delivered >= tally.left

    expected = [b'"client 0s"', b'"client 3s"', b'"drop events"', b'"drop rebuilt"', b'"today"']
    assert await got.wait_for(7) == [*expected, b"adapter 0s", b"adapter 3s"]
