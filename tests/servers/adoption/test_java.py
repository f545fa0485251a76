"""RabbitMQ's official Java client, which knows mqdelay only from docs/reference/formats.md."""

import asyncio
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import declare
from tests.targets import with_options

# In one lane, so that the program is compiled once.
pytestmark = [pytest.mark.targets("rabbitmq-4.3"), pytest.mark.xdist_group("java")]

SOURCE = Path(__file__).parent / "java"


@pytest.fixture(scope="module")
def classpath(tmp_path_factory):
    if not (shutil.which("mvn") and shutil.which("javac")) and not os.environ.get("CI"):
        pytest.skip("needs a JDK (17 or later) and Maven")
    folder = tmp_path_factory.mktemp("java")
    fetch = ["mvn", "-q", "-B", "dependency:build-classpath", f"-Dmdep.outputFile={folder / 'jars'}"]
    subprocess.run(fetch, cwd=SOURCE, check=True)
    jars = (folder / "jars").read_text()
    subprocess.run(["javac", "-cp", jars, "-d", folder, SOURCE / "Interop.java"], check=True)
    return f"{folder}{os.pathsep}{jars}"


@pytest.fixture
def java(classpath, site):
    async def run(*arguments):
        command = ["java", "-cp", classpath, "Interop", site.url, *map(str, arguments)]
        options = {"check": True, "stdout": subprocess.PIPE, "text": True, "timeout": 120}
        return (await asyncio.to_thread(subprocess.run, command, **options)).stdout.splitlines()

    return run


@pytest.mark.parametrize("queue", ["mqdelay.ready.a:order", "own"])
async def test_it_consumes_our_messages(site, mq, theirs, java, queue):
    if queue == "own":
        await theirs.queue(queue, await theirs.exchange())
        mq = await site.client(with_options(site.url, exchange="events"))
    else:
        await declare(mq)
    receipt = await mq.publish("order", {"name": "Zoë"}, delay="1500ms", headers={"tenant": "a"})
    due_ms, body = round(receipt.due_at.timestamp() * 1000), '{"name":"Zoë"}'.encode().hex()
    assert await java("consume", queue, 1) == [f"order|{receipt.id}|application/json|a|{due_ms}|due|{body}"]


async def test_it_publishes_straight_into_the_ladder(site, theirs, java, command):
    await command("setup", "--topic", "order")
    seen, tap = await site.record(), await theirs.listen("mqdelay.topics", "order")
    await java("ladder", "order", 0, 5, 1020, 1500, 30 * 60_000, 900 * 86_400_000)

    assert sorted(await seen.wait_for(4)) == [0, 5, 1020, 1500]
    assert {message.id for message in seen.messages} == {"java-0", "java-5", "java-1020", "java-1500"}
    await tap.wait_for(4)  # A worker would make up for an early arrival; this queue does not.
    assert all(tap.times[message.body] * 1000 >= message.headers["mqdelay-due"] for message in tap)
    await theirs.wait_for_depth("mqdelay.wait.30m", 1)
    await theirs.wait_for_depth("mqdelay.wait.900d", 1)


async def test_it_publishes_through_the_bridge(site, theirs, java):
    got = await theirs.listen(await theirs.exchange())
    site.process("bridge", "--from", "delayed", "--to", "events")
    await theirs.wait_for_bridges()
    await java("bridge", "delayed", 800)

    await got.wait_for(4)
    assert [message.headers["x-delay"] for message in got] == [-800] * 4
    assert all(arrived * 1000 >= int(due_ms) for due_ms, arrived in got.times.items())
