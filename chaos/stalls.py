"""The rungs that a restart of RabbitMQ stalled, and how much lateness that accounts for."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from chaos.history import Fault, History, Unforwarded

RETRY_SECONDS = 180
"""A stock broker tries again this often, and skips what it last tried less long ago."""
LAG_SECONDS = 20
"""How long after a restart the management API may first show a stall."""
STOCK_STALL_SECONDS = 2 * RETRY_SECONDS + LAG_SECONDS
FREED_STALL_SECONDS = 45
"""The limit where the broker is tuned, or a worker can end the stall."""


class Stall(NamedTuple):
    rung: str
    at: float
    """When the restart was over."""
    until: float

    @property
    def seconds(self) -> float:
        return self.until - self.at


def stalls_after_restarts(history: History) -> list[Stall]:
    """Each lasts for as long as the broker shows it without a break, or until the next restart."""
    restarts = sorted(fault for fault in history[Fault] if fault.restarted)
    stalls = []
    for restart in restarts:
        end = min((later.at for later in restarts if later.at > restart.at), default=inf)
        samples = sorted(sample for sample in history[Unforwarded] if restart.healed_at <= sample.at < end)
        first = [sample for sample in samples if sample.at <= restart.healed_at + LAG_SECONDS]
        for rung in sorted({rung for sample in first for rung in sample.rungs}):
            since = max(sample.at for sample in first if rung in sample.rungs)
            clear = (sample.at for sample in samples if sample.at > since and rung not in sample.rungs)
            stalls.append(Stall(rung, restart.healed_at, next(clear, samples[-1].at)))
    return stalls


def excused_until(stalls: Sequence[Stall], delivered_at: float) -> float:
    """Until when a delivery may have been waiting for the broker's timer.

    A stall that ended before that timer, or a delivery that came before it, has no such excuse.
    """
    ends = [(stall, min(stall.until, delivered_at)) for stall in stalls]
    return max((end for stall, end in ends if end >= stall.at + RETRY_SECONDS - LAG_SECONDS), default=-inf)
