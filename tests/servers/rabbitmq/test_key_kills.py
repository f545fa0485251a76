"""The model of keys holds when readers and writers are killed at every step."""

from urllib.parse import quote

import pytest

from chaos import key_steps
from chaos.key_model import run_model
from harness import Postgres, Redis
from tests.targets import with_options

pytestmark = pytest.mark.targets("rabbitmq-4.3")


async def test_with_streams(site):
    await run_model([site.url], key_steps.STEPS)


@pytest.mark.parametrize("store", ["redis", "postgres"])
async def test_with_a_store(site, shared_server, store):
    keys = with_options(shared_server(store, Redis if store == "redis" else Postgres).url, namespace="kills")
    steps = [step for step in key_steps.STEPS if step not in key_steps.READING_A_STREAM]
    await run_model([with_options(site.url, keys=quote(keys))], steps)
