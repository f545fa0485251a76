"""One run of one contender: its processes, its journal, and the checks on what it delivered."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.rig.journal import Journal, now_ms
from benchmarks.rig.processes import Process, RunFailed
from benchmarks.roster import Contender

PATIENCE_SECONDS = 45
IDLE_CORES = 0.1


class Overran(Exception):
    """What had to precede the due time did not, so the run starts again with a longer lead."""

    def __init__(self, needed_seconds: float):
        self.needed_seconds = needed_seconds


@dataclass
class Stage:
    contender: Contender
    url: str
    folder: Path
    """Its parent holds the copy of the benchmarks."""
    server_cpu: Callable[[], float] | None
    scale: float
    profiles: Path | None
    needed_seconds: float | None
    """How long this workload's publishing took this contender last time."""
    cleanup: ExitStack
    workers: list[Process] = field(default_factory=list)
    early: int = 0
    duplicates: int = 0
    shortest_lead_seconds: int = 3
    writes_lines: bool = False
    """Whether handlers also append a line to a file."""

    def __post_init__(self):
        self.journal = Journal(self.folder / "journal")
        self._next_number = self._processes = 0
        if self.contender.options:
            self.url += ("&" if "?" in self.url else "?") + self.contender.options

    def scaled(self, count: int) -> int:
        return max(10, round(count * self.scale))

    def numbers(self, count: int) -> range:
        self._next_number += count
        return range(self._next_number - count, self._next_number)

    def start(self, workers: int = 1) -> None:
        """Start a producer and workers, and see a message through."""
        if self.contender.setup:
            self.spawn("setup", self.contender.setup).finish()
        self.producer = self.new_producer()
        if not self.contender.worker:
            self.workers = [self.producer]
        elif workers:
            self.start_workers(workers)
        if self.workers:
            self.publish_and_wait(self.numbers(1), "after", delay_ms=0)

    def new_producer(self) -> Process:
        usual = f"python -m benchmarks.rig.producer {self.contender.module}"
        return self.spawn("producer", self.contender.producer or usual)

    def start_workers(self, count: int) -> None:
        self.workers = [self.spawn("worker", self.contender.worker) for _ in range(count)]
        if self.contender.worker.startswith("mqdelay"):
            for worker in self.workers:
                worker.wait_for_log("is handling")

    def publish(self, numbers: range, command: str, **arguments) -> tuple:
        return self.producer.ask(command, span=[numbers.start, numbers.stop], **arguments)

    def own(self, name: str, **arguments) -> tuple:
        """Run a command that only this contender's sender has."""
        return self.producer.ask("own", name=name, **arguments)

    def publish_and_wait(self, numbers: range, command: str, **arguments) -> list[float]:
        self.publish(numbers, command, **arguments)
        return self.wait_for(numbers)

    def warm_up(self, keyed: bool = False) -> float:
        """Take messages down the short delays' paths. Returns the seconds that a publish takes."""
        spread, timed = self.numbers(100), self.numbers(self.scaled(2000))
        self.publish(spread, "at", due_ms=now_ms() + 10, step_ms=10, keyed=keyed)
        start_ms = now_ms()
        sent, seconds, _ = self.publish(
            timed, "at", due_ms=start_ms + 500, stop_ms=start_ms + 400, keyed=keyed
        )
        self.wait_for([*spread, *timed[:sent]])
        self.early = self.duplicates = 0  # Only the timed messages are reported.
        return seconds / max(1, sent)

    def instant(self, estimated_seconds: float) -> int:
        """A due time that leaves just enough room for what comes before it."""
        needed = self.needed_seconds or estimated_seconds * 1.2
        due_ms = now_ms() + 1000 * max(self.shortest_lead_seconds, math.ceil(needed * 1.25))
        return due_ms + -due_ms % self.contender.tick_ms

    def wait_for(self, numbers: Sequence[int], patience: float = PATIENCE_SECONDS) -> list[float]:
        """Returns each message's lateness in ms, sorted. Fails if one is lost, or one of ours is early."""
        journal = self.journal
        last_due = max(journal.due_ms[n] for n in numbers) / 1000
        deadline, missing = max(last_due, time.time()) + patience, len(numbers)
        for awaited in numbers:
            while not journal.runs[awaited]:
                time.sleep(0.05)
                for worker in self.workers:
                    worker.check_alive()
                if time.time() > deadline:
                    before, missing = missing, sum(not journal.runs[n] for n in numbers)
                    if missing == before:
                        raise RunFailed(f"{missing} of {len(numbers)} messages never ran")
                    deadline += patience
        lateness = sorted(map(journal.lateness_ms, numbers))
        self.early += sum(ms < 0 for ms in lateness)
        self.duplicates += sum(journal.runs[n] - 1 for n in numbers)
        if self.early and self.contender.ours:
            raise RunFailed(f"{self.early} messages ran early, by up to {-lateness[0]:.3f} ms")
        return lateness

    def expect_none_ran(self, numbers: Sequence[int], kind: str) -> None:
        if ran := sum(bool(self.journal.runs[n]) for n in numbers):
            raise RunFailed(f"{ran} of {len(numbers)} {kind} messages ran")

    def cpu_seconds(self) -> dict[str, float]:
        workers = {"worker": sum(worker.cpu_seconds() for worker in self.workers)}
        return workers | ({"server": self.server_cpu()} if self.server_cpu else {})

    def let_server_settle(self) -> float:
        """Wait out the housekeeping that follows a fill, such as a log's rewrite. Returns how long."""
        began = time.monotonic()
        while self.server_cpu and time.monotonic() - began < PATIENCE_SECONDS:
            before = self.server_cpu()
            time.sleep(1)
            if self.server_cpu() - before < IDLE_CORES:
                break
        return time.monotonic() - began

    def spawn(self, role: str, command: str) -> Process:
        self._processes += 1
        # Nothing is inherited, so no setting of the user's can point a contender at another server.
        environment = {
            "BENCH_URL": self.url,
            "MQDELAY_URL": self.url,
            "BENCH_JOURNAL": str(self.folder / "journal"),
            "BENCH_LINES": "yes" if self.writes_lines else "",
            "PYTHONPATH": str(self.folder.parent),
            "HOME": str(self.folder),
        }
        profile = (
            self.profiles / f"{self.contender.module}-{self.contender.server}-{role}.prof"
            if self.profiles
            else None
        )
        process = Process(command, environment, self.folder / f"{self._processes}-{role}.log", profile)
        self.cleanup.callback(process.close)
        return process
