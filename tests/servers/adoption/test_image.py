"""docker/Dockerfile, built with no registry and run as the compose file's bridge."""

import asyncio
import json
import secrets
import shutil
import subprocess
import sys
import tomllib

import httpx
import pytest

from pytest_mqdelay.servers._base import free_port
from tests.servers.adoption.theirs import vhost
from tests.support import ROOT, eventually

pytestmark = [pytest.mark.targets("rabbitmq-4.3"), pytest.mark.timeout(600)]


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


@pytest.fixture
def image(tmp_path):
    run(ROOT / "docker" / "build-images", "python")
    for name in ("mqdelay", "pytest_mqdelay", "docker"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("pyproject.toml", "README.md", ".dockerignore"):
        shutil.copy(ROOT / name, tmp_path)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = ["hatchling", *project["dependencies"], *project["optional-dependencies"]["prometheus"]]
    for_the_base = ["--only-binary=:all:", "--python-version=3.11"]
    run(sys.executable, "-m", "pip", "download", "-q", *for_the_base, "-d", tmp_path / "wheels", *wanted)

    name = f"mqdelay-test:command-{secrets.token_hex(4)}"
    options = ["--network=none", "--build-arg=BASE=mqdelay-test:python", "--build-arg=PIP_NO_INDEX=1"]
    run("docker", "build", "-q", *options, "-f", tmp_path / "docker" / "Dockerfile", "-t", name, tmp_path)
    yield name
    run("docker", "rmi", name)


async def test_the_image_runs_a_bridge_without_root(image, site, server, theirs):
    [line] = [
        one for one in (ROOT / "docker/compose.yaml").read_text().splitlines() if "command: bridge" in one
    ]
    got, port = await theirs.listen("amq.topic"), free_port()
    address = run(
        "docker",
        "inspect",
        "-f",
        "{{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}",
        server.container.id,
    )
    url = f"MQDELAY_URL=amqp://guest:guest@{address}/{vhost(site.url)}"
    container = run(
        "docker",
        "run",
        "-d",
        "--read-only",
        "-e",
        url,
        "-p",
        f"127.0.0.1:{port}:9100",
        image,
        *line.split()[1:],
    )
    try:
        await theirs.wait_for_bridges(target="amq.topic")
        await theirs.publish("delayed", b"1", delay=100, headers={"x-delay-key": 7})
        assert await got.wait_for(1) == [b"1"]
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http:
            assert http.get("/health").status_code == 200
            await eventually(lambda: '"delivered",exchange="amq.topic"} 1.0' in http.get("/metrics").text)
        assert run("docker", "exec", container, "id", "-u") != "0"
        await asyncio.to_thread(run, "docker", "stop", container)
        assert run("docker", "wait", container) == "0"
        log = subprocess.run(["docker", "logs", container], check=True, capture_output=True, text=True).stderr
        assert any("Bridging" in str(json.loads(entry)) for entry in log.splitlines())
    finally:
        run("docker", "rm", "-f", container)
