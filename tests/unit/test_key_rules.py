"""The rules of keys against a model that forgets nothing, and a stream's index against the same model."""

from dataclasses import dataclass

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from pydantic_core import from_json, to_json

from mqdelay._contract.ledger import NEVER, Entry, Record
from mqdelay._model.clock import Clock
from mqdelay.backends.ledger.rules import UNKNOWN, Prefixes, State, after_cut, apply
from mqdelay.backends.rabbitmq.keys import index as index_module
from mqdelay.backends.rabbitmq.keys.index import KeyIndex
from mqdelay.backends.rabbitmq.keys.records import encode

KEYS = ["a", "a%b", "b"]
NOW = 5
TIMES = st.integers(NOW - 3, NOW + 3)
CLOCK = Clock(lambda: NOW * 10**6)
some_version = st.integers(0, 3)


@dataclass
class Version:
    key: str
    name: str
    number: int
    held_until: int = 0
    due_ms: int = 0
    has_ended: bool = False


class Rules(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.versions, self.latest = [], {}
        self.states, self.prefixes, self.place = dict.fromkeys(KEYS, UNKNOWN), Prefixes(), 0
        self.messages, self.whole, self.restored = [], KeyIndex(CLOCK), KeyIndex(CLOCK)

    def write(self, record, number=0):
        self.place += 2
        if record.kind == "cancel-prefix":
            self.prefixes.add(record.key, self.place)
        else:
            cut = self.prefixes.cut(record.key)
            state = apply(self.states[record.key], record, number, cut)
            assert record.kind == "begin" or apply(state, record, number, cut) == state
            self.states[record.key] = State.decode(state.encode())
        self.messages.append((f"writer:{self.place}", to_json(encode(record))))
        self.deliver(self.messages[-1])

    def deliver(self, message):
        for index in (self.whole, self.restored):
            index.add(index.offset + 1, *message)

    def withdraw(self, versions):
        for version in versions:
            version.held_until = NEVER
            if self.latest.get(version.key) is version:
                del self.latest[version.key]

    def recent(self, back):
        return self.versions[-1 - back % len(self.versions)]

    @rule(key=st.sampled_from(KEYS))
    def begin(self, key):
        self.versions.append(version := Version(key, f"{self.place:027x}", self.place + 2))
        self.write(Record("begin", key, version.name), version.number)

    @precondition(lambda self: self.versions)
    @rule(back=some_version, due_ms=TIMES, replace=st.booleans())
    def end_a_publish(self, back, due_ms, replace):
        if (version := self.recent(back)).has_ended:
            return
        version.has_ended, version.due_ms, first = True, due_ms, self.latest.get(version.key)
        kind = "commit" if replace else "offer"
        self.write(Record(kind, version.key, version.name, "an id", due_ms, NOW), version.number)
        if version.held_until == NEVER:
            return
        if replace:
            earlier = [v for v in self.versions if v.key == version.key and v.number < version.number]
            self.withdraw([*earlier, first] if first else earlier)
        if replace or not first or first.due_ms <= NOW:
            self.latest[version.key] = version

    @precondition(lambda self: self.versions)
    @rule(back=some_version, until=TIMES | st.just(NEVER))
    def postpone(self, back, until):
        version = self.recent(back)
        self.write(Record("postpone", version.key, version.name, due_ms=until), version.number)
        version.held_until = max(version.held_until, until)
        if until == NEVER:
            self.withdraw([version])
        elif self.latest.get(version.key) is version and version.due_ms > NOW:
            self.write(Record("move", version.key, version.name, due_ms=until), version.number)
            version.due_ms = max(version.due_ms, until)

    @rule(key=st.sampled_from(KEYS))
    def cancel(self, key):
        self.write(Record("cancel", key))
        self.withdraw([version for version in self.versions if version.key == key])

    @rule(prefix=st.sampled_from(["a", "a%", "%", "b"]))
    def cancel_by_prefix(self, prefix):
        self.write(Record("cancel-prefix", prefix))
        self.withdraw([version for version in self.versions if version.key.startswith(prefix)])

    @precondition(lambda self: self.messages)
    @rule(back=st.integers(0, 9))
    def deliver_a_message_again(self, back):
        self.deliver(self.messages[-1 - back % len(self.messages)])

    @rule(spare_rows=st.sampled_from([0, 1]))
    def restart_from_a_snapshot(self, spare_rows):
        usual, index_module._SPARE_ROWS = index_module._SPARE_ROWS, spare_rows
        parts = from_json(to_json(list(self.restored.export())))
        index_module._SPARE_ROWS = usual
        self.restored.close()
        self.restored = KeyIndex(CLOCK)
        for part in parts:
            self.restored.load(part)

    @invariant()
    def every_version_has_the_models_verdict(self):
        for version in self.versions:
            key, expected = version.key, version.held_until
            assert after_cut(self.states[key], self.prefixes.cut(key)).held_until(version.number) == expected
            assert self.whole.held_until(key, version.name) == expected
            # A snapshot may forget a version, but never misjudge it, and never one that waits.
            is_waiting = self.latest.get(key) is version and version.due_ms > NOW
            assert self.restored.held_until(key, version.name) in (expected, *([] if is_waiting else [None]))

    @invariant()
    def every_key_has_the_models_message(self):
        for key in KEYS:
            latest = self.latest.get(key)
            expected = latest and Entry(key, latest.name, "an id", latest.due_ms)
            assert after_cut(self.states[key], self.prefixes.cut(key)).entry(key) == expected
            assert self.whole.state(key).entry(key) == expected
            if latest and latest.due_ms > NOW:
                assert self.restored.state(key).entry(key) == expected

    def teardown(self):
        self.whole.close()
        self.restored.close()


TestRules = Rules.TestCase
TestRules.settings = settings(max_examples=100, deadline=None, database=None, derandomize=True)


def test_a_key_that_only_gets_offers_keeps_a_bounded_state_and_misjudges_nothing():
    state = UNKNOWN
    for number in range(1, 1200):
        for kind in ("begin", "offer", "postpone"):
            state = apply(state, Record(kind, "7", str(number), "id", number, now_ms=number), number)
    assert len(state.holds) == 1000
    assert [state.held_until(number) for number in (199, 200, 1199)] == [None, 200, 1199]


def test_a_snapshot_holds_no_cancel_by_prefix_and_nothing_that_one_withdrew():
    index, records = KeyIndex(CLOCK), []
    for key in ("a1", "b1"):
        records += [Record("begin", key, key), Record("commit", key, key, "id", NOW + 1)]
    for offset, record in enumerate([*records, Record("cancel-prefix", "a")]):
        index.add(offset, f"writer:{offset + 1}", to_json(encode(record)))
    parts = index.export()
    next(parts)
    index.add(9, "writer:9", to_json(encode(Record("cancel-prefix", "b"))))  # Too late for this snapshot.
    assert {table: [row[0] for row in rows] for table, rows in parts} == {
        "writers": ["writer"],
        "states": ["b1"],
    }
    index.close()
