"""`Limit`, as users write it."""

import re
import reprlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from mqdelay._model.durations import to_ms
from mqdelay._model.errors import InvalidArgument
from mqdelay._worker.functions import check_function, is_async
from mqdelay._worker.message import Message

MAX_CONCURRENCY = 10_000

_RATE = re.compile(r"\s*(\d{1,3}(?:[,_]\d{3}){1,3}|\d{0,12}\.?\d{1,12})\s*(?:/|per\s)\s*(\S.*)", re.I | re.A)
_RATE_EXAMPLES = "write it as '20/s', '600/m' or '100/15m'"


class Limit:
    """How fast a group may start a topic's messages, across all of its processes.

    `rate` is the most starts in any stretch of time, such as "20/s", "600/m" or "100/15m". Starts are spaced
    evenly, and retries count. `at_once` is the most attempts that run together.

    `per` is a quick, plain function of the message. Each value that it returns, such as a customer's id, has
    an allowance of its own. If it raises, that attempt fails.

    One process at a time runs a limited topic, and the others stand by.
    """

    def __init__(
        self,
        rate: str | None = None,
        *,
        at_once: int | None = None,
        per: Callable[[Message[Any]], Hashable] | None = None,
    ) -> None:
        if rate is None and at_once is None:
            raise InvalidArgument("a Limit needs rate=, at_once= or both, as in Limit(rate='20/s')")
        if at_once is not None:
            check_concurrency("at_once", at_once)
        if per is not None:
            if not callable(per) or is_async(per):
                raise InvalidArgument("per= takes a plain function, as in lambda message: message.key")
            check_function(per, "per=", 1, "one argument, the message")
        self.rate = rate
        self.at_once = at_once
        self.per = per
        self._starts, self._seconds = (1.0, 0.0) if rate is None else _read_rate(rate)

    def __repr__(self) -> str:
        given = {"rate": self.rate, "at_once": self.at_once, "per": self.per}
        return f"Limit({', '.join(f'{name}={value!r}' for name, value in given.items() if value)})"


def as_limits(limit: Limit | Sequence[Limit] | None) -> tuple[Limit, ...]:
    """Those with `per` come first, so that no message holds the topic's turn while it waits for its own."""
    limits: Sequence[Any] = [] if limit is None else limit if isinstance(limit, list | tuple) else [limit]
    if not all(isinstance(each, Limit) for each in limits):
        raise InvalidArgument("limit= takes a Limit or a list of them, as in limit=Limit(rate='20/s')")
    return tuple(sorted(limits, key=lambda each: each.per is None))


def check_concurrency(name: str, count: object) -> None:
    if not (isinstance(count, int) and 0 < count <= MAX_CONCURRENCY):
        raise InvalidArgument(f"{name}= takes a whole number from 1 to {MAX_CONCURRENCY:,}")


def _read_rate(rate: str) -> tuple[float, float]:
    """A number of starts, and the seconds that they take."""
    if not (isinstance(rate, str) and (parts := _RATE.fullmatch(rate))):
        raise InvalidArgument(f"{reprlib.repr(rate)} is not a rate: {_RATE_EXAMPLES}")
    starts, period = float(parts[1].replace(",", "")), parts[2]
    try:
        seconds = to_ms(f"1{period}" if period[0].isalpha() else period) / 1000
    except InvalidArgument as error:
        raise InvalidArgument(f"cannot read the rate {reprlib.repr(rate)}: {error}") from None
    if not (starts and seconds):
        raise InvalidArgument(f"the rate {rate!r} has a zero in it: to stop a topic, use `mqdelay pause`")
    return starts, seconds
