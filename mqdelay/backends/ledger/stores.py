"""The ledger in Redis or SQL, which keep each key's state as text, and replace it only if it is unchanged.

A client guesses the state, applies the rules, and asks the store to swap the one for the other. The guess is
right for a new key, and for one that the client has just written. Otherwise the store answers with the real
state, and the client tries again.

A version is its number: the time in microseconds, or one more than the last if that is greater. The clock
orders nothing. It only keeps a state that has expired from handing out its numbers again.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple, Protocol, TypeAlias

from mqdelay._contract.backend import Settings
from mqdelay._contract.ledger import HORIZON_MS, Entry, Record
from mqdelay._model.limits import DAY_MS
from mqdelay._runtime.batching import Batcher, halves
from mqdelay.backends.leases.store import BATCH_SIZE, Declined, topic_key
from mqdelay.backends.ledger.rules import UNKNOWN, Prefixes, State, after_cut, apply, tick_time

_MOST_GUESSES = 4096
_NONE = "", UNKNOWN


class Swap(NamedTuple):
    topic: str
    old: str
    """Empty if the key has no state."""
    new: str
    due_ms: int
    """Where the key comes in `KeyStore.soonest`, or 0 to leave it out."""
    life_ms: int


class StoredState(NamedTuple):
    states: Mapping[str, str]
    """Of the keys that have one. It says nothing of those that were swapped."""
    swapped: set[str]
    prefixes: Sequence[tuple[int, str]]


class KeyStore(Protocol):
    """Keys and prefixes are named by `topic_key`. Each call bounds its own time."""

    async def identity(self) -> str: ...

    async def exchange(
        self, names: Sequence[str], swaps: Mapping[str, Swap], after: int, cuts: Sequence[int]
    ) -> StoredState:
        """Make the swaps whose `old` is right, and then read the other states.

        It also reads the prefixes whose numbers are past `after`, or among `cuts`.
        """

    async def add_prefix(self, name: str) -> None:
        """Store it for `HORIZON_MS`, with a number that is higher than any before."""

    async def soonest(
        self, topic: str, after: tuple[int, str], until_ms: int, limit: int
    ) -> Sequence[tuple[int, str]]:
        """A page of due times and keys."""

    async def topics(self) -> Sequence[str]: ...

    async def close(self) -> None: ...


_Step: TypeAlias = tuple[str, str, Record | None]
"""A topic, a key, and a record to write or None to read."""
_Answers: TypeAlias = list[State | Declined]


class StoreLedger:
    def __init__(self, store: KeyStore, settings: Settings) -> None:
        self._store = store
        self._clock = settings.clock
        self._steps: Batcher[_Step, State] = Batcher(self._take_all, "key records", BATCH_SIZE)
        self._guesses: OrderedDict[str, tuple[str, State]] = OrderedDict()
        self._prefixes = Prefixes()
        self._last_prefix = 0

    async def identity(self) -> str:
        return await self._store.identity()

    async def write(self, topic: str, record: Record) -> str:
        state = await self._steps.submit((topic, record.key, record))
        return record.version or str(state.last)

    async def held_until(self, topic: str, key: str, version: str, *, patient: bool = True) -> int | None:
        if not (version.isdecimal() and len(version) < 19):
            return None
        state = await self._read(topic, key)
        return state.held_until(int(version)) if state.last else None

    async def entry(self, topic: str, key: str, *, to_act: bool = True) -> Entry | None:
        return (await self._read(topic, key)).entry(key)

    async def entries(self, topic: str, after: tuple[int, str], until_ms: int, limit: int) -> Sequence[Entry]:
        while page := await self._store.soonest(topic, after, until_ms, limit):
            states = await asyncio.gather(*(self._read(topic, key) for _, key in page))
            # One that has moved since the page was read belongs to another page.
            if found := [
                Entry(key, state.version, state.id, due_ms)
                for state, (due_ms, key) in zip(states, page, strict=True)
                if state.id and state.due_ms == due_ms
            ]:
                return found
            after = page[-1]
        return []

    async def topics(self) -> Sequence[str]:
        return await self._store.topics()

    async def catch_up(self, topic: str, progress: Callable[[int], object] | None) -> None:
        """The store has the index."""

    async def may_have(self, topic: str, key: str) -> bool:
        return bool((await self._read(topic, key)).last)

    async def close(self) -> None:
        await self._steps.close()
        await self._store.close()

    def _read(self, topic: str, key: str) -> asyncio.Future[State]:
        return self._steps.submit((topic, key, None))

    async def _take_all(self, steps: list[_Step]) -> _Answers:
        answers: _Answers = []
        for is_prefix, run in groupby(steps, _is_prefix):
            answers += await self._take_run(list(run), is_prefix)
        return answers

    async def _take_run(self, steps: list[_Step], is_prefix: bool) -> _Answers:
        try:
            if not is_prefix:
                return [*await self._settle(steps)]
            for topic, prefix, _ in steps:
                await self._store.add_prefix(topic_key(topic, prefix))
            return [UNKNOWN] * len(steps)
        except Declined as error:
            if len(steps) == 1:
                return [error]
        # It may be over one key that the database's encoding cannot hold.
        return [answer for half in halves(steps) for answer in await self._take_run(half, is_prefix)]

    async def _settle(self, steps: list[_Step]) -> list[State]:
        """Take the steps, and return the key's state after each."""
        answers = [UNKNOWN] * len(steps)
        unsettled: dict[str, list[int]] = {}
        for index, (topic, key, _) in enumerate(steps):
            unsettled.setdefault(topic_key(topic, key), []).append(index)
        known = {name: self._guesses.get(name, _NONE) for name in unsettled}
        is_guess = True
        while True:
            swaps, cuts = {}, self._cuts(unsettled)
            for name, indexes in list(unsettled.items()):
                text, state = known[name]
                state = before = after_cut(state, cuts.get(name, 0))
                for index in indexes:
                    topic, key, record = steps[index]
                    answers[index] = state = self._after(state, record) if record else state
                if state != before:
                    swaps[name] = Swap(topic, text, state.encode(), state.due_ms, self._life(topic, key))
                elif not is_guess:
                    del unsettled[name]
            if not unsettled:
                return answers
            stored, is_guess = await self._exchange(list(unsettled), swaps, cuts), False
            new_cuts = self._cuts(unsettled)
            for name, indexes in list(unsettled.items()):
                if name not in stored.swapped:
                    known[name] = (text := stored.states.get(name, "")), _decode(text)
                    continue
                known[name] = self._guesses[name] = swaps[name].new, answers[indexes[-1]]
                # A cancel by prefix that is news to this client came first, so the steps are taken again.
                if new_cuts.get(name) == cuts.get(name):
                    del unsettled[name]
            while len(self._guesses) > _MOST_GUESSES:
                self._guesses.popitem(last=False)

    async def _exchange(
        self, names: list[str], swaps: Mapping[str, Swap], cuts: Mapping[str, int]
    ) -> StoredState:
        stored = await self._store.exchange(names, swaps, self._last_prefix, list(set(cuts.values())))
        self._learn(stored.prefixes)
        # New clients never hear of one that has expired or was lost, so it would withdraw their messages.
        if cuts and set(self._cuts(names).values()) - {number for number, _ in stored.prefixes}:
            prefixes = (await self._store.exchange(names, {}, 0, [])).prefixes
            self._prefixes, self._last_prefix = Prefixes(), 0
            self._learn(prefixes)
        return stored

    def _cuts(self, names: Iterable[str]) -> dict[str, int]:
        """For those that a cancel by prefix covers."""
        return {name: cut for name in names if (cut := self._prefixes.cut(name))} if self._last_prefix else {}

    def _after(self, state: State, record: Record) -> State:
        if record.kind == "begin":
            return apply(state, record, max(state.last + 1, state.floor + 1, self._clock.time_ns() // 1000))
        return apply(state, record, int(record.version or 0))

    def _life(self, topic: str, key: str) -> int:
        if (tick_ms := tick_time(topic, key)) is None:
            return HORIZON_MS
        return min(HORIZON_MS, max(0, tick_ms - self._clock.now_ms()) + DAY_MS)

    def _learn(self, prefixes: Sequence[tuple[int, str]]) -> None:
        for number, name in prefixes:
            self._prefixes.add(name, number)
            self._last_prefix = max(self._last_prefix, number)


def _decode(text: str) -> State:
    if not text:
        return UNKNOWN
    if not text.startswith("1:"):
        return State.decode(text)
    # Format 1 kept the latest message apart from the rest, so it may be out of date or missing.
    state = State.decode(text[2:])
    state = state._replace(holds=tuple(sorted(state.holds)))
    if state.number >= max(state.first, state.floor):
        return state._replace(version=str(state.number) if state.id else "")
    is_undescribed = state.number < state.floor <= state.last
    return state._replace(number=0, due_ms=0, version=str(state.floor) if is_undescribed else "", id="")


def _is_prefix(step: _Step) -> bool:
    return step[2] is not None and step[2].kind == "cancel-prefix"
