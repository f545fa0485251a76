"""The task backend, in processes of its own: on Django 6 in a second venv, and on the backport."""

import asyncio
import os
import sqlite3
import sys
import time
from contextlib import closing
from functools import partial

import pytest

from tests.support import ROOT, eventually

PROJECT = ROOT / "tests/processes/integrations/django_project"
EXAMPLE = ROOT / "examples/django_trials"


@pytest.fixture
def django6():
    python = ROOT / ".venv-newest/bin/python"
    if not python.exists() and not os.environ.get("CI"):
        pytest.skip("needs Django 6: run `make newest`")
    return python


@pytest.fixture(params=["django6", "backport"])
def manage(request, start):
    python = request.getfixturevalue("django6") if request.param == "django6" else sys.executable
    return partial(start, PROJECT / "manage.py", python=python)


async def finish(process):
    assert await asyncio.to_thread(process.wait) == 0


@pytest.mark.targets("memory")
async def test_the_backend_under_djangos_test_runner(manage):
    await finish(manage("test", "shop"))


@pytest.mark.targets("sqlite")
async def test_the_command_runs_its_queues_on_time(site, manage):
    worker = manage("mqdelay_worker", "--queue", "mail")
    due = time.time() + 3
    program = f"""
from datetime import UTC, datetime
from shop.tasks import write_down
write_down.enqueue("another queue")
write_down.using(queue_name="mail", run_after=datetime.fromtimestamp({due}, UTC)).enqueue("mail")
"""
    await finish(manage("shell", "-c", program))
    [run] = await eventually(lambda: site.journal("ran"))
    assert run["at"] >= due
    worker.terminate()
    await finish(worker)
    assert [run["label"] for run in site.journal("ran")] == ["mail"]


@pytest.mark.targets("memory")
async def test_the_example_passes_its_own_tests(start, django6):
    await finish(start(EXAMPLE / "manage.py", "test", "trials", python=django6))


@pytest.mark.targets("rabbitmq-4.3")
async def test_the_example_ends_a_trial_through_the_outbox_and_a_broker(site, start, django6):
    manage = partial(start, EXAMPLE / "manage.py", python=django6)
    await finish(manage("migrate", "--run-syncdb"))
    program = "import datetime, trials.views; trials.views.start_trial('ada', datetime.timedelta(seconds=1))"
    await finish(manage("shell", "-c", program))
    manage("mqdelay_worker")
    site.process("relay", "--from", f"sqlite:///{site.folder}/trials.db")
    with closing(sqlite3.connect(site.folder / "trials.db")) as db:
        await eventually(lambda: db.execute("SELECT on_trial FROM trials_account").fetchall() == [(0,)])
