"""The gauges of several processes, which the supervisor asks for when it is scraped."""

import threading
import time
from contextlib import suppress
from weakref import WeakSet

from mqdelay._runner.processes import Child, Children
from mqdelay.monitoring._gauges import WAIT_SECONDS, Sample

_ANSWER_SECONDS = WAIT_SECONDS + 1


class SharedGauges:
    """Every child tells of its own attempts, and only one of them asks the server for its counts."""

    def __init__(self, children: Children) -> None:
        self._children = children
        self._reading = threading.Lock()
        self._unanswered: WeakSet[Child] = WeakSet()

    def read(self) -> list[Sample]:
        with self._reading:
            children = [child for child in self._children.alive if child.connected.is_set()]
            counter = next((child for child in children if child.responsive), None)
            asked = [child for child in children if self._ask(child, ask_server=child is counter)]
            deadline = time.monotonic() + _ANSWER_SECONDS
            return [sample for child in asked for sample in self._answer(child, deadline)]

    def _ask(self, child: Child, ask_server: bool) -> bool:
        """A child cannot answer while a handler holds the GIL, and is not asked again until it has."""
        self._answer(child, deadline=0)  # An answer that came too late.
        if child in self._unanswered:
            return False
        self._unanswered.add(child)
        with suppress(OSError):
            child.scrapes.send(ask_server)
        return True

    def _answer(self, child: Child, deadline: float) -> list[Sample]:
        with suppress(EOFError, OSError):  # It has just ended.
            if child.scrapes.poll(max(deadline - time.monotonic(), 0)):
                samples: list[Sample] = child.scrapes.recv()
                self._unanswered.discard(child)
                return samples
        return []
