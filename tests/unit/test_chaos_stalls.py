"""A stall excuses only the lateness that it can have caused."""

import math

import pytest

from chaos.checker import Checker, recovery
from chaos.history import Fault, History, Publish, Start, Unforwarded
from chaos.stalls import Stall, stalls_after_restarts

KILL = Fault(990, "kill server", 1000, restarted=True)


def shown(since, until):
    return [Unforwarded(at, ["wait.1s"] if since <= at < until else []) for at in range(1000, 1500, 2)]


def test_a_stall_lasts_until_the_broker_stops_showing_it_or_restarts():
    assert stalls_after_restarts(History(KILL, *shown(1006, 1184))) == [Stall("wait.1s", 1000, 1184)]
    assert stalls_after_restarts(History(KILL, *shown(1006, 9999))) == [Stall("wait.1s", 1000, 1498)]
    again = Fault(1051, "kill server", 1060, restarted=True)
    assert stalls_after_restarts(History(KILL, again, *shown(1006, 1052))) == [Stall("wait.1s", 1000, 1050)]


@pytest.mark.parametrize(
    ("fault", "samples", "ran_at", "late"),
    [
        pytest.param(KILL, shown(1006, 1184), 1181, 0, id="the broker's timer freed it"),
        pytest.param(KILL, shown(1006, 1184), 1214, 30, id="it came long after the stall"),
        pytest.param(KILL, shown(1006, 1184), 1060, 60, id="it came during the stall"),
        pytest.param(KILL, shown(1006, 1030), 1181, 181, id="the stall was short"),
        pytest.param(KILL, shown(0, 0), 1181, 181, id="the broker showed no stall"),
        pytest.param(KILL, shown(1040, 1184), 1181, 181, id="the stall began later"),
        pytest.param(KILL._replace(restarted=False), shown(1006, 1184), 1181, 181, id="nothing restarted"),
    ],
)
def test_lateness_is_counted_from_the_end_of_a_stall_that_explains_it(fault, samples, ran_at, late):
    message = Publish(1000.001, "m", "p", 1000.001, urgent=True)
    history = History(fault, *samples, message, Start(ran_at, "m", "a", "w", 1, ran_at))
    stalls = stalls_after_restarts(history)
    assert Checker(history, "a").hold_ups(stalls) == {("m", "a"): pytest.approx(late, abs=0.01)}
    assert recovery(history, 1000, ["p", "w"], stalls) == late
    assert recovery(history, 1000, ["p", "w", "one that never came back"], stalls) == math.inf
    assert recovery(history, 1000, ["p", "w"]) == ran_at - 1000
