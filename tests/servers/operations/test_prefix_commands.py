"""`mqdelay cancel --prefix` and `mqdelay dead drop --prefix`."""

import pytest

from mqdelay.admin import Admin
from tests.servers.operations.helpers import command, reject
from tests.support import Recorder, wait_for_dead


@pytest.mark.targets("sqlite", "rabbitmq-4.3")
async def test_a_dry_run_lists_the_keys_and_a_real_one_cancels_them(site, mq):
    for key in ["c:7:a", "c:7:\x1b", "c:70:a"]:
        await mq.publish("order", 1, key=key, delay="1h")
    dry = await command(site.url, "cancel", "order", "--prefix", "c:7:", "--dry-run")
    assert dry.stdout == "Would cancel 2 keys of order\n  'c:7:\\x1b'\n  'c:7:a'\n"
    assert ("A broker cannot list them" in dry.stderr) == site.url.startswith("amqp")
    assert len(await Admin(mq).waiting("order")) == 3
    assert (await command(site.url, "cancel", "order", "--prefix", "c:7:")).returncode == 0
    assert [pending.key for pending in await Admin(mq).waiting("order")] == ["c:70:a"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["cancel", "order", "--prefix", ""], "would match every key"),
        (["cancel", "order", "--prefix", "c", "--key", "c"], "one of --key and --prefix"),
        (["cancel", "odrer", "--prefix", "c"], "topic 'odrer' is unknown"),
        (["dead", "drop", "--prefix", "", "--yes"], "would match every key"),
    ],
)
@pytest.mark.targets("sqlite")
async def test_a_slip_is_refused(site, mq, arguments, words):
    await mq.publish("order", 1, key="c", delay="1h")
    refused = await command(site.url, *arguments)
    assert refused.returncode == 2 and words in refused.stderr


@pytest.mark.targets("sqlite")
async def test_an_erasure_can_be_run_again(site, mq):
    async with Recorder(act=reject).worker.running(mq):
        for key in ["c:7:a", "c:70:a"]:
            await mq.publish("order", 1, key=key)
        await wait_for_dead(mq, 2)
    for words in ["Dropped 1 of group a", "No dead letter has a key that starts with 'c:7:'"]:
        drop = await command(site.url, "dead", "drop", "--prefix", "c:7:", "--yes")
        assert drop.returncode == 0 and words in drop.stdout
    assert [letter.key for letter in await Admin(mq).dead_letters()] == ["c:70:a"]
