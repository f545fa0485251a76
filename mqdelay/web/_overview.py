"""The first page: counts, when messages fall due, and the doctor's findings."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime

from starlette.requests import Request
from starlette.responses import Response

from mqdelay import Unsupported
from mqdelay.admin import Finding, GroupStats, PendingList, Stats
from mqdelay.web._jobs import Job
from mqdelay.web._readings import StillReading
from mqdelay.web._rendering import redirect, render
from mqdelay.web._site import Site, site_of

_LABELS = ("Under a minute", "1 to 10 minutes", "10 to 60 minutes", "1 to 24 hours", "1 to 30 days", "Later")
_BOUNDS_SECONDS = (60, 600, 3600, 86_400, 30 * 86_400)
_MOST_KEYED = 2000


@dataclass(frozen=True)
class Bar:
    label: str
    count: int | None
    or_more: bool = False


async def show(request: Request) -> Response:
    site = site_of(request)
    reading = await site.stats()
    stats, keyed = reading.value, None
    if stats.waiting_by_time_left is not None:
        bars = list(map(Bar, _LABELS, stats.waiting_by_time_left.values()))
    else:
        keyed = await _keyed_messages(site)
        bars = [] if keyed is None else _bars_of(keyed)
    return render(
        request,
        "overview",
        stats=stats,
        topics=_groups_by_topic(stats, keyed, site.named_topics),
        bars=bars,
        keyed=keyed,
        keyed_by_topic=Counter(pending.topic for pending in keyed or ()),
        doctor=site.jobs.get("doctor"),
        taken_at=reading.taken_at,
    )


async def run_doctor(request: Request) -> Response:
    site = site_of(request)

    async def examine(_: Job) -> tuple[list[Finding], datetime]:
        async with site.dead_letters_lock:
            return await site.admin.doctor(site.group, site.topic), datetime.now(UTC)

    await site.jobs.start("doctor", "doctor", 0, examine)
    return redirect("./#doctor")


async def _keyed_messages(site: Site) -> PendingList | None:
    """A broker cannot tell when its messages fall due, but their keys' records can."""
    try:
        reading = await site.readings.get(
            "keyed", lambda: site.admin.waiting(site.named_topics, limit=_MOST_KEYED)
        )
    except (Unsupported, StillReading):
        return None
    return reading.value


def _bars_of(soonest: PendingList) -> list[Bar]:
    now = datetime.now(UTC)
    counts = Counter(bisect_left(_BOUNDS_SECONDS, (each.due_at - now).total_seconds()) for each in soonest)
    cut_at = max(counts) if soonest.next else len(_LABELS)
    return [
        Bar(label, None if band > cut_at else counts[band], or_more=band == cut_at)
        for band, label in enumerate(_LABELS)
    ]


def _groups_by_topic(
    stats: Stats, keyed: PendingList | None, named: list[str] | None
) -> dict[str, list[GroupStats]]:
    seen = [*(stats.waiting_by_topic or ()), *(stats.parked_by_topic or ()), *(p.topic for p in keyed or ())]
    topics: dict[str, list[GroupStats]] = {topic: [] for topic in named or seen}
    for group in stats.groups or ():
        topics.setdefault(group.topic, []).append(group)
    return dict(sorted(topics.items()))
