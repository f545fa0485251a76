"""The package as users get it: its wheel, its types and what importing it costs them."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support import ROOT


def python(*arguments, cwd=ROOT):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)


def test_the_wheel_holds_every_file_of_the_package_and_nothing_else(tmp_path):
    built = python("-m", "build", "--wheel", "--no-isolation", "--outdir", str(tmp_path))
    assert built.returncode == 0, built.stderr
    [wheel] = tmp_path.glob("*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    paths = [*(ROOT / "mqdelay").rglob("*"), *(ROOT / "pytest_mqdelay").rglob("*")]
    files = (path for path in paths if path.is_file() and path.suffix != ".pyc")
    assert packed == {str(path.relative_to(ROOT)) for path in files}
    assert "mqdelay/py.typed" in packed


def test_importing_it_loads_no_driver():
    result = python("-c", "import sys, mqdelay.cli; mqdelay.Client('memory://'); print(*sys.modules)")
    loaded = set(result.stdout.split())
    assert "mqdelay.backends.memory" in loaded
    assert not loaded & {
        "pika",
        "aio_pika",
        "redis",
        "psycopg",
        "hpack",
        "rich",
        "prometheus_client",
        "pydantic",
    }


def test_the_outbox_and_the_virtual_client_load_no_framework():
    result = python("-c", "import sys, mqdelay.cli, mqdelay.outbox, mqdelay.testing; print(*sys.modules)")
    loaded = set(result.stdout.split())
    assert "mqdelay.outbox" in loaded
    frameworks = "sqlalchemy django asyncpg psycopg psycopg2 fastapi celery dramatiq pytest testcontainers"
    assert not loaded & set(frameworks.split())


def test_a_relay_names_its_missing_extra():
    program = "from mqdelay.outbox import Relay; Relay('postgresql+asyncpg://h/d')"
    result = python("-c", f"import sys; sys.modules['psycopg'] = None; {program}")
    assert "mqdelay[postgres]" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("driver", "url", "extra"),
    [
        ("redis", "redis://h", "redis"),
        ("psycopg", "postgresql://h/d", "postgres"),
        ("hpack", "rocketmq://h", "rocketmq"),
    ],
)
def test_a_missing_extra_is_named(driver, url, extra):
    result = python("-c", f"import sys, mqdelay; sys.modules[{driver!r}] = None; mqdelay.Client({url!r})")
    assert f"mqdelay[{extra}]" in result.stderr.splitlines()[-1]


TYPED_PROGRAM = """\
from typing import Any, assert_type
from mqdelay import BlockingClient, Client, Message, Outgoing, Receipt, Topic, Worker
from mqdelay.outbox import AsyncOutbox, Outbox
from mqdelay.testing import VirtualClient

COUNT, NAME = Topic("count", int), Topic("name", str)
worker = Worker("a")

@worker.on(COUNT)
async def right(message: Message[int]) -> None:
    assert_type(message.body, int)
    assert_type(await message.client.publish(COUNT, 1, delay="1s"), Receipt)

@worker.on("untyped")
def untyped(message: Message[dict[str, int]]) -> None:
    message.client.blocking.publish("untyped", [1])

@worker.on(COUNT)  # wrong
async def mismatched(message: Message[str]) -> None:
    await Client().publish(COUNT, "one")  # wrong
    await Client().publish(COUNT, 1, delay=30)  # wrong

async def batches(mq: Client, outbox: AsyncOutbox) -> None:
    one = Outgoing(COUNT, 1)
    kept: list[Outgoing[int]] = [one, Outgoing(COUNT, 2)]
    mixed = [one, Outgoing(NAME, "a")]
    await mq.publish_many(kept)
    await mq.publish_many(mixed)
    await mq.publish_many([one, Outgoing(NAME, "a"), Outgoing("untyped", [1])])
    await mq.publish_many(Outgoing(COUNT, n) for n in range(3))
    Outgoing(COUNT, "one")  # wrong
    await mq.publish_many([Outgoing(COUNT, "one")])  # wrong
    await mq.publish_many([one, Outgoing(NAME, 1)])  # wrong
    await mq.publish_many(Outgoing(COUNT, name) for name in "ab")  # wrong
    await outbox.publish_many([Outgoing(COUNT, "one")])  # wrong
    await outbox.publish(COUNT, "one")  # wrong
    loose: list[Outgoing[Any]] = [Outgoing(COUNT, "one")]  # wrong
    await mq.publish_many(loose)

def service(mq: BlockingClient, outbox: Outbox) -> None:
    mq.publish_many([Outgoing(COUNT, "one")])  # wrong
    outbox.publish_many([Outgoing(COUNT, "one")])  # wrong

async def test_service(outbox: Outbox) -> None:
    with VirtualClient(worker, capture=True) as plain:
        service(plain, outbox)
    async with VirtualClient(worker) as mq:
        await batches(mq, AsyncOutbox(object()))
        service(mq, outbox)  # wrong
"""


@pytest.mark.parametrize("checker", [["mypy", "--strict"], ["pyright", "--pythonpath", sys.executable]])
def test_a_type_checker_flags_the_wrong_lines_and_no_others(checker, tmp_path, monkeypatch):
    if "pyright" in checker and not shutil.which("node") and not os.environ.get("CI"):
        pytest.skip("pyright needs Node.js")
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")  # Or it looks online for a newer release.
    (tmp_path / "program.py").write_text(TYPED_PROGRAM)
    report = python("-m", *checker, str(tmp_path / "program.py")).stdout
    flagged = {int(line) for line in re.findall(r"program\.py:(\d+).* error:", report)}
    wrong = {n for n, line in enumerate(TYPED_PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert flagged == wrong, report
