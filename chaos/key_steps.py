"""The steps of keeping keys, and stopping a process right after one of them to be killed there."""

import inspect
import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from mqdelay.backends.ledger.keys import LedgerKeys
from mqdelay.backends.ledger.stores import StoreLedger
from mqdelay.backends.rabbitmq.keys import index, reader, snapshots
from mqdelay.backends.rabbitmq.keys.ledger import StreamLedger
from mqdelay.backends.rabbitmq.keys.log import Log
from mqdelay.backends.rabbitmq.keys.writer import Writer

REACHED = "step-reached"
SMALL_SNAPSHOTS = [
    (reader, "_LEAST_WORK_TO_SAVE", 10),
    (reader, "_SECONDS_BETWEEN_SAVES", 0.05),
    (snapshots, "_ROWS_PER_MESSAGE", 3),
    (index, "_ROWS_AT_ONCE", 3),
    (index, "_SPARE_ROWS", 2),
]
"""With these, a few keys make a snapshot of several parts that leaves most old messages out."""


class Step(NamedTuple):
    owners: tuple[type, ...]
    method: str
    applies: Callable[..., bool] = lambda *_: True
    before: bool = False


def _record(kind: str) -> Step:
    return Step((StreamLedger, StoreLedger), "write", lambda _topic, record: record.kind == kind)


WRITING = {
    "begin": _record("begin"),
    "message": Step((LedgerKeys,), "_conclude", before=True),
    **{kind: _record(kind) for kind in ("commit", "cancel", "postpone", "move")},
}
RARE_WRITING = {kind: _record(kind) for kind in ("offer", "cancel-prefix")}
CHECKING = {"check": Step((LedgerKeys,), "is_current")}
READING_A_STREAM = {
    "mark": Step((Writer,), "_mark"),
    "read": Step((index.KeyIndex,), "add"),
    "save": Step((snapshots.Snapshots,), "save"),
    "pack": Step((snapshots.Snapshots,), "pack"),
    "save-a-part": Step((Log,), "append", lambda id, *_: " 0 " in id),
    "load-a-part": Step((index.KeyIndex,), "load", lambda part: part[0] == "states"),
}
STEPS = WRITING | RARE_WRITING | CHECKING | READING_A_STREAM


def make_snapshots_small(change: Callable[[object, str, object], None] = setattr) -> None:
    for module, constant, value in SMALL_SNAPSHOTS:
        change(module, constant, value)


def stop_after(name: str, sign: Path) -> None:
    """From now on, that step creates the file `sign` and freezes this process."""
    step = STEPS[name]
    for owner in step.owners:
        setattr(owner, step.method, _stopping(getattr(owner, step.method), step, sign))


def _stopping(method: Callable, step: Step, sign: Path) -> Callable:
    def stop_if(is_time: bool, arguments: tuple) -> None:
        if is_time and step.applies(*arguments[1:]):
            sign.touch()
            os.kill(os.getpid(), signal.SIGSTOP)

    def plain(*arguments):
        result = method(*arguments)
        stop_if(True, arguments)
        return result

    async def awaited(*arguments):
        stop_if(step.before, arguments)
        result = await method(*arguments)
        stop_if(True, arguments)
        return result

    return awaited if inspect.iscoroutinefunction(method) else plain
