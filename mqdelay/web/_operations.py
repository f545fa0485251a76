"""Work that may outlast its request: a replay, a drop or the doctor."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

_ANSWER_WITHIN_SECONDS = 1
_MOST_KEPT = 32


class Operation:
    def __init__(
        self, kind: str, total: int, work: Callable[["Operation"], Coroutine[Any, Any, Any]]
    ) -> None:
        self.kind = kind
        self.total = total
        self.done = 0
        self.result: Any = None
        self.error: str | None = None
        self.task = asyncio.create_task(self._run(work))

    @property
    def running(self) -> bool:
        return not self.task.done()

    def advance(self, _: object) -> None:
        self.done += 1

    async def _run(self, work: Callable[["Operation"], Coroutine[Any, Any, Any]]) -> None:
        try:
            self.result = await work(self)
        except Exception as error:  # No request is left to raise it in.
            self.error = str(error) or type(error).__name__


class Operations(dict[str, Operation]):
    async def start(
        self, id: str, kind: str, total: int, work: Callable[[Operation], Coroutine[Any, Any, Any]]
    ) -> None:
        """Start it, unless it is running already, and give it a moment to finish."""
        if id not in self or not self[id].running:
            self.pop(id, None)
            self[id] = Operation(kind, total, work)
        task = self[id].task
        for old in [id for id, operation in self.items() if not operation.running][:-_MOST_KEPT]:
            del self[old]
        await asyncio.wait([task], timeout=_ANSWER_WITHIN_SECONDS)

    @property
    def running(self) -> list[Operation]:
        return [operation for operation in self.values() if operation.running]

    async def close(self) -> None:
        tasks = [operation.task for operation in self.running]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
