"""A pause is a message that stays in its group's queue. Readers take turns, and give back what they read.

Resuming only acks, so it works during an alarm, when the broker accepts no publish.
"""

import asyncio
import json
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from mqdelay._contract.controls import Pause
from mqdelay._model.errors import Unavailable
from mqdelay._runtime.backoff import Backoff
from mqdelay._runtime.deadlines import deadline
from mqdelay.backends.rabbitmq.transport.connector import Connector
from mqdelay.backends.rabbitmq.transport.reader import Reader, Received

_LONGEST_PAUSE_SECONDS = 0.25
_PATIENCE_SECONDS = 1.0
_MOST_NOTES = 2000  # What a quorum queue lets one consumer hold.


class Note(NamedTuple):
    id: str
    topic: str | None
    end_ms: int | None
    throttled: bool

    def encode(self) -> bytes:
        return json.dumps(self._asdict()).encode()

    @classmethod
    def decode(cls, body: bytes) -> "Note | None":
        try:
            fields = json.loads(body)
        except (ValueError, RecursionError):
            return None
        match fields:
            case {
                "id": str(id),
                "topic": str() | None as topic,
                "end_ms": int() | None as end_ms,
                "throttled": bool(throttled),
            }:
                return cls(id, topic, end_ms, throttled)
        return None


Choose = Callable[[Sequence[Note]], Iterable[Note]]


def in_force(notes: Iterable[Note], now_ms: int) -> list[Pause]:
    """The longest of each topic and kind."""
    return [
        Pause(note.topic, None if note.end_ms is None else note.end_ms - now_ms, note.throttled)
        for note in _longest(notes, now_ms)
    ]


async def read_notes(
    connector: Connector, queue: str, now_ms: Callable[[], int], to_delete: Choose = lambda _: ()
) -> list[Note]:
    """All that the queue holds, once those that are over, and those that `to_delete` picks, are gone."""
    backoff = Backoff(_LONGEST_PAUSE_SECONDS)
    async with deadline(connector.timeout, f"the queue {queue!r}"):
        while True:
            channel = await connector.retry(connector.channel)
            taken: list[Received] = []
            reader = Reader(channel, queue, taken.append)
            try:
                if await _take_all(reader, taken):
                    found = [(received, Note.decode(received.body)) for received in taken]
                    notes = [note for _, note in found if note]
                    doomed = {*to_delete(notes), *_spent(notes, now_ms()), None}
                    if not (deleted := [received for received, note in found if note in doomed]):
                        return notes
                    for received in deleted:  # An ack has no answer, so the next round makes sure.
                        received.ack()
            except Unavailable:
                pass
            finally:
                await reader.close()
            await backoff.pause()


async def _take_all(reader: Reader, taken: list[Received]) -> bool:
    """False if another reader got in the way."""
    channel, queue = reader.channel, reader.queue
    expected, consumers = await channel.count(queue, _PATIENCE_SECONDS)
    if consumers:
        return False
    await reader.start(_MOST_NOTES)
    # A queue that has no leader reports zeros, so this also shows that it is answering.
    if (await channel.count(queue, _PATIENCE_SECONDS)).consumers != 1:
        return False
    async with deadline(_PATIENCE_SECONDS, queue):  # Another reader may have deleted one since the count.
        while len(taken) < min(expected, _MOST_NOTES):
            await asyncio.sleep(0.002)
    return True


def _longest(notes: Iterable[Note], now_ms: int) -> list[Note]:
    ordered = sorted(notes, key=lambda note: (note.end_ms is None, note.end_ms or 0, note.id))
    latest = {(note.topic, note.throttled): note for note in ordered}
    return [note for note in latest.values() if note.end_ms is None or note.end_ms > now_ms]


def _spent(notes: Sequence[Note], now_ms: int) -> list[Note]:
    """An operator's shorter pause is not spent, since it is about to replace the longer one."""
    longest = _longest(notes, now_ms)
    return [
        note
        for note in notes
        if note not in longest and (note.throttled or (note.end_ms is not None and note.end_ms <= now_ms))
    ]
