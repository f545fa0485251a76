"""What each record does to a key. Nothing here does I/O or reads a clock.

A ledger gives each version a *number* when it begins, higher than the key's `last` and `floor`.
"""

from datetime import datetime
from typing import NamedTuple, Self

from mqdelay._contract.ledger import NEVER, Entry, Record, Undescribed
from mqdelay._model.clock import to_epoch_ms
from mqdelay._model.periodic import JOB_PREFIX

_MOST_HOLDS = 1000


class State(NamedTuple):
    """All that is known of one key."""

    first: int = 0
    """Nothing is known of a version before this one, unless it is withdrawn."""
    last: int = 0
    """The latest version to begin, or 0."""
    floor: int = 0
    """Every version before this one is withdrawn."""
    cut: int = 0
    """The number of the latest cancel by prefix that has been applied."""
    number: int = 0
    """This, `due_ms`, `version` and `id` describe the key's latest message. They are blank if it has none."""
    due_ms: int = 0
    holds: tuple[tuple[int, int], ...] = ()
    """The versions that were postponed, in order, each with its new time."""
    version: str = ""
    id: str = ""

    def held_until(self, number: int) -> int | None:
        """0, or the time that a version was postponed to, or `NEVER` if it is withdrawn. None if unknown."""
        if number < self.floor:
            return NEVER
        if not self.first <= number <= self.last:
            return None
        return dict(self.holds).get(number, 0) if self.holds else 0

    def entry(self, key: str) -> Entry | None:
        """The key's latest message, which may be long past due. Raises `Undescribed`."""
        if self.version and not self.id:
            raise Undescribed
        return Entry(key, self.version, self.id, self.due_ms) if self.id else None

    def encode(self) -> str:
        first, last, floor, cut, number, due_ms, holds, version, id = self
        held = ",".join(f"{number}:{until_ms}" for number, until_ms in holds) if holds else ""
        return f"{first} {last} {floor} {cut} {number} {due_ms} {held} {version} {id}"

    @classmethod
    def decode(cls, text: str) -> Self:
        first, last, floor, cut, number, due_ms, held, version, id = text.split(" ", 8)
        pairs = (hold.split(":") for hold in held.split(",")) if held else ()
        holds = tuple((int(number), int(until_ms)) for number, until_ms in pairs) if held else ()
        return cls(int(first), int(last), int(floor), int(cut), int(number), int(due_ms), holds, version, id)


UNKNOWN = State()


def apply(state: State, record: Record, number: int, cut: int = 0) -> State:
    """The key's state after a record about version `number`. Only `begin` changes it a second time.

    `cut` is `Prefixes.cut` for the key.
    """
    if cut > state.cut:
        state = after_cut(state, cut)
    kind = record.kind
    if kind == "begin":
        return State(state.first or number, number, *state[2:])
    if kind == "cancel":
        return _cancel(state)
    held_until_ms = state.held_until(number)
    if held_until_ms is None or held_until_ms == NEVER:
        return state
    if kind == "commit":
        return _commit(state, record, number)
    if kind == "offer":  # For `replace=False`. It withdraws nothing.
        is_taken = state.id and (state.number == number or state.due_ms > record.now_ms)
        return state if is_taken else _with_message(state, record, number)
    if kind == "postpone":
        return _hold(state, number, max(held_until_ms, min(record.due_ms, NEVER)))
    if kind == "move" and state.id and state.number == number:
        return state._replace(due_ms=max(state.due_ms, record.due_ms))
    return state


def after_cut(state: State, cut: int) -> State:
    """A cancel by prefix is one record, so it reaches each key only when that key is next used."""
    return _cancel(state)._replace(cut=cut) if cut > state.cut else state


def _cancel(state: State) -> State:
    return State(state.first, state.last, state.last + 1, state.cut) if state.last else state


def _commit(state: State, record: Record, number: int) -> State:
    if state.floor == number:
        return state
    if state.id and state.number > number:  # Offered while this publish was under way, which replaces it.
        state = _hold(state, state.number, NEVER)
    holds = tuple(hold for hold in state.holds if hold[0] >= number) if state.holds else ()
    first, last, _, cut = state[:4]
    return State(first, last, number, cut, number, record.due_ms, holds, record.version, record.id)


def _with_message(state: State, record: Record, number: int) -> State:
    return state._replace(number=number, due_ms=record.due_ms, version=record.version, id=record.id)


def _hold(state: State, number: int, until_ms: int) -> State:
    holds = sorted({**dict(state.holds), number: until_ms}.items())
    # A key that only ever gets offers has no floor to clear its holds, so its oldest version is forgotten.
    if len(holds) > _MOST_HOLDS and holds[0][0] < state.number:
        state = state._replace(first=holds.pop(0)[0] + 1)
    if until_ms == NEVER and state.number == number:
        state = state._replace(number=0, due_ms=0, version="", id="")
    return state._replace(holds=tuple(holds))


class Prefixes:
    """Cancels by prefix. Each has a number, higher than those of the ones that ended before it."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}
        self._lengths: set[int] = set()

    def add(self, prefix: str, number: int) -> None:
        self.numbers[prefix] = max(number, self.numbers.get(prefix, 0))
        self._lengths.add(len(prefix))

    def cut(self, key: str) -> int:
        """The number of the latest one that covers a key, or 0."""
        return max(self.numbers.get(key[:length], 0) for length in self._lengths) if self._lengths else 0


def began_ms(version: str) -> int:
    """Roughly when a version began. A stream's starts with the time in hex; a store's is microseconds."""
    return int(version[:11], 16) if len(version) > 19 else int(version) // 1000


def tick_time(topic: str, key: str) -> int | None:
    """When a periodic job's tick is, if this is the key of one. Their records are kept only briefly."""
    if not (topic.startswith(JOB_PREFIX) and key.endswith("Z")):
        return None
    try:
        return to_epoch_ms(datetime.fromisoformat(key)) if "T" in key else None
    except ValueError:
        return None
