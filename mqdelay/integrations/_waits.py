"""How long a framework's message has left to wait."""

import math
from datetime import timedelta

from mqdelay.adapters._arguments import wait_left_ms


def wait_left(due_ms: int, delay_ms: float | None) -> timedelta:
    """`delay_ms` is what the user asked for, if not a time. The framework may have connected since."""
    return timedelta(milliseconds=wait_left_ms(due_ms, math.ceil(delay_ms or 0)))
