"""A cancel by prefix finds what an earlier release stored."""

import pytest

from tests.processes.upgrade.test_sql_tables import old_client


@pytest.mark.targets("sqlite", "postgres", "redis", "rabbitmq-4.3")
async def test_keys_of_an_earlier_release_are_cancelled(site, release):
    async with old_client(release, site.url) as publish:
        for key in ["c:7:a", "c:7:b", "c:70:a", "C:7:a"]:
            assert await publish(key) == "stored"
    mq = await site.client()
    await mq.cancel("order", prefix="c:7:")
    seen = await site.record()
    await seen.wait_for(2)
    assert sorted(await seen.up_to_now(mq)) == ["C:7:a", "c:70:a"]
