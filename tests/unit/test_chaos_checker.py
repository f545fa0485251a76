"""The checker, on histories that are wrong and on their nearest right neighbours."""

import math

import pytest

from chaos.checker import Checker, leaks, recovery
from chaos.history import (
    Answer,
    Cancel,
    Crash,
    Dead,
    End,
    Fault,
    History,
    Journal,
    Postponement,
    Publish,
    Sample,
    Start,
)


def publish(id="m", at=0, due=10, key=None, outcome="confirmed"):
    return [Publish(at, id, "p", due, key), *([Answer(at + 1, id, outcome)] if outcome else [])]


def cancel(at, key="k", outcome="confirmed"):
    return [Cancel(at, f"c{at}", key), Answer(at + 1, f"c{at}", outcome)]


def ran(id="m", at=10, group="a", attempt=1, taken_at=None, skew=0, verdict="done"):
    start = Start(at, id, group, "w", attempt, at if taken_at is None else taken_at, skew)
    return [start, *([End(at, id, group, attempt, verdict, at + skew + 5)] if verdict else [])]


def broken(events, groups="a"):
    return {kind for kind, cases in Checker(History(*events), groups).violations().items() if cases}


KEYED = publish(key="k")
POSTPONED = [*KEYED, Postponement(9, "m", 20)]
FAILED_ONCE = ran(verdict="retry")
WRONG = {
    "lost": {
        "never ran": publish(),
        "started and never ended": publish() + ran(verdict=None),
        "its retry never came": publish() + FAILED_ONCE,
        "rejected, and not in dead letters": publish() + ran(verdict="reject"),
        "postponed, and never ran": POSTPONED,
        "only another group ran it": publish() + ran(group="b"),
        "cancelled before it was published": cancel(-5) + KEYED,
        "another key was cancelled": KEYED + cancel(2, key="other"),
        "its replacement was not sent": KEYED + publish("n", 2, key="k", outcome="not sent"),
        "a doubtful replacement left neither": KEYED + publish("n", 2, key="k", outcome="unknown"),
        "two at once excuse each other": KEYED + publish("n", 0.5, key="k"),
        "the old one ran instead": KEYED + ran() + publish("n", 11, key="k"),
    },
    "early": {
        "by a microsecond": publish() + ran(at=9.999999),
        "by the worker's slow clock": publish() + ran(at=20, skew=-15),
        "at its old time": POSTPONED + ran(),
        "at the earlier of two new times": [*POSTPONED, Postponement(9.5, "m", 30), *ran(at=20)],
        "a receipt came after it had run": [*KEYED, *ran(), Postponement(11, "m", 20)],
        "by a fast clock, after the receipt": POSTPONED + ran(skew=5),
        "as a duplicate": publish() + ran() + ran(at=9),
        "on its retry": publish() + FAILED_ONCE + ran(at=14, attempt=2),
        "on a retry that nobody asked for": publish() + ran(at=99, attempt=2),
    },
    "missed cancels": {
        "cancelled before it was due": KEYED + cancel(2) + ran(),
        "cancelled while it waited in the worker": KEYED + cancel(8.9) + ran(taken_at=9.8),
        "cancelled while it was overdue": KEYED + cancel(20) + ran(at=30),
        "cancelled between its old time and its new": POSTPONED + cancel(15) + ran(at=20, taken_at=10),
        "cancelled before its retry": KEYED + FAILED_ONCE + cancel(11) + ran(at=15, attempt=2),
        "replaced": KEYED + publish("n", 2, key="k") + ran() + ran("n"),
    },
    "phantoms": {
        "not sent": publish(outcome="not sent") + ran(),
        "refused": publish(outcome="refused") + ran(),
        "not sent, and in dead letters": [
            *publish(outcome="not sent"),
            End(1, "m", "a", 1, "reject"),
            Dead("m", "a", ""),
        ],
        "never published": ran(),
    },
    "healthy dead": {"it completed": [*publish(), *ran(), Dead("m", "a", "its worker died")]},
    "crashes": {"a process exited": [Crash("w", "status 1")]},
}
RIGHT = {
    "on time": publish() + ran(),
    "at its new time": POSTPONED + ran(at=20),
    "postponed, then cancelled": POSTPONED + cancel(15),
    "a fast clock had passed the old time": POSTPONED + ran(at=5, skew=5),
    "twice": publish() + ran() + ran(at=11),
    "on time by the worker's fast clock": publish() + ran(at=5, skew=5),
    "retried": publish() + FAILED_ONCE + ran(at=15, attempt=2),
    "in dead letters": [*publish(), *ran(verdict="reject"), Dead("m", "a", "")],
    "unknown, and never came": publish(outcome="unknown"),
    "its publisher was killed, and it came": publish(outcome=None) + ran(),
    "cancelled": KEYED + cancel(2),
    "replaced": KEYED + publish("n", 2, key="k") + ran("n"),
    "past its check": KEYED + cancel(9.5) + ran(at=11, taken_at=10),
    "a doubtful cancel held": KEYED + cancel(2, outcome="unknown"),
    "a doubtful cancel did not": KEYED + cancel(2, outcome="unknown") + ran(),
    "a doubtful publish landed after the cancel": publish(key="k", outcome="unknown") + cancel(2) + ran(),
    "a doubtful replacement held": KEYED + publish("n", 2, key="k", outcome="unknown") + ran("n"),
}


@pytest.mark.parametrize(("kind", "case"), [(kind, case) for kind in WRONG for case in WRONG[kind]])
def test_a_wrong_history_is_caught(kind, case):
    assert broken(WRONG[kind][case]) == {kind}


@pytest.mark.parametrize("case", RIGHT)
def test_a_right_history_passes(case):
    assert broken(RIGHT[case]) == set()


def test_each_group_must_get_its_copy():
    assert Checker(History(*publish(), *ran()), "ab").lost() == [("m", "b")]


def test_duplicates_and_lateness_are_counted():
    checker = Checker(History(*publish(), *ran(at=12), *ran(at=30), *ran(at=11, group="b")), "ab")
    assert (checker.figures()["duplicates"], checker.greatest_lateness(since=-1)) == (1, 2)


def test_an_urgent_message_is_held_up_from_its_time_or_from_the_end_of_a_fault():
    urgent = [Publish(0, id, "p", due, urgent=True) for id, due in [("m", 10), ("n", 20)]]
    history = History(*urgent, *ran(at=12), *ran(at=90), Fault(15, "kill", 30), *ran("n", at=37))
    assert Checker(history, "a").hold_ups() == {("m", "a"): 2, ("n", "a"): 7}


def test_recovery_takes_a_new_delayed_message_through_every_process():
    old, undelayed = publish() + ran(at=101), publish("u", 101, due=0) + ran("u", 102)
    assert recovery(History(*old, *undelayed), 100, ["p", "w"]) == math.inf
    history = History(*old, *undelayed, *publish("n", 105, due=106), *ran("n", 107))
    assert recovery(history, 100, ["p", "w"]) == 7
    assert recovery(history, 100, ["p", "w", "stuck"]) == math.inf


def test_a_gauge_that_keeps_rising_is_a_leak():
    samples = (Sample(n, "w", {"memory": 50 + min(n, 15), "descriptors": 9 + n // 10}) for n in range(100))
    assert leaks(History(*samples)) == [("w", "descriptors")]


def test_a_line_is_read_only_once_it_is_whole(tmp_path):
    with Journal(tmp_path, "p") as journal:
        journal.write(*publish())
    [path] = tmp_path.iterdir()
    whole, history = path.read_bytes(), History()
    path.write_bytes(whole[:-5])
    assert history.catch_up(tmp_path)[Answer] == []
    path.write_bytes(whole)
    assert history.catch_up(tmp_path)[Publish] + history[Answer] == publish()
