"""What the pages share."""

import asyncio
import logging
from typing import Any, cast

from starlette.exceptions import HTTPException
from starlette.requests import Request

from mqdelay import Client, Topic, Worker
from mqdelay.admin import Admin, Stats
from mqdelay.web._backlogs import Backlogs
from mqdelay.web._operations import Operations
from mqdelay.web._readings import Reading, Readings

_log = logging.getLogger("mqdelay.web")


class Site:
    def __init__(
        self, client: Client, group: str | Worker | None, topic: str | Topic[Any] | None, allow_changes: bool
    ) -> None:
        self.client = client
        self.admin = Admin(client)
        self.address = repr(client).partition(" ")[2].removesuffix(">")  # It has no login and no options.
        self.group = group
        self.worker = group if isinstance(group, Worker) else None
        self.topic = topic.name if isinstance(topic, Topic) else topic
        self.allow_changes = allow_changes
        self.readings = Readings()
        self.operations = Operations()
        self.backlogs = Backlogs()
        self.dead_letters_lock = asyncio.Lock()
        """A broker does not count the dead letters that are being read, so the two take turns."""

    @property
    def named_topics(self) -> list[str] | None:
        """None for all."""
        if self.topic:
            return [self.topic]
        return list(self.worker.topics) if self.worker else None

    async def stats(self) -> Reading[Stats]:
        async def count() -> Stats:
            async with self.dead_letters_lock:
                stats = await self.admin.stats(self.group, self.topic, estimate=True)
            self.backlogs.note(stats)
            return stats

        return await self.readings.get("stats", count)

    async def close(self) -> None:
        await self.operations.close()
        await self.readings.close()


def site_of(request: Request) -> Site:
    return cast(Site, request.app.state.site)


def site_to_change(request: Request) -> Site:
    if not (site := site_of(request)).allow_changes:
        raise HTTPException(403, "This page is read-only, so nothing was changed")
    return site


def log_change(request: Request, change: str) -> None:
    _log.info("A visitor at %s %s", request.client.host if request.client else "an unknown address", change)
