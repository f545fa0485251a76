"""`mqdelay run` with `--processes`, `--reload` and `--log-format json`."""

import asyncio
import json
import os
import re
import signal
from datetime import datetime
from pathlib import Path

import httpx
import pytest

from mqdelay import Outgoing
from mqdelay._runner.reloading import SourceWatcher
from tests.processes.service.daemon import AS_PID_1, Daemon, children_of
from tests.support import eventually

pytestmark = pytest.mark.targets("sqlite")

OLDEST = 'mqdelay_oldest_attempt_seconds{group="a",topic="order"}'
APP = """
    import asyncio, os, pathlib, subprocess, time, mqdelay
    worker = mqdelay.Worker("a")
    assert not pathlib.Path("broken").exists(), "cannot import"

    @worker.on("order", concurrency=1)
    async def handle(message):
        print("started", message.body, "in", os.getpid())
        while message.body == "hold" and not pathlib.Path("go").exists():
            await asyncio.sleep(0.02)
        if message.body == "block":
            time.sleep(600)
        if message.body == "spawn":
            subprocess.Popen(["sh", "-c", "until [ -e go ]; do sleep 0.05; done"])
            print("spawned")
        print("finished", message.body, "v1")
"""


class Runner(Daemon):
    def __init__(self, site, *options, prefix=(), app=APP):
        super().__init__(site, ["run", "app:worker", "--listen", "0", *options], prefix, app=app)

    @property
    def children(self):
        return children_of(self.process.pid)

    async def get(self, path):
        port = (await eventually(lambda: re.search(r"port (\d+)", self.output)))[1]
        async with httpx.AsyncClient(trust_env=False, verify=False) as web:
            return await web.get(f"http://127.0.0.1:{port}{path}")

    async def health_becomes(self, status):
        async def check():
            return (await self.get("/health")).status_code == status

        await eventually(check)

    async def metric_becomes(self, series, value):
        async def check():
            return f"\n{series} {value:.1f}\n" in (await self.get("/metrics")).text

        await eventually(check)


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except OSError:
        return True


async def test_a_dead_child_is_replaced_and_its_counts_are_kept(site, mq, temporary):
    done = 'mqdelay_runs_total{group="a",outcome="done",topic="order"}'
    running = 'mqdelay_running{group="a",topic="order"}'
    runner = Runner(site, "--processes", "2")
    await runner.health_becomes(200)
    for body in (1, 2, 3):
        await mq.publish("order", body)
    await runner.metric_becomes(done, 3)
    for key in "ab":
        await mq.publish("order", "hold", key=key)
    await runner.metric_becomes(running, 2)

    killed = runner.children
    for pid in killed:
        os.kill(pid, signal.SIGKILL)
    await runner.says("was ended by signal 9", 2)
    await runner.metric_becomes(done, 3)
    (site.folder / "go").touch()
    await runner.metric_becomes(done, 5)
    await runner.metric_becomes('mqdelay_run_duration_seconds_count{group="a",topic="order"}', 5)
    await runner.metric_becomes(running, 0)
    await runner.health_becomes(200)
    assert {int(file.stem.rpartition("_")[2]) for file in temporary.glob("*/*")} == set(runner.children)

    runner.process.terminate()
    assert await runner.exit_status() == 0
    assert not list(temporary.iterdir())


@pytest.mark.parametrize(
    ("send", "number"), [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT), (os.killpg, signal.SIGHUP)]
)
async def test_one_signal_drains_every_child(site, mq, send, number):
    runner = Runner(site, "--processes", "2", prefix=["env", "--default-signal=HUP"])
    await runner.health_becomes(200)
    for _ in range(2):
        await mq.publish("order", "hold")
    await runner.says("started hold", 2)
    send(runner.process.pid, number)
    await runner.says("is stopping", 2)
    for pid in runner.children:  # As systemd does, after the supervisor has.
        os.kill(pid, signal.SIGTERM)
    (site.folder / "go").touch()
    assert await runner.exit_status() == 0
    assert runner.output.count("finished hold") == 2 and "ERROR" not in runner.output


async def test_pid_1_reaps_orphans_and_ends_on_a_second_signal(site, mq, pid_namespaces, temporary):
    runner = Runner(site, "--processes", "1", prefix=AS_PID_1)
    await mq.publish("order", "spawn")
    await runner.says("spawned")
    [supervisor] = runner.children
    [child] = children_of(supervisor)
    [orphan] = children_of(child)
    os.kill(child, signal.SIGKILL)
    await runner.says("starting another")
    (site.folder / "go").touch()
    await eventually(lambda: not Path(f"/proc/{orphan}").exists())

    (site.folder / "go").unlink()
    await mq.publish("order", "hold")
    await runner.says("started hold")
    runner.signal_pid_1(signal.SIGTERM)
    await runner.says("is stopping")
    runner.signal_pid_1(signal.SIGTERM)
    assert await runner.exit_status() == 128 + signal.SIGTERM
    assert not list(temporary.iterdir())


async def test_a_blocked_child_fails_the_health_check_and_cannot_hold_up_the_exit(site, mq):
    runner = Runner(site, "--processes", "2", "--grace", "0s", "--timeout", "1s")
    await runner.health_becomes(200)
    await mq.publish("order", "block")
    await runner.health_becomes(503)
    children = runner.children
    runner.process.terminate()
    assert await runner.exit_status() == 1
    assert all(map(has_ended, children))


async def test_only_one_child_counts_and_the_gauges_cover_them_all(site, mq):
    counting = """
    from mqdelay.backends.leases.admin import StoreAdmin
    stats = StoreAdmin.stats
    StoreAdmin.stats = lambda *args, **options: print("counting") or stats(*args, **options)
    """
    await mq.publish("order", 1, delay="1h")
    runner = Runner(site, "--processes", "2", app=APP + counting)
    await runner.health_becomes(200)
    await runner.metric_becomes('mqdelay_waiting{topic="order"}', 1)
    await runner.metric_becomes(OLDEST, 0)
    await asyncio.gather(*(runner.get("/metrics") for _ in range(5)))
    assert runner.output.count("counting") == 1

    await mq.publish("order", "block")
    await runner.metric_becomes("mqdelay_healthy", 0)
    [oldest] = re.findall(rf"\n{OLDEST} (.*)", (await runner.get("/metrics")).text)
    assert float(oldest) > 1
    assert (await runner.get("/live")).status_code == 200


STUCK_ONCE = """
    import os, time, mqdelay
    worker = mqdelay.Worker("a")
    is_first = not os.path.exists("started")
    open("started", "w").close()

    @worker.on("order", {options})
    {kind} handle(message):
        time.sleep(600 if is_first else 0)
        os.write(1, b"finished %d; " % message.body)  # Threads that print mix their words.
"""


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("async def", "", "its event loop has been blocked"),
        ("def", "timeout='200ms', retry=['1ms'] * 9", "used up a handler's threads"),
    ],
    ids=["loop", "threads"],
)
async def test_a_stuck_child_is_replaced(site, mq, monkeypatch, kind, options, cause):
    await mq.publish_many(Outgoing("order", n) for n in range(32 if options else 1))
    impatient = "import mqdelay.monitoring._http as http; http.BLOCKED_SECONDS = 1"
    (site.folder / "sitecustomize.py").write_text("" if options else impatient)
    monkeypatch.syspath_prepend(site.folder)
    arguments = ["--processes", "1", "--grace", "0s", "--timeout", "1s"]
    runner = Runner(site, *arguments, app=STUCK_ONCE.format(kind=kind, options=options))
    await runner.says(cause)
    await eventually(lambda: len(set(re.findall(r"finished (\d+)", runner.output))) == (32 if options else 1))
    assert runner.output.count("Replacing") == 1


async def test_children_drain_and_tidy_up_if_the_supervisor_is_killed(site, mq, temporary):
    runner = Runner(site, "--processes", "2")
    await runner.health_becomes(200)
    await mq.publish("order", "hold")
    await runner.says("started hold")
    children = runner.children
    runner.process.kill()
    await runner.says("is stopping", 2)
    (site.folder / "go").touch()
    await eventually(lambda: all(map(has_ended, children)))
    assert "finished hold" in runner.output
    assert not list(temporary.iterdir())


async def test_a_folder_left_by_a_killed_group_goes_at_the_next_start(site, temporary):
    runner = Runner(site, "--processes", "1")
    await runner.says("Started process")
    [left], [child] = temporary.iterdir(), runner.children
    os.killpg(runner.process.pid, signal.SIGKILL)
    await runner.exit_status()
    await eventually(lambda: has_ended(child))
    await Runner(site, "--processes", "1").says("Started process")
    assert not left.exists()


FAILING_LIFESPAN = """
    import contextlib, mqdelay

    @contextlib.asynccontextmanager
    async def database():
        raise OSError("no database")
        yield

    worker = mqdelay.Worker("a", lifespan=database())
    worker.on("order")(print)
"""


@pytest.mark.parametrize(
    ("app", "status", "cause"), [("other = 1", 2, "is not a Worker"), (FAILING_LIFESPAN, 1, "no database")]
)
async def test_an_app_that_cannot_start_ends_the_command(site, app, status, cause):
    runner = Runner(site, "--processes", "2", app=app)
    assert await runner.exit_status() == status
    assert cause in runner.output and "starting another" not in runner.output


async def test_it_gives_up_only_when_no_child_works(site):
    runner = Runner(site, "--processes", "2")
    await runner.health_becomes(200)
    (site.folder / "broken").touch()
    first, second = runner.children
    os.kill(first, signal.SIGKILL)
    await runner.says("exited with status 1; starting another", 5)
    await runner.health_becomes(503)
    assert not has_ended(second)
    os.kill(second, signal.SIGKILL)
    assert await runner.exit_status() == 1
    assert "giving up" in runner.output


async def test_reload_runs_the_new_code_and_outlives_a_syntax_error(site, mq):
    runner = Runner(site, "--reload")
    await runner.health_becomes(200)
    source = (app := site.folder / "app.py").read_text()
    app.write_text("def (")
    await runner.says("waiting for a file to change")
    app.write_text(source.replace("v1", "version 2"))
    await mq.publish("order", 1)
    await runner.says("finished 1 version 2")
    runner.process.send_signal(signal.SIGINT)
    assert await runner.exit_status() == 0
    assert runner.output.count("Reloading, since 'app.py'") == 2


async def test_reload_follows_links_but_not_in_circles_or_upwards(tmp_path):
    for folder in ("app", "shared/one", "shared/two"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "rules.py").touch()
        os.utime(tmp_path / folder / "rules.py", (0, 0))
    (package := tmp_path / "app/shop").symlink_to("../shared/one")
    (package / "again").symlink_to(".")
    (tmp_path / "app/above").symlink_to("..")
    watcher = SourceWatcher(tmp_path / "app")

    (tmp_path / "aside.py").touch()
    package.unlink()
    package.symlink_to("../shared/two")
    assert await asyncio.wait_for(watcher.next_change(), 30) == "shop/rules.py"
    (tmp_path / "shared/two/rules.py").write_text("changed = True")
    assert await asyncio.wait_for(watcher.next_change(), 30) == "shop/rules.py"


LOGGING_APP = """
    import logging, warnings, mqdelay
    {setup}
    logging.getLogger("shop").warning("importing")
    worker = mqdelay.Worker("a")

    @worker.on("order", retry=[])
    def handle(message):
        warnings.warn("old")
        logging.getLogger("shop").info("é\\n%s", 1, extra={{"n": 7, "odd": {{(1,): float("nan")}}}})
        raise OSError("no disk")
"""


@pytest.mark.parametrize(
    ("options", "setup"), [(["--processes", "1"], ""), ([], "logging.basicConfig(level='INFO')")]
)
async def test_json_logs(site, mq, options, setup):
    runner = Runner(site, "--log-format", "json", *options, app=LOGGING_APP.format(setup=setup))
    receipt = await mq.publish("order", 1)
    await runner.says("no disk")
    runner.process.terminate()
    assert await runner.exit_status() == 0
    # What an application logs through its own handler, while it is being imported, has its own format.
    lines = runner.output.splitlines()[bool(setup) :]
    records = [json.loads(line) for line in lines]
    assert all(datetime.fromisoformat(record["time"]).tzinfo for record in records)
    [own] = [record for record in records if record["message"] == "é\n1"]
    assert (own["logger"], own["level"], own["n"], own["odd"]) == ("shop", "INFO", 7, "{(1,): nan}")
    [failure] = [record for record in records if "OSError: no disk" in record.get("exception", "")]
    fields = {name: failure[name] for name in ("group", "topic", "message_id", "attempt")}
    assert fields == {"group": "a", "topic": "order", "message_id": receipt.id, "attempt": 1}


async def test_the_error_that_ends_the_command_is_json_too(site):
    runner = Runner(site, "--log-format", "json", app="1 / 0")
    assert await runner.exit_status() == 1
    assert "ZeroDivisionError" in json.loads(runner.output)["exception"]


async def test_a_thread_of_the_app_cannot_keep_a_failed_child_alive(site):
    app = """
        import threading
        threading.Thread(target=threading.Event().wait).start()
        raise OSError("the database is down")
    """
    runner = Runner(site, "--processes", "1", "--grace", "0s", "--timeout", "1s", app=app)
    assert await runner.exit_status() == 1
    assert "the database is down" in runner.output and "giving up" in runner.output
