"""Cancels by prefix that take several steps, and so can be overtaken."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

T = TypeVar("T")


class Sweeps(Generic[T]):
    """A later call on a key does not wait for a sweep. The key is withdrawn early, and then passed by."""

    def __init__(self, withdraw: Callable[[str, str], T]) -> None:
        self._withdraw = withdraw
        self._running: dict[object, tuple[str, str, dict[str, T]]] = {}

    @contextmanager
    def running(self, topic: str, prefix: str) -> Iterator[dict[str, T]]:
        """Gives the keys to pass by, each with what `withdraw` returned. More are added as it runs."""
        token, overtaken = object(), dict[str, T]()
        self._running[token] = topic, prefix, overtaken
        try:
            yield overtaken
        finally:
            del self._running[token]

    def overtake(self, topic: str, key: str) -> T | None:
        """Call it before using a key. It withdraws the key for each sweep that may not have reached it."""
        result = None
        for its_topic, prefix, overtaken in self._running.values():
            if its_topic == topic and key.startswith(prefix):
                if key not in overtaken:
                    overtaken[key] = self._withdraw(topic, key)
                result = overtaken[key]
        return result
