"""mqdelay's ladder, worked out by hand for the bare clients. `mqdelay setup` declares it."""

from functools import cache

ROUTING_KEY = "bench"
READY_QUEUE = "mqdelay.ready.bench:bench"
_LEVELS = {"10ms": 10, "100ms": 10, "1s": 10, "10s": 6, "1m": 10, "10m": 6, "1h": 6, "6h": 4, "1d": 10}


def route(wait_ms: int) -> tuple[str, dict[str, str]]:
    """The exchange and the headers."""
    return _route(-(-wait_ms // 10))


@cache
def _route(steps: int) -> tuple[str, dict[str, str]]:
    exchange, headers = None, {"mqdelay-to": "topics"}
    for level, base in _LEVELS.items():
        if not steps:
            if exchange:
                headers[f"mqdelay-{level}"] = "end"
            break
        steps, digit = divmod(steps, base)
        if digit or exchange:
            exchange = exchange or f"mqdelay.level.{level}"
            headers[f"mqdelay-{level}"] = str(digit or "skip")
    return exchange or "mqdelay.due", headers
