"""The judge of limits and pauses, on histories that are known to be right or wrong."""

import pytest

from chaos.brakes import RATE, violations
from chaos.history import Deposed, End, History, Paused, Start


def start(at, id="1", worker="one"):
    return Start(at, id, "a", worker, 1, at)


def ran(began, ended, id):
    return [start(began, id), End(ended, id, "a", 1, "done")]


@pytest.mark.parametrize(
    ("events", "broken"),
    [
        ([start(n * 1.001 / RATE, str(n)) for n in range(3 * RATE)], None),
        ([start(0.5 + n * 0.999 / RATE, str(n)) for n in range(RATE + 1)], "over the limit"),
        ([*ran(0, 2, "1"), *ran(1, 4, "2"), *ran(3, 5, "3")], None),
        ([*ran(0, 4, "1"), *ran(1, 4, "2"), *ran(3, 5, "3")], "over the limit"),
        ([start(0, "1"), *ran(6, 7, "1"), *ran(1, 4, "2"), *ran(3, 5, "3")], None),
        ([Paused(0, 20), start(4.9), start(20.1)], None),
        ([Paused(0, 20), start(5.1)], "ran while paused"),
        ([Deposed(0, "one"), start(14, worker="two")], None),
        ([Deposed(0, "one"), start(1), start(16, worker="two")], "slow takeovers"),
    ],
)
def test_only_what_is_wrong_is_found(events, broken):
    found = [kind for kind, cases in violations(History(*events)).items() if cases]
    assert found == ([broken] if broken else [])
