"""A client in a process that is ending, and in a test that has stopped the clock."""

import asyncio
import os
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import freezegun
import pytest
import time_machine

from harness.base import free_port
from mqdelay import BlockingClient, Client, NotSent
from tests.support import ROOT

pytestmark = pytest.mark.targets("sqlite", "postgres", "redis", "rabbitmq-4.3", "rocketmq")

FROZEN = datetime(2040, 1, 1, tzinfo=UTC)
HOUR = timedelta(hours=1)
FREEZERS = {
    "freezegun": lambda: freezegun.freeze_time(FROZEN),
    "time-machine": lambda: time_machine.travel(FROZEN, tick=False),
}
# Other interpreters to try, since each version has its own rules for threads at exit.
PYTHONS = [sys.executable, *os.environ.get("MQDELAY_TEST_PYTHONS", "").split()]


@pytest.mark.parametrize("python", PYTHONS, ids=range(len(PYTHONS)))
async def test_a_first_publish_as_the_process_ends_is_stored(site, python):
    moments = ["after the main thread", "at exit", "connected before", "made at exit"]
    seen = await site.record()
    url = site.url.replace("127.0.0.1", "localhost")  # Looking a name up needs a thread.

    def run(when):
        command = [python, ROOT / "tests/apps/last_words.py", url, when]
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60).stderr

    errors = "".join(await asyncio.gather(*(asyncio.to_thread(run, when) for when in moments)))
    assert "Traceback" not in errors, errors
    assert sorted(await seen.wait_for(len(moments))) == moments


@pytest.mark.parametrize("freezer", FREEZERS)
def test_a_blocking_client_uses_the_frozen_time(target, server, tmp_path, freezer):
    with target.fresh_url(server, tmp_path, ["order"], ["a"]) as url, BlockingClient(url) as mq:
        with FREEZERS[freezer]():
            assert mq.publish("order", 1, key="7", delay="1h").due_at == FROZEN + HOUR
            assert mq.reschedule("order", key="7", at=FROZEN + 2 * HOUR).due_at == FROZEN + 2 * HOUR
            mq.cancel("order", key="7")
        assert mq.publish("order", 1, delay="1h").due_at < datetime.now(UTC) + 2 * HOUR


@pytest.mark.parametrize("freezer", FREEZERS)
async def test_a_client_uses_the_frozen_time(site, freezer):
    with FREEZERS[freezer]():
        async with Client(site.url) as mq:
            await asyncio.gather(*(mq.publish("order", 1, key=n, delay="1h") for n in range(5)))
            assert (await mq.publish("order", 1, key=7, delay="1h")).due_at == FROZEN + HOUR
            await mq.cancel("order", key=7)


def test_a_timeout_ends_although_the_time_is_frozen():
    mq = BlockingClient(f"redis://127.0.0.1:{free_port()}", timeout="200ms")
    with mq, freezegun.freeze_time(FROZEN), pytest.raises(NotSent):
        mq.publish("order", 1)
