"""What each process saw. `at` is the true time in seconds, whatever the process's own clock says."""

import json
import os
from collections import defaultdict
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

Outcome = Literal["confirmed", "not sent", "refused", "unknown"]


class Publish(NamedTuple):
    """Written before the call."""

    at: float
    id: str
    publisher: str
    due: float
    """The publisher's clock plus the delay, worked out without mqdelay. 0 for no delay."""
    key: str | None = None
    urgent: bool = False
    """On a second topic, which nothing on the first may hold up."""


class Cancel(NamedTuple):
    """Written before the call."""

    at: float
    id: str
    key: str


class Postponement(NamedTuple):
    """Written once `reschedule` has returned a receipt. One that failed promises nothing."""

    at: float
    id: str
    """The message's."""
    due: float
    skew: float = 0
    """Of the publisher's clock."""


class Answer(NamedTuple):
    """How a publish or a cancel ended. One whose process was killed has none."""

    at: float
    id: str
    outcome: Outcome


class Start(NamedTuple):
    at: float
    id: str
    group: str
    worker: str
    attempt: int
    taken_at: float
    """When the worker took the message up, which is before it checked the key."""
    skew: float = 0


class End(NamedTuple):
    at: float
    id: str
    group: str
    attempt: int
    verdict: Literal["done", "retry", "reject"]
    retry_due: float = 0


class Dead(NamedTuple):
    id: str
    group: str
    error: str


class Fault(NamedTuple):
    at: float
    name: str
    healed_at: float
    restarted: bool = False
    """Whether a server started again."""


class Paused(NamedTuple):
    """From when `pause` returned until just before `resume` was called."""

    at: float
    until: float


class Deposed(NamedTuple):
    """The worker that ran a limited topic is about to be killed or cut off."""

    at: float
    worker: str


class Unforwarded(NamedTuple):
    """The rungs that RabbitMQ says have yet to pass due messages on."""

    at: float
    rungs: list[str]


class Ready(NamedTuple):
    pid: int


class Crash(NamedTuple):
    process: str
    reason: str


class Sample(NamedTuple):
    at: float
    process: str
    gauges: dict[str, float]


Event = (
    Publish
    | Cancel
    | Postponement
    | Answer
    | Start
    | End
    | Dead
    | Fault
    | Paused
    | Deposed
    | Unforwarded
    | Ready
    | Crash
    | Sample
)
E = TypeVar("E", bound=Event)
_KINDS = {kind.__name__: kind for kind in Event.__args__}


class Journal:
    """One process's file. Nothing is buffered, so SIGKILL takes nothing back."""

    def __init__(self, folder: Path, name: str) -> None:
        self._path = folder / f"{name}.{os.getpid()}.jsonl"

    def __enter__(self) -> "Journal":
        self._file = self._path.open("ab", buffering=0)
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def write(self, *events: Event) -> None:
        self._file.write("".join(json.dumps([type(e).__name__, *e]) + "\n" for e in events).encode())


class History:
    """Events by kind, as in `history[Start]`, in no particular order."""

    def __init__(self, *events: Event) -> None:
        self._events: dict[type, list] = defaultdict(list)
        self._offsets: dict[Path, int] = defaultdict(int)
        for event in events:
            self._events[type(event)].append(event)

    def __getitem__(self, kind: type[E]) -> list[E]:
        return self._events[kind]

    def forget(self) -> None:
        self._events.clear()

    def catch_up(self, folder: Path) -> "History":
        """Read the whole lines that the journals have gained."""
        for path in folder.glob("*.jsonl"):
            with path.open("rb") as file:
                file.seek(self._offsets[path])
                lines, newline, _ = file.read().rpartition(b"\n")
            self._offsets[path] += len(lines) + len(newline)
            for name, *fields in json.loads(b"[%s]" % lines.replace(b"\n", b",")):
                self._events[_KINDS[name]].append(_KINDS[name](*fields))
        return self
