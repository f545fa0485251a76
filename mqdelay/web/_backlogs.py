"""Noticing a backlog that does not shrink. To a server, a worker whose handlers hang is like any other."""

from datetime import UTC, datetime, timedelta

from mqdelay.admin import GroupStats, Stats

_STANDING_AFTER = timedelta(seconds=15)
_LONGEST_GAP = timedelta(minutes=1)


class Backlogs:
    def __init__(self) -> None:
        self._seen: dict[tuple[str, str], tuple[int, datetime]] = {}
        self._seen_at = datetime.now(UTC)

    def note(self, stats: Stats) -> None:
        now = datetime.now(UTC)
        before = self._seen if now - self._seen_at < _LONGEST_GAP else {}  # It may have emptied unseen.
        self._seen, self._seen_at = {}, now
        for group in stats.groups or ():
            if group.ready and not (group.paused or group.limited):
                ready, since = before.get((group.group, group.topic), (0, now))
                self._seen[group.group, group.topic] = group.ready, since if group.ready >= ready else now

    def standing_since(self, group: GroupStats) -> datetime | None:
        _, since = self._seen.get((group.group, group.topic), (0, None))
        return since if since and self._seen_at - since >= _STANDING_AFTER else None
