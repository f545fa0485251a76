"""The blocking client in a Django site under real gunicorn and gevent."""

import asyncio
import os
import socket
import subprocess
import sys

import httpx
import pytest

from tests.support import ROOT, declare


@pytest.fixture
async def web(site, options):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "gunicorn", "-k", "gevent", "--no-control-socket", *options]
        command += ["--bind", f"fd://{listener.fileno()}", "tests.apps.green"]
        environment = os.environ | {"MQDELAY_URL": site.url}
        with subprocess.Popen(command, cwd=ROOT, env=environment, pass_fds=[listener.fileno()]) as gunicorn:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            try:
                async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as client:
                    yield client
            finally:
                gunicorn.terminate()
    assert gunicorn.returncode == 0


async def publish_at_once(web, count):
    answers = await asyncio.gather(*(web.get(f"/publish/{n}") for n in range(count)))
    assert [answer.json() for answer in answers] == [{"query": 1}] * count


@pytest.mark.targets("sqlite", "postgres", "redis", "rabbitmq-4.3", "rocketmq")
@pytest.mark.parametrize("options", [[]], ids=["plain"])
async def test_greenlets_publish_and_django_still_queries(site, web):
    seen = await site.record()
    await publish_at_once(web, 20)
    assert sorted(await seen.wait_for(20)) == list(range(20))


@pytest.mark.targets("sqlite")
@pytest.mark.parametrize(
    "options", [[], ["--config", "python:tests.apps.green_client"]], ids=["plain", "preload"]
)
async def test_other_greenlets_clients_and_forks_work_beside_it(site, mq, web):
    await declare(mq)
    await publish_at_once(web, 20)
    assert (await web.get("/second_client")).json() == {"letters": [[]] * 3, "leaks": False}
    assert (await web.get("/meanwhile")).json() == {"ran": [1]}
    assert (await web.get("/fork")).json() == {"status": 0}
    assert (await web.get("/virtual")).json() == {"outcomes": ["done"]}
    assert sorted(await (await site.record()).wait_for(22)) == list(range(-2, 20))


@pytest.mark.targets("sqlite")
async def test_a_process_that_exits_during_a_call_does_not_crash(site):
    seen, command = await site.record(), [sys.executable, ROOT / "tests/apps/green_exit.py", site.url]
    for _ in range(5):  # The crash needs the client's thread to wake just as Python ends.
        ended = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
        assert (ended.returncode, ended.stderr) == (0, "")
    assert await seen.wait_for(5) == ["last"] * 5
