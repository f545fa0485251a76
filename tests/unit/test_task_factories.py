"""A worker on an application's loop, whose tasks may be eager."""

import asyncio
import sys

import anyio
import pytest

from mqdelay import Outgoing
from tests.support import wait_for_dead

pytestmark = pytest.mark.targets("memory", "sqlite")


def own_factory(loop, work, **options):
    return asyncio.Task(work, loop=loop, **options)


FACTORIES = {"none": None, "own": own_factory}
if sys.version_info >= (3, 12):
    FACTORIES["eager"] = asyncio.eager_task_factory


@pytest.fixture(params=FACTORIES)
async def factory(request):
    asyncio.get_running_loop().set_task_factory(FACTORIES[request.param])
    return FACTORIES[request.param]


async def use_anyio(message=None):
    async with anyio.create_task_group() as group:
        group.start_soon(anyio.sleep, 0)
        group.start_soon(anyio.sleep, 0.001)


async def test_a_handler_that_never_suspends_gets_every_message(factory, site, mq):
    seen = await site.record()
    await mq.publish_many(Outgoing("order", n) for n in range(3000))
    assert sorted(await seen.wait_for(3000)) == list(range(3000))


async def test_the_application_and_its_handlers_keep_their_factory(factory, site, mq):
    seen = await site.record(act=use_anyio, retry=["0s"])
    assert asyncio.get_running_loop().get_task_factory() is factory
    await use_anyio()
    await mq.publish("order", 1)
    await seen.wait_for(1)
    assert await seen.up_to_now(mq, "0s") == [1]


async def test_an_exit_in_a_handlers_task_is_contained(factory, site, mq):
    async def leave():
        await asyncio.sleep(0)
        sys.exit(3)

    await site.record(act=lambda message: asyncio.create_task(leave()), retry=[])
    await mq.publish("order", 1)
    [letter] = await wait_for_dead(mq, 1)
    assert "sys.exit(3)" in letter.error
