"""How many messages a consumer holds beyond those that it can start."""

_MOST_MESSAGES = 256
_MOST_EARLY_MESSAGES = 8192
# For a handler that costs less than its share of a round trip. It gets through these in 0.1 s.
_MOST_BRIEF_MESSAGES = 1024
_BRIEF_SECONDS = 0.0001
_MOST_BYTES = 8 * 1024 * 1024
_QUICK_RUNS_TO_START = 32
_QUICK_RUNS_TO_RESIZE = 1024
LONGEST_WAIT_SECONDS = 1.0


class ReadAhead:
    """None at first, so that nothing waits here while another worker is free.

    A consumer reads ahead once its handler has proved quick, or once messages that are not due yet have
    filled it. It stops when a message is kept waiting.
    Each method that may change `count` returns whether it did.
    """

    def __init__(self, concurrency: int) -> None:
        self.count = 0
        self._room_for_early = 0
        self._quick_seconds = LONGEST_WAIT_SECONDS / 2 * concurrency / _MOST_MESSAGES
        self._quick_runs = 0
        self._quick_bytes = 0
        self._spent_seconds = 0.0

    def note_run(self, seconds: float, size: int) -> bool:
        if seconds >= self._quick_seconds:
            return self._set(self.count)
        self._quick_runs += 1
        self._quick_bytes += size
        self._spent_seconds += seconds
        has_started = self.count > self._room_for_early
        if self._quick_runs < (_QUICK_RUNS_TO_RESIZE if has_started else _QUICK_RUNS_TO_START):
            return False
        is_brief = has_started and self._spent_seconds < self._quick_runs * _BRIEF_SECONDS
        most = _MOST_BRIEF_MESSAGES if is_brief else _MOST_MESSAGES
        fitting = _fitting(self._quick_bytes // self._quick_runs)
        return self._set(max(self._room_for_early, min(most, fitting)))

    def note_early(self, early: int, mean_size: int) -> bool:
        """The consumer is full, and `early` of its messages are not due yet."""
        room = min(2 * early, _MOST_EARLY_MESSAGES, _fitting(mean_size))
        if room <= self.count:
            return False
        self._room_for_early = room
        return self._set(room)

    def note_waiting(self, total_bytes: int, last_size: int) -> bool:
        """Bodies may grow at any time, and must not fill the memory before the next resize."""
        return (
            total_bytes > _MOST_BYTES and _fitting(last_size) < self.count and self._set(_fitting(last_size))
        )

    def stop(self) -> bool:
        return self._set(0)

    def _set(self, count: int) -> bool:
        changed = count != self.count
        self._room_for_early = min(self._room_for_early, count)
        self.count, self._quick_runs, self._quick_bytes, self._spent_seconds = count, 0, 0, 0.0
        return changed


def _fitting(size: int) -> int:
    """A power of two, so that sizes which vary a little change nothing."""
    return max(1, _MOST_BYTES >> max(size - 1, 0).bit_length())
