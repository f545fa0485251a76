"""Judges a history by the promises of limits and pauses. It imports nothing of mqdelay."""

import math
from collections import defaultdict
from itertools import accumulate, pairwise

from chaos.history import Deposed, End, History, Paused, Start

RATE, AT_ONCE = 100, 2
PAUSE_WITHIN_SECONDS, TAKE_OVER_WITHIN_SECONDS = 5, 15


def violations(history: History) -> dict[str, list]:
    starts = sorted(history[Start])
    return {
        "over the limit": [*_over_the_rate(starts), *_over_at_once(history)],
        "ran while paused": [
            start
            for pause in history[Paused]
            for start in starts
            if pause.at + PAUSE_WITHIN_SECONDS < start.at < pause.until
        ],
        "slow takeovers": [item for item in takeovers(history).items() if item[1] > TAKE_OVER_WITHIN_SECONDS],
    }


def takeovers(history: History) -> dict[Deposed, float]:
    """The seconds until another worker started a message."""
    return {
        deposed: min(
            (s.at - deposed.at for s in history[Start] if s.at > deposed.at and s.worker != deposed.worker),
            default=math.inf,
        )
        for deposed in history[Deposed]
    }


def _over_the_rate(starts: list[Start]) -> list[Start]:
    return [late for early, late in zip(starts, starts[RATE:], strict=False) if late.at - early.at < 1]


def _over_at_once(history: History) -> list[Start]:
    """An attempt whose worker was killed has no end, and is not counted."""
    attempts = defaultdict(list)
    for event in [*history[Start], *history[End]]:
        attempts[event.id, event.attempt].append(event)
    steps = []
    for events in attempts.values():
        for start, end in pairwise(sorted(events, key=lambda event: event.at)):
            if isinstance(start, Start) and isinstance(end, End):
                steps += [(start.at, 1, start), (end.at, -1, start)]
    steps.sort()
    running = accumulate(step for _, step, _ in steps)
    return [
        start for (_, step, start), count in zip(steps, running, strict=True) if step > 0 and count > AT_ONCE
    ]
