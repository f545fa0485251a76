"""Working through a list several items at a time, so that their round trips overlap."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterator
from itertools import takewhile
from typing import TypeVar

T = TypeVar("T")

_MOST_LANES = 32
# A lane may hold a few AMQP channels, and a connection that has one for each item must be enough.
_FEWEST_ITEMS_IN_A_LANE = 4


async def in_lanes(
    items: Collection[T], lane: Callable[[Iterator[T]], Awaitable[object]], most: int = _MOST_LANES
) -> None:
    """Run up to `most` calls of `lane` at once, which take their items from one shared iterator.

    After an error no more items are given out. It is raised once the other lanes have ended.
    """
    errors: list[Exception] = []
    remaining = takewhile(lambda _: not errors, items)

    async def run() -> None:
        try:
            await lane(remaining)
        except Exception as error:
            errors.append(error)

    if (count := min(most, len(items) // _FEWEST_ITEMS_IN_A_LANE)) > 1:
        async with asyncio.TaskGroup() as group:
            lanes = [group.create_task(run()) for _ in range(count)]
        for task in lanes:
            task.result()  # The group takes a lane that was cancelled on its own for finished.
    elif items:
        await run()
    if errors:
        raise errors[0]


async def for_each(items: Collection[T], call: Callable[[T], Awaitable[object]]) -> None:
    """`in_lanes`, for calls that share nothing."""

    async def lane(remaining: Iterator[T]) -> None:
        for item in remaining:
            await call(item)

    await in_lanes(items, lane)
