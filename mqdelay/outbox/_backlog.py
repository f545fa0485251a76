from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Backlog:
    """What waits in an outbox for a relay. None means that the database did not answer."""

    rows: int | None = None
    """How many rows are committed and not yet sent, refused ones included."""
    oldest_seconds: float | None = None
    """The age of the oldest of them, or 0 if there are none."""
    refused: int | None = None
    """How many of them cannot be sent. Each has the reason in its `error` column."""
