"""The timer wheel, held against the heap."""

from hypothesis import given
from hypothesis import strategies as st

from mqdelay.backends.memory.timers import Heap
from mqdelay.backends.memory.wheel import SLOTS, TICK_MS, Wheel

LAP_MS = SLOTS * TICK_MS
spans = st.one_of(st.integers(0, 3 * TICK_MS), st.integers(0, 3 * LAP_MS), st.just(LAP_MS))
steps = st.lists(st.tuples(st.sampled_from(["add", "add", "discard", "pass", "sleep"]), spans), max_size=80)


@given(start_ms=spans, steps=steps)
def test_the_wheel_gives_what_the_heap_gives_at_the_last_whole_tick(start_ms, steps):
    now_ms, heap, wheel = start_ms, Heap(), Wheel(start_ms)
    for item, (step, span) in enumerate(steps):
        for timers in (heap, wheel):
            if step == "add":
                timers.add(item, now_ms + span)
            elif step == "discard":
                timers.discard(span % (item + 1))
        if step in ("pass", "sleep"):
            now_ms = now_ms + span if step == "pass" else max(now_ms, wheel.next_wake_ms() or 0)
            assert wheel.pop_due(now_ms) == heap.pop_due(now_ms - now_ms % TICK_MS)
            assert wheel.next_wake_ms() is None or wheel.next_wake_ms() > now_ms
        if heap.next_wake_ms() is None:
            assert wheel.next_wake_ms() is None
        else:
            assert wheel.next_wake_ms() < heap.next_wake_ms() + TICK_MS


def test_distant_timers_wake_the_wheel_once_a_lap():
    wheel = Wheel(0)
    for slot in range(SLOTS):
        wheel.add(slot, 100 * LAP_MS + slot * TICK_MS)
    wakes = 1
    while not wheel.pop_due(wheel.next_wake_ms()):
        wakes += 1
    assert wakes == 100
