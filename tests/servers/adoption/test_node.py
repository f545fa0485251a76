"""A Node program on amqplib, through two bridges."""

import asyncio
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.servers.adoption.theirs import plain
from tests.support import eventually

pytestmark = pytest.mark.targets("rabbitmq-4.3")

BRIDGE = ["bridge", "--from", "orders.delay", "--to", "orders.due"]
ORDERS = 300


@pytest.fixture
def program(tmp_path):
    if not shutil.which("npm") and not os.environ.get("CI"):
        pytest.skip("needs Node (18 or later) and npm")
    folder = shutil.copytree(Path(__file__).parent / "node", tmp_path / "node")
    subprocess.run(["npm", "install", "--silent", "--ignore-scripts", "--no-audit"], cwd=folder, check=True)
    return folder / "orders.js"


async def test_it_delays_replaces_and_cancels_while_a_bridge_is_killed(program, site, theirs):
    await theirs.exchange("orders.due")
    leader = site.process(*BRIDGE)
    await theirs.wait_for_bridges(1, "orders.delay", "orders.due")
    site.process(*BRIDGE)
    await theirs.wait_for_bridges(2, "orders.delay", "orders.due")

    arguments = [program, plain(site.url), str(ORDERS)]
    node = await asyncio.create_subprocess_exec("node", *arguments, stdout=subprocess.PIPE)
    site.callback(lambda: node.returncode is None and node.kill())
    assert await node.stdout.readline() == b"halfway\n"
    leader.kill()
    output, _ = await node.communicate()

    wanted = {f"{n} {'extended' if n % 3 else 'first'} due" for n in range(ORDERS) if n % 3 != 1}
    assert (node.returncode, set(output.decode().splitlines())) == (0, wanted)

    async def the_unbound_are_kept():
        return await theirs.depth("mqdelay.kept.orders.due") >= ORDERS

    await eventually(the_unbound_are_kept)
