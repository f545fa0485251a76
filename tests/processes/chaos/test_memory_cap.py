"""Too much input, or input too fast, in a process that would die of keeping it."""

import asyncio
import sys
from asyncio.subprocess import PIPE
from contextlib import suppress

import pytest

from harness import Proxy
from tests.support import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the cap needs Linux")


async def start(site, trial, url):
    command = [sys.executable, "-m", "tests.processes.chaos.capped", trial, url]
    process = await asyncio.create_subprocess_exec(*command, cwd=ROOT, stdin=PIPE, stdout=PIPE)

    async def stop():
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()

    site.push_async_callback(stop)
    return process


async def output_of(process):
    output, _ = await process.communicate(b"\n")
    assert process.returncode == 0
    return output.decode().strip()


@pytest.mark.targets("rabbitmq-4.3")
async def test_oversized_and_deeply_nested_arguments_are_refused_without_a_server(site):
    proxy = site.enter_context(Proxy(site.url))
    proxy.refuse()
    assert await output_of(await start(site, "refuse", proxy.url)) == ""


@pytest.mark.targets("rabbitmq-4.3")
async def test_deeply_nested_bodies_go_to_dead_letters(site):
    assert await output_of(await start(site, "receive", site.url)) == "3"


@pytest.mark.targets("rabbitmq-4.3", "redis", "postgres", "rocketmq")
async def test_a_producer_that_outruns_its_server_is_held_back_rather_than_buffered(site):
    proxy = site.enter_context(Proxy(site.url))
    producer = await start(site, "flood", proxy.url)
    assert await producer.stdout.readline() == b"connected\n"
    proxy.stall()
    assert await output_of(producer) == "0"
