"""The first page: counts, when messages fall due, and the doctor's findings."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime

from starlette.requests import Request
from starlette.responses import Response

from mqdelay import Unsupported
from mqdelay.admin import Finding, GroupStats, Stats
from mqdelay.web._operations import Operation
from mqdelay.web._readings import PageNotReady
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


@dataclass(frozen=True)
class Keyed:
    """A topic's soonest messages that have a key."""

    bands: Counter[int]
    has_more: bool


async def show(request: Request) -> Response:
    site = site_of(request)
    reading = await site.stats()
    stats, keyed = reading.value, None
    if site.admin.is_broker:
        keyed = await _keyed_messages(site)
        bars = [] if keyed is None else _bars_of(list(keyed.values()))
    else:
        bars = list(map(Bar, _LABELS, (stats.waiting_by_time_left or {}).values()))
    return render(
        request,
        "overview",
        stats=stats,
        topics=_groups_by_topic(stats, keyed or (), site.named_topics),
        bars=bars,
        keyed=keyed,
        doctor=site.operations.get("doctor"),
        taken_at=reading.taken_at,
    )


async def run_doctor(request: Request) -> Response:
    site = site_of(request)

    async def examine(_: Operation) -> tuple[list[Finding], datetime]:
        async with site.dead_letters_lock:
            return await site.admin.doctor(site.group, site.topic), datetime.now(UTC)

    await site.operations.start("doctor", "doctor", 0, examine)
    return redirect(request, "./#doctor")


async def _keyed_messages(site: Site) -> dict[str, Keyed] | None:
    """A broker cannot tell when its messages fall due, but their keys' records can."""

    async def read() -> dict[str, Keyed]:
        found = {}
        for topic in site.named_topics or await site.admin.topics():
            if soonest := await site.admin.waiting(topic, limit=_MOST_KEYED):
                now = datetime.now(UTC)
                seconds = ((each.due_at - now).total_seconds() for each in soonest)
                bands = Counter(bisect_left(_BOUNDS_SECONDS, left) for left in seconds)
                found[topic] = Keyed(bands, has_more=bool(soonest.next))
        return found

    try:
        return (await site.readings.get("keyed", read)).value
    except (Unsupported, PageNotReady):
        return None


def _bars_of(topics: list[Keyed]) -> list[Bar]:
    counts = sum((topic.bands for topic in topics), Counter[int]())
    cut_at = min((max(topic.bands) for topic in topics if topic.has_more), default=len(_LABELS))
    return [
        Bar(label, counts[band]) if band < cut_at else Bar(label, counts[band] or None, bool(counts[band]))
        for band, label in enumerate(_LABELS)
    ]


def _groups_by_topic(
    stats: Stats, keyed: Iterable[str], named: list[str] | None
) -> dict[str, list[GroupStats]]:
    seen = [*(stats.waiting_by_topic or ()), *(stats.parked_by_topic or ()), *keyed]
    topics: dict[str, list[GroupStats]] = {topic: [] for topic in named or seen}
    for group in stats.groups or ():
        topics.setdefault(group.topic, []).append(group)
    return dict(sorted(topics.items()))
