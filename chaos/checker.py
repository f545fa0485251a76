"""Judges a history by the promises. It allows no margin of time, and imports nothing of mqdelay."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from statistics import median

from chaos.history import (
    Answer,
    Cancel,
    Crash,
    Dead,
    End,
    Fault,
    History,
    Outcome,
    Postponement,
    Publish,
    Sample,
    Start,
)
from chaos.stalls import Stall, excused_until

Copy = tuple[str, str]
"""A message's id, and a group that should get it."""


class Checker:
    def __init__(self, history: History, groups: Collection[str]) -> None:
        self._history = history
        self._groups = groups
        self._publishes = {publish.id: publish for publish in history[Publish]}
        self._answers = {answer.id: answer for answer in history[Answer]}
        self._done = Counter((end.id, end.group) for end in history[End] if end.verdict == "done")
        self._settled = {*self._done, *((dead.id, dead.group) for dead in history[Dead])}
        self._by_key: dict[str | None, list[Publish | Cancel]] = defaultdict(list)
        for call in [*history[Publish], *history[Cancel]]:
            if call.key is not None and self._outcome(call.id) not in ("not sent", "refused"):
                self._by_key[call.key].append(call)
        self._postponements: dict[str, list[Postponement]] = defaultdict(list)
        for postponement in history[Postponement]:
            self._postponements[postponement.id].append(postponement)
        self._retry_due: dict[tuple[str, str, int], float] = defaultdict(lambda: math.inf)
        for end in history[End]:
            if end.verdict == "retry":  # An attempt that ran twice has two successors.
                successor = (end.id, end.group, end.attempt + 1)
                self._retry_due[successor] = min(self._retry_due[successor], end.retry_due)

    def violations(self) -> dict[str, list]:
        return {
            "lost": self.lost(),
            "early": self.early(),
            "missed cancels": self.missed_cancels(),
            "phantoms": self.phantoms(),
            "healthy dead": self.healthy_dead(),
            "crashes": self._history[Crash],
        }

    def figures(self) -> dict[str, int]:
        outcomes = Counter(map(self._outcome, self._publishes))
        return {
            "faults": len(self._history[Fault]),
            "confirmed": outcomes["confirmed"],
            "not sent": outcomes["not sent"] + outcomes["refused"],
            "unknown": outcomes["unknown"],
            "withdrawn": sum(self._withdrawn_at(p) < p.due for p in self._publishes.values() if p.key),
            "postponed": len({postponement.id for postponement in self._history[Postponement]}),
            "duplicates": self._done.total() - len(self._done),
        }

    def lost(self) -> list[Copy]:
        """Confirmed, and neither handled to the end, nor in dead letters, nor possibly withdrawn."""
        return [
            (publish.id, group)
            for publish in self._publishes.values()
            if self._outcome(publish.id) == "confirmed"
            for group in self._groups
            if (publish.id, group) not in self._settled and not self._may_be_withdrawn(publish, group)
        ]

    def early(self) -> list[Start]:
        """Started before its time, or its new time, by the worker's clock. So is a retry nobody asked for."""
        return [start for start in self._known_starts() if start.at + start.skew < self._due(start)]

    def missed_cancels(self) -> list[Start]:
        """Ran, though its key's check cannot have begun until a cancel or a replacement had returned."""
        return [
            start
            for start in self._known_starts()
            if self._withdrawn_at(self._publishes[start.id])
            < max(start.taken_at, self._due(start) - start.skew)
        ]

    def phantoms(self) -> list[Start | Dead]:
        """Arrived, though it was never published, or its publisher was told that it was not stored."""
        return [
            arrival
            for arrival in [*self._history[Start], *self._history[Dead]]
            if arrival.id not in self._publishes or self._outcome(arrival.id) in ("not sent", "refused")
        ]

    def healthy_dead(self) -> list[Dead]:
        """In dead letters, though no handler rejected it."""
        rejected = {(end.id, end.group) for end in self._history[End] if end.verdict == "reject"}
        return [dead for dead in self._history[Dead] if (dead.id, dead.group) not in rejected]

    def hold_ups(self, excuses: Sequence[Stall] = ()) -> dict[Copy, float]:
        """How late each urgent message first ran, counted from the end of any fault that it met."""
        waits: dict[Copy, float] = {}
        for start in sorted(self._known_starts()):
            if (publish := self._publishes[start.id]).urgent:
                healed = (fault.healed_at for fault in self._history[Fault] if fault.at < start.at)
                since = max(publish.due, publish.at, *healed, excused_until(excuses, start.at))
                waits.setdefault((start.id, start.group), start.at - since)
        return waits

    def greatest_lateness(self, since: float) -> float:
        """Of the first runs of the messages that were published after `since`."""
        first: dict[Copy, float] = {}
        for start in self._known_starts():
            if (publish := self._publishes[start.id]).at > since:
                late = start.at - max(self._first_due(start), publish.at)
                first[start.id, start.group] = min(late, first.get((start.id, start.group), late))
        return max(first.values(), default=0)

    def _known_starts(self) -> Iterator[Start]:
        return (start for start in self._history[Start] if start.id in self._publishes)

    def _outcome(self, id: str) -> Outcome:
        return self._answers[id].outcome if id in self._answers else "unknown"

    def _confirmed_at(self, call: Publish | Cancel) -> float:
        """Never, for a call whose outcome is unknown: it may take effect at any later time."""
        return self._answers[call.id].at if self._outcome(call.id) == "confirmed" else math.inf

    def _due(self, start: Start) -> float:
        if start.attempt == 1:
            return self._first_due(start)
        return self._retry_due[start.id, start.group, start.attempt]

    def _first_due(self, start: Start) -> float:
        # A worker whose clock is ahead of the publisher's may have found the old time past already.
        binding = (p for p in self._postponements[start.id] if start.skew <= p.skew or p.at < start.taken_at)
        return max([self._publishes[start.id].due, *(postponement.due for postponement in binding)])

    def _withdrawn_at(self, publish: Publish) -> float:
        """When the first call returned that certainly came after this one."""
        later = (call for call in self._by_key[publish.key] if call.at > self._confirmed_at(publish))
        return min(map(self._confirmed_at, later), default=math.inf)

    def _may_be_withdrawn(self, publish: Publish, group: str) -> bool:
        for call in self._by_key[publish.key]:
            if call is publish or self._confirmed_at(call) < publish.at:
                continue
            # A replacement that failed may leave either message or both, but never neither.
            answers_for_itself = call.at > publish.at and self._outcome(call.id) == "confirmed"
            if isinstance(call, Cancel) or answers_for_itself or (call.id, group) in self._settled:
                return True
        return False


def recovery(
    history: History, healed_at: float, processes: Collection[str], excuses: Sequence[Stall] = ()
) -> float:
    """Seconds until each publisher and worker had taken part in delivering a new, delayed message."""
    fresh = {p.id: p.publisher for p in history[Publish] if p.at > healed_at and p.due}
    first = dict.fromkeys(processes, math.inf)
    for start in history[Start]:
        if start.at > healed_at and start.id in fresh:
            for process in first.keys() & {start.worker, fresh[start.id]}:
                first[process] = min(first[process], start.at)
    return max(at - max(healed_at, excused_until(excuses, at)) for at in first.values())


def levels(history: History) -> dict[tuple[str, str], tuple[float, float]]:
    """Each process's gauges: the median in the second fifth of the run, once warm, and in the last."""
    series = defaultdict(list)
    for sample in sorted(history[Sample], key=lambda sample: sample.at):
        for gauge, value in sample.gauges.items():
            series[sample.process, gauge].append(value)
    fifths = {name: max(1, len(values) // 5) for name, values in series.items()}
    return {
        name: (median(series[name][fifth : 2 * fifth]), median(series[name][-fifth:]))
        for name, fifth in fifths.items()
    }


def leaks(history: History) -> list[tuple[str, str]]:
    """The gauges that rose by more than a tenth, and by more than what is in flight at a given moment."""
    return [
        (process, gauge)
        for (process, gauge), (warm, last) in levels(history).items()
        if last - warm > max(warm / 10, 20 if gauge == "tasks" else 2)
    ]
