"""Dead letters, a worker with many topics, and the bridge."""

import io
import subprocess
import tarfile
import time
from collections.abc import Callable
from functools import partial

from benchmarks.import_workload import IMPORT_TABLE, plugin_import
from benchmarks.interface_workloads import SIZES, stored
from benchmarks.processes import ROOT, Process, RunFailed
from benchmarks.stage import Stage
from benchmarks.workloads import burst

LAST_RELEASE = "026c58f"
LETTERS, TOPICS, IDLE_WORKERS = 10_000, 250, 4
# Workers look for parked messages, and the broker updates its statistics, every 5 seconds.
IDLE_SECONDS, FLOOR_SECONDS = 10, 5
BRIDGE = "--from bench --to amq.fanout"


def replay(stage: Stage) -> dict:
    """Through `Admin` or the command, whose start is timed too. Any other contender only publishes."""
    if stage.contender.module != "mqdelay_admin":
        return stored(stage, LETTERS, in_flight=64)
    stage.start(workers=0)
    count = _make_dead_letters(stage, LETTERS)
    began = time.perf_counter()
    if stage.contender.name.endswith("command"):
        stage.spawn("command", "mqdelay dead replay bench bench").finish()
    else:
        _own(stage.producer, "replay")
    seconds = time.perf_counter() - began
    _expect_counts(stage, ready=count, dead=0)
    return {"publish_per_s": count / seconds}


def dead_letters(stage: Stage) -> dict:
    """List them all, replay them, let them fail again, and drop them."""
    stage.start(workers=0)
    figures = {}
    for size, factor in SIZES.items():
        count = _make_dead_letters(stage, LETTERS // 10 * factor)
        for action in ("list", "replay", "drop"):
            done, seconds, _ = _own(stage.producer, action)
            _expect(f"letters in the {action}", lambda done=done: done, count)
            figures[f"{size}_{action}_per_s"] = count / seconds
            if action == "replay":
                _fail(stage, count)
        _expect_counts(stage, ready=0, dead=0)
    return figures


def many_topics(stage: Stage) -> dict:
    """The first worker finds an empty virtual host. The floor is the broker's CPU once all have gone."""
    if is_release := stage.contender.name.endswith("released"):
        _unpack_release(stage)
    topics, starts = stage.scaled(TOPICS), []
    for _ in range(IDLE_WORKERS):
        stage.workers.append(worker := stage.new_producer())
        _expect("the release", lambda w=worker: _own(w, "where")[0].startswith(str(stage.folder)), is_release)
        starts.append(_own(worker, "start", topics=topics)[1])
    time.sleep(7)  # A worker's first two sweeps belong to its start.
    idle_percent = _server_percent(stage, IDLE_SECONDS)
    stage.producer = stage.workers[0]
    stage.publish_and_wait(stage.numbers(topics), "after", delay_ms=0)
    for worker in stage.workers:
        worker.kill()
    time.sleep(2)
    return {
        "first_start_s": starts[0],
        "start_s": sorted(starts[1:])[1],
        "idle_percent": idle_percent,
        "floor_percent": _server_percent(stage, FLOOR_SECONDS),
    }


def bridge(stage: Stage, keyed: bool = False) -> dict:
    """A bridge starts on a backlog of messages with a delay of an hour."""
    stage.spawn("setup", f"mqdelay setup {BRIDGE}").finish()
    stage.producer, figures = stage.new_producer(), {}
    for size, factor in SIZES.items():
        numbers = stage.numbers(stage.scaled(2000 * factor))
        stage.publish(numbers, "at", due_ms=0, keyed=keyed)
        _own(stage.producer, "until_backlog_is", count=len(numbers))
        stage.workers = [process := stage.spawn("worker", f"mqdelay bridge {BRIDGE}")]
        process.wait_for_log("now reads from")
        before = stage.cpu_seconds()
        _, seconds, _ = _own(stage.producer, "until_backlog_is", count=0)
        figures[f"{size}_per_s"] = len(numbers) / seconds
        for role, cpu in stage.cpu_seconds().items():
            figures[f"{size}_{role}_us"] = (cpu - before[role]) / len(numbers) * 1e6
        _expect("messages in the rungs", lambda: _own(stage.producer, "waiting")[0], numbers.stop)
        process.kill()
    return figures


def _make_dead_letters(stage: Stage, count: int) -> int:
    numbers = stage.numbers(stage.scaled(count))
    stage.publish(numbers, "after", delay_ms=0)
    _fail(stage, len(numbers))
    return len(numbers)


def _fail(stage: Stage, count: int) -> None:
    failed, _, _ = _own(stage.producer, "fail", count=count)
    _expect("different messages that failed", lambda: failed, count)
    _expect_counts(stage, ready=0, dead=count)


def _unpack_release(stage: Stage) -> None:
    """`python -m` looks in its working folder first."""
    archive = subprocess.run(["git", "archive", LAST_RELEASE, "mqdelay"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise RunFailed(f"the last release is taken from a clone's history: {archive.stderr.decode()}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(stage.folder, filter="data")


def _server_percent(stage: Stage, seconds: float) -> float:
    before = stage.server_cpu()
    time.sleep(seconds)
    return (stage.server_cpu() - before) / seconds * 100


def _own(producer: Process, name: str, **arguments) -> tuple:
    return producer.ask("own", name=name, **arguments)


def _expect_counts(stage: Stage, ready: int, dead: int) -> None:
    _expect("ready and dead messages", lambda: _own(stage.producer, "counts")[0], [ready, dead])


def _expect(what: str, look: Callable[[], object], expected: object) -> None:
    for _ in range(30):  # The last acks may be on their way.
        if (found := look()) == expected:
            return
        time.sleep(0.1)
    raise RunFailed(f"{what}: {found}, not {expected}")


OPERATION_WORKLOADS = {
    "replay": replay,
    "dead-letters": dead_letters,
    "many-topics": many_topics,
    "bridge": bridge,
    "bridge-keyed": partial(bridge, keyed=True),
    "plugin-import": plugin_import,
    "rocketmq-burst": partial(burst, count=4000),
    "rocketmq-burst-x10": partial(burst, count=40_000),
}

_TENFOLD = "With ten times as many"
OPERATION_TABLES = {
    "replay": ({"replay": ""}, {"publish_per_s": "Messages/s"}),
    "dead-letters": (
        {"dead-letters": ""},
        {
            f"{size}_{action}_per_s": f"{action.capitalize()}, a second" if size == "small" else _TENFOLD
            for action in ("list", "replay", "drop")
            for size in SIZES
        },
    ),
    "many-topics": (
        {"many-topics": ""},
        {
            "first_start_s": "First start, s",
            "start_s": "Later start, s",
            "idle_percent": "Broker with idle workers, %",
            "floor_percent": "With none, %",
        },
    ),
    "bridge": (
        {"bridge": "Without keys", "bridge-keyed": "With keys"},
        {
            f"{size}_{figure}": title if size == "small" else _TENFOLD
            for figure, title in (
                ("per_s", "Messages/s"),
                ("worker_us", "Bridge, µs"),
                ("server_us", "Server, µs"),
            )
            for size in SIZES
        },
    ),
    "plugin-import": IMPORT_TABLE,
    "rocketmq": (
        {"rocketmq-burst": ""},
        {
            "publish_per_s": "Publishes/s",
            "drain_s": "Drain, s",
            "publisher_us": "Publisher, µs",
            "worker_us": "Worker, µs",
            "server_us": "Server, µs",
        },
    ),
}
