"""A registered function, with its options."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from mqdelay._model.topic import Topic
from mqdelay._worker.limit import Limit
from mqdelay._worker.message import Message
from mqdelay._worker.retry_waits import RetryWaits
from mqdelay._worker.schedule import Recurrence

T = TypeVar("T")

OnDead: TypeAlias = Callable[[Message[T], BaseException], object]


@dataclass(frozen=True, slots=True)
class Handler:
    group: str
    topic: Topic[Any]
    function: Callable[[Message[Any]], object]
    is_async: bool
    retry_waits: RetryWaits
    concurrency: int
    timeout: float | None
    on_dead: OnDead[Any] | None
    schedule: Recurrence | None
    limits: tuple[Limit, ...]

    def __str__(self) -> str:
        return f"{self.group}:{self.topic.name}"

    @property
    def log_fields(self) -> dict[str, object]:
        return {"group": self.group, "topic": self.topic.name}
