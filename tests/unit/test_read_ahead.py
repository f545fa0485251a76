"""How much a worker holds beyond what it can start."""

import pytest

from mqdelay._runtime.read_ahead import ReadAhead


@pytest.mark.parametrize(("size", "count"), [(100, 256), (100_000, 64), (1_000_000, 8)])
def test_it_is_bounded_in_bytes(size, count):
    ahead = ReadAhead(concurrency=64)
    for _ in range(32):
        ahead.note_run(0.001, size)
    assert ahead.count == count


def test_it_shrinks_as_soon_as_large_bodies_pile_up():
    ahead = ReadAhead(concurrency=64)
    for _ in range(32):
        ahead.note_run(0.001, 100)
    assert not ahead.note_waiting(1_000_000, 1_000_000)
    assert ahead.note_waiting(9_000_000, 1_000_000) and ahead.count == 8


def test_early_messages_get_room_until_a_message_is_kept_waiting():
    ahead = ReadAhead(concurrency=64)
    assert ahead.note_early(500, 100) and ahead.count == 1000
    assert not any(ahead.note_run(0.001, 100) for _ in range(2000))
    assert ahead.stop() and ahead.count == 0
    assert ahead.note_early(500, 1_000_000) and ahead.count == 8


@pytest.mark.parametrize(
    ("seconds", "size", "count"), [(1e-5, 100, 1024), (1e-3, 100, 256), (1e-5, 100_000, 64)]
)
def test_it_goes_further_only_after_many_brief_runs(seconds, size, count):
    ahead = ReadAhead(concurrency=64)
    for _ in range(32 + 1023):
        ahead.note_run(seconds, size)
    assert ahead.count <= 256
    ahead.note_run(seconds, size)
    assert ahead.count == count
