"""How a handler's error reaches the worker and the log."""

import traceback

import pytest

from mqdelay import Worker
from tests.support import wait_for_dead

pytestmark = pytest.mark.targets("memory")


class NoErrors(Exception):
    """False, like a library's empty collection of errors."""

    def __len__(self):
        return 0


def fail_plainly(message):
    raise ValueError(message.body)


async def fail(message):
    raise ValueError(message.body)


@pytest.mark.parametrize("handler", [fail, fail_plainly])
async def test_the_logged_traceback_starts_in_the_handler(site, mq, caplog, handler):
    worker = Worker("a")
    worker.on("order", retry=[])(handler)
    await site.run(worker)
    await mq.publish("order", 1)
    await wait_for_dead(mq, 1)
    [(_, _, trace)] = [record.exc_info for record in caplog.records if record.exc_info]
    assert [frame.name for frame in traceback.extract_tb(trace)] == [handler.__name__]


async def test_an_error_that_is_false_still_fails_a_plain_handler(site, mq):
    worker = Worker("a")

    @worker.on("order", retry=[])
    def handle(message):
        raise NoErrors

    await site.run(worker)
    await mq.publish("order", 1)
    [letter] = await wait_for_dead(mq, 1)
    assert "NoErrors" in letter.error
