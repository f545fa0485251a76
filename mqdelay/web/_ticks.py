"""Recurring jobs, as their waiting ticks show them."""

import asyncio
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from mqdelay import Pending
from mqdelay.admin import Admin, GroupStats

_JOB_PREFIX = "every."
_MOST_READ = 50
_SECONDS_TO_SCHEDULE = 0.2
"""A healthy job has no tick waiting either, for a moment after each one."""


@dataclass(frozen=True)
class RecurringJob:
    topic: str
    tick: Pending[Any] | None
    """None once it has fallen due, until a worker takes it and schedules the next."""
    group: GroupStats | None = None

    @property
    def name(self) -> str:
        return self.topic.removeprefix(_JOB_PREFIX)


def is_tick(message: Pending[Any]) -> bool:
    return message.topic.startswith(_JOB_PREFIX) and message.id == f"{message.topic}@{message.key}"


def runs_at(message: Pending[Any]) -> datetime:
    """A tick that is over a year off falls due early, only to be renewed. Its key is its true time."""
    return datetime.fromisoformat(message.key or "") if is_tick(message) else message.due_at


async def _next_tick(admin: Admin, topic: str) -> Pending[Any] | None:
    return min(filter(is_tick, await admin.waiting(topic, limit=_MOST_READ)), key=runs_at, default=None)


async def read_jobs(admin: Admin, topics: list[str], groups: list[GroupStats]) -> list[RecurringJob]:
    """The overdue first, and then the soonest."""
    group_of, jobs = {group.topic: group for group in groups}, []
    for topic in sorted({*topics, *group_of}):
        if topic.startswith(_JOB_PREFIX):
            jobs.append(RecurringJob(topic, await _next_tick(admin, topic), group_of.get(topic)))
    if groups:  # The key records of a retired job outlast its group.
        jobs = [job for job in jobs if job.tick or job.group]
    if not all(job.tick for job in jobs):
        await asyncio.sleep(_SECONDS_TO_SCHEDULE)
        jobs = [replace(job, tick=job.tick or await _next_tick(admin, job.topic)) for job in jobs]
    return sorted(jobs, key=lambda job: runs_at(job.tick).timestamp() if job.tick else 0)
