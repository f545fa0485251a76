"""The messages of one namespace, shared by the threads of a process."""

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass

from mqdelay._model.envelope import Envelope, Inbox
from mqdelay._runtime.sweeps import Sweeps
from mqdelay.backends.memory.timers import Agenda, Heap

_KEYS_IN_A_STEP = 500


@dataclass(slots=True, eq=False)
class Copy:
    envelope: Envelope
    group: str | None
    """None until it falls due and each group gets its own."""
    wake_ms: int = 0
    interruptions: int = 0
    withdrawn: bool = False


class Store:
    """Hold `lock` around every call."""

    def __init__(self, timers: Agenda[Copy], now_ms: Callable[[], int]) -> None:
        self.lock = threading.RLock()
        self.timers = timers
        self.now_ms = now_ms
        self.waiting: set[Copy] = set()
        self.parked: defaultdict[str, dict[Copy, None]] = defaultdict(dict)
        self.ready: dict[Inbox, OrderedDict[Copy, None]] = {}
        self.dead: dict[Inbox, dict[Copy, None]] = {}
        self.held: set[Copy] = set()
        self.listeners: dict[Callable[[], None], Inbox] = {}
        self.pauses: defaultdict[str, dict[tuple[str | None, bool], int | None]] = defaultdict(dict)
        """For each group, when each topic's pause or throttle ends."""
        self.watchers: set[Callable[[], None]] = set()
        self.led: set[Inbox] = set()
        self._groups: defaultdict[str, list[str]] = defaultdict(list)
        self._by_key: dict[tuple[str, str], set[Copy]] = {}
        self._by_time: defaultdict[str, Heap[Copy]] | None = None
        self._latest: dict[tuple[str, str], Copy] = {}
        self._sweeps = Sweeps(self._withdraw)

    def declare(self, inbox: Inbox) -> None:
        if inbox in self.ready:
            return
        self.promote()  # What is already due belongs to the groups that were there.
        self._groups[inbox.topic].append(inbox.group)
        self.ready[inbox], self.dead[inbox] = OrderedDict(), {}
        for copy in self.parked.pop(inbox.topic, {}):
            self._fan_out(copy)

    def remove(self, inbox: Inbox) -> None:
        if inbox not in self.ready:
            return
        self.promote()
        self._groups[inbox.topic].remove(inbox.group)
        retries = [copy for copy in self.waiting if (copy.group, copy.envelope.topic) == inbox]
        for copy in [*self.ready.pop(inbox), *self.dead.pop(inbox), *retries]:
            self.delete(copy)

    def move(self, inbox: Inbox, group: str) -> None:
        if inbox not in self.ready:
            return
        target, groups = Inbox(group, inbox.topic), self._groups[inbox.topic]
        groups.remove(inbox.group)
        if target not in self.ready:
            groups.append(group)
            self.ready[target], self.dead[target] = OrderedDict(), {}
        ready, dead = self.ready.pop(inbox), self.dead.pop(inbox)
        for copy in [*ready, *dead, *self.waiting, *self.held]:
            if (copy.group, copy.envelope.topic) == inbox:
                copy.group = group
        self.dead[target] |= dead
        for copy in ready:
            self._make_ready(copy)

    def add(self, envelope: Envelope, group: str | None, wait_ms: int) -> None:
        copy = self._track(Copy(envelope, group, self.now_ms() + wait_ms))
        if group is not None and envelope.error is not None:
            self.dead[Inbox(group, envelope.topic)][copy] = None
            return
        if group is None and envelope.key is not None:
            self._latest[envelope.topic, envelope.key] = copy
        earliest = self.timers.next_wake_ms()
        self.waiting.add(copy)
        if self._by_time is not None:
            self._by_time[envelope.topic].add(copy, copy.wake_ms)
        self.timers.add(copy, copy.wake_ms)
        if self.timers.next_wake_ms() != earliest:
            for wake in self.listeners:
                wake()

    def take(self, inbox: Inbox, limit: int) -> list[Copy]:
        self.declare(inbox)
        self.promote()
        ready = self.ready[inbox]
        copies = [ready.popitem(last=False)[0] for _ in range(min(limit, len(ready)))]
        self.held.update(copies)
        return copies

    def put_back(self, copy: Copy) -> None:
        self.held.discard(copy)
        copy.interruptions += 1
        if not copy.withdrawn:
            self._make_ready(copy)

    def replace(self, copy: Copy, successor: Envelope, wait_ms: int) -> None:
        if not copy.withdrawn and (copy.group, successor.topic) in self.ready:
            self.add(successor, copy.group, wait_ms)
        self.delete(copy)

    def delete(self, copy: Copy) -> None:
        topic, key = copy.envelope.topic, copy.envelope.key
        if copy in self.held:  # And so nowhere else.
            self.held.remove(copy)
        else:
            self._unqueue(copy)
            if copy.group is not None:
                self.dead.get(Inbox(copy.group, topic), {}).pop(copy, None)
        if key is not None and (copies := self._by_key.get((topic, key))):
            copies.discard(copy)
            if self._latest.get((topic, key)) is copy:
                del self._latest[topic, key]
            if not copies:
                del self._by_key[topic, key]
        copy.withdrawn = True

    def withdraw(self, topic: str, key: str) -> None:
        """Dead letters stay to be looked at, but can no longer be replayed."""
        self._sweeps.overtake(topic, key)
        self._withdraw(topic, key)

    def withdraw_prefix(self, topic: str, prefix: str) -> Generator[bool, None, None]:
        """Yields True after each step. Hold `lock` for each step, and to close it."""
        with self._sweeps.running(topic, prefix) as overtaken:
            for keys in self.keys_starting(topic, prefix):
                for key in keys:
                    if key not in overtaken:
                        self._withdraw(topic, key)
                yield True

    def keys_starting(self, topic: str, prefix: str) -> Iterator[list[str]]:
        names = list(self._by_key)
        while step := names[-_KEYS_IN_A_STEP:]:
            del names[-_KEYS_IN_A_STEP:]
            yield [key for its_topic, key in step if its_topic == topic and key.startswith(prefix)]

    def by_time(self) -> Mapping[str, Heap[Copy]]:
        """What waits on each topic. It is built at the first call, to spare those who never list."""
        if self._by_time is None:
            self._by_time = defaultdict(Heap)
            for copy in self.waiting:
                self._by_time[copy.envelope.topic].add(copy, copy.wake_ms)
        return self._by_time

    def waiting_under(self, topic: str, key: str) -> Copy | None:
        self._sweeps.overtake(topic, key)
        copy = self._latest.get((topic, key))
        return copy if copy and copy.group is None and copy.wake_ms > self.now_ms() else None

    def promote(self) -> None:
        for copy in self.timers.pop_due(self.now_ms()):
            self._end_wait(copy)
            if copy.group is not None:
                self._make_ready(copy)
            elif self._groups.get(copy.envelope.topic):
                self._fan_out(copy)
            else:
                self.parked[copy.envelope.topic][copy] = None

    def _withdraw(self, topic: str, key: str) -> None:
        self._latest.pop((topic, key), None)
        for copy in self._by_key.pop((topic, key), ()):
            copy.withdrawn = True
            self._unqueue(copy)

    def _fan_out(self, copy: Copy) -> None:
        first, *others = self._groups[copy.envelope.topic]
        copy.group = first
        self._make_ready(copy)
        for group in others:
            self._make_ready(self._track(Copy(copy.envelope, group)))

    def _make_ready(self, copy: Copy) -> None:
        assert copy.group is not None
        inbox = Inbox(copy.group, copy.envelope.topic)
        if inbox not in self.ready:
            self.delete(copy)
            return
        self.ready[inbox][copy] = None
        for wake, wanted in self.listeners.items():
            if wanted == inbox:
                wake()

    def _track(self, copy: Copy) -> Copy:
        if copy.envelope.key is not None:
            self._by_key.setdefault((copy.envelope.topic, copy.envelope.key), set()).add(copy)
        return copy

    def _unqueue(self, copy: Copy) -> None:
        if copy in self.waiting:
            self._end_wait(copy)
            self.timers.discard(copy)
        elif copy.group is None:
            self.parked.get(copy.envelope.topic, {}).pop(copy, None)
        elif ready := self.ready.get(Inbox(copy.group, copy.envelope.topic)):
            ready.pop(copy, None)

    def _end_wait(self, copy: Copy) -> None:
        self.waiting.remove(copy)
        if self._by_time is not None:
            self._by_time[copy.envelope.topic].discard(copy)
