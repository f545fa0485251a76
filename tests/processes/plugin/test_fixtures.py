"""The pytest plugin, in runs of pytest of their own."""

import os
import subprocess
import sys
import textwrap
from contextlib import closing

import pytest
from testcontainers.core.docker_client import DockerClient

from harness.base import require_engine
from tests.support import ROOT, eventually, skip_without_engine


@pytest.fixture
def run_pytest(tmp_path):
    def run(source, *options):
        (tmp_path / "test_theirs.py").write_text(textwrap.dedent(source))
        command = [sys.executable, "-m", "pytest", "-q", *options]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout

    return run


def test_a_run_that_uses_no_fixture_imports_nothing_heavy(run_pytest):
    source = """
        import sys

        def test():
            assert "pytest_mqdelay.plugin" in sys.modules
            assert not {"mqdelay", "pydantic", "testcontainers", "docker"} & set(sys.modules)
    """
    assert "1 passed" in run_pytest(source, "--disable-plugin-autoload", "-p", "mqdelay")


def test_the_virtual_clients_run_the_workers_and_capture_the_apps_client(run_pytest):
    source = """
        import mqdelay, pytest

        apps_client = mqdelay.BlockingClient("sqlite:///unused.db")
        worker = mqdelay.Worker("a")
        worker.on("order")(lambda message: None)

        @pytest.fixture
        def mqdelay_workers():
            return [worker]

        def test_plain(mqdelay_virtual):
            apps_client.publish("order", 1, delay="1d")
            apps_client.publish("order", 2, delay="2d")
            assert [run.body for run in mqdelay_virtual.advance("1d")] == [1]

        @pytest.mark.asyncio
        async def test_async(mqdelay_virtual_async):
            await mqdelay.Client("sqlite:///unused.db").publish("order", 3, delay="1d")
            assert [run.body for run in await mqdelay_virtual_async.advance("9d")] == [3]
    """
    assert "2 passed" in run_pytest(source)


def test_a_missing_extra_is_named(run_pytest):
    source = """
        import sys
        sys.modules["testcontainers"] = None

        def test(mqdelay_redis_url): ...
    """
    assert "mqdelay[testing]" in run_pytest(source, "--tb=line")


@pytest.mark.targets("rabbitmq-4.3", "redis", "valkey", "postgres")
def test_each_test_gets_an_empty_server_on_loopback(run_pytest, target, image):
    source = """
        import asyncio, mqdelay, pytest

        @pytest.mark.asyncio
        @pytest.mark.parametrize("body", [1, 2])
        async def test(mqdelay_KIND, mqdelay_KIND_url, body):
            mqdelay_KIND.container.reload()
            bindings = [each for port in mqdelay_KIND.container.ports.values() for each in port or []]
            assert {each["HostIp"] for each in bindings} == {"127.0.0.1"}

            worker, seen = mqdelay.Worker("a"), asyncio.Queue()

            @worker.on("order", concurrency=1)
            async def handle(message):
                seen.put_nowait(message.body)

            async with mqdelay.Client(mqdelay_KIND_url, timeout="2m") as mq:
                async with worker.running(mq):
                    await mq.publish("order", body)
                    assert await seen.get() == body
                await mq.publish("order", "left behind")
    """
    kind = {"rabbitmq-4.3": "rabbitmq", "valkey": "redis"}.get(target.name, target.name)
    assert "2 passed" in run_pytest(source.replace("KIND", kind), "-o", f"mqdelay_{kind}_image={image}")


@pytest.mark.targets("redis")
async def test_a_killed_run_leaves_no_container(run_pytest, target, image, tmp_path):
    source = """
        import os, pathlib

        def test(mqdelay_redis):
            pathlib.Path("id").write_text(mqdelay_redis.container.id)
            os.kill(os.getpid(), 9)
    """
    run_pytest(source, "-o", f"mqdelay_redis_image={image}")
    this = {"id": (tmp_path / "id").read_text()}
    with closing(DockerClient().client) as engine:
        await eventually(lambda: not engine.api.containers(all=True, filters=this))


@pytest.fixture
def image(target):
    with skip_without_engine():
        require_engine()
    return target.new_server().provide_image()
