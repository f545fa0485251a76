"""The store's calls, each one run of `store.lua`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic_core import from_json, to_json

from mqdelay._contract.admin import TIME_LEFT_BOUNDS_MS, Finding, GroupStats
from mqdelay._model.envelope import Inbox
from mqdelay.backends.leases.store import (
    BATCH_BYTES,
    BATCH_SIZE,
    KEY_PAGE_SIZE,
    NOTICE_MS,
    UNATTENDED_MS,
    Copy,
    Lease,
    NewMessage,
    Notify,
    Reply,
    Request,
    StoreCounts,
    Stored,
    soonest,
    topic_key,
)
from mqdelay.backends.redis.diagnosis import diagnose
from mqdelay.backends.redis.server import Script, Server
from mqdelay.backends.redis.wake_ups import WakeUps

_SCRIPT = Script("store")
_KEYS = ("meta", "inboxes", "schedule", "copies", "records", "keyed")


class RedisStore:
    waits_for_disk = False

    def __init__(self, server: Server, by_expiry: bool) -> None:
        self._server = server
        self._wake_ups = WakeUps(server, by_expiry)
        self._keys = [server.prefix + name for name in _KEYS]

    async def connect(self) -> None:
        await self._server.connect()

    def clone(self) -> "RedisStore":
        return RedisStore(self._server.clone(), by_expiry=False)

    async def declare_some(self, inboxes: Sequence[Inbox]) -> bool:
        notices = self._notices({inbox.topic: 0 for inbox in inboxes})
        declared, _ = await self._run("declare_some", inboxes=inboxes, **notices)
        return bool(declared)

    async def restore(self, inboxes: Sequence[Inbox]) -> None:
        await self._run("restore", inboxes=inboxes)

    async def write(
        self,
        withdrawals: Sequence[tuple[str, str]],
        messages: Sequence[NewMessage],
        offers: Sequence[NewMessage] = (),
    ) -> Sequence[bytes | None]:
        every = [*messages, *offers]
        waits = soonest(every)
        refused, found = await self._run(
            "write",
            records=[message.record for message in every],
            alarms=waits,
            withdrawals=[topic_key(topic, key) for topic, key in withdrawals],
            messages=[(topic, key or "", wait_ms) for topic, key, wait_ms, _ in every],
            offers=len(offers),
            **self._notices(waits),
        )
        by_position = dict(zip(refused, found, strict=True))
        return [by_position.get(position + 1) for position in range(len(offers))]

    async def find(self, topic: str, key: str) -> Stored | None:
        found = _stored(*await self._run("find", topic=topic, key=topic_key(topic, key)))
        return found[0] if found else None

    async def keys_starting(self, start: str, cursor: str | None) -> tuple[Sequence[str], str | None]:
        (keys, cursor), _ = await self._run(
            "keys_starting", start=start, cursor=cursor or "0", limit=KEY_PAGE_SIZE
        )
        return list(keys), None if cursor == "0" else cursor

    async def reschedule(self, copy: int, message: NewMessage) -> bool:
        moved, _ = await self._run(
            "reschedule",
            records=[message.record],
            alarms=[message.topic],
            id=f"{copy:016}",
            topic=message.topic,
            key=message.topic_key,
            wait=message.wait_ms,
            **self._notices(soonest([message])),
        )
        return bool(moved)

    async def topics(self) -> Sequence[str]:
        return list((await self._run("topics"))[0])

    async def waiting(
        self, topic: str, group: str | None, after: tuple[int, int], until_ms: int, limit: int
    ) -> Sequence[Stored]:
        page = await self._run(
            "waiting",
            topic=topic,
            group=group or "",
            after_ms=after[0],
            after_id=f"{after[1]:016}",
            until_ms=until_ms,
            limit=limit,
        )
        return _stored(*page)

    async def exchange(self, request: Request) -> Reply:
        answer, records = await self._run(
            "exchange",
            records=[successor.record for successor in request.successors],
            alarms=[request.inbox.topic],
            **request.inbox._asdict(),
            acks=_columns(request.acks),
            successors=_columns([successor.lease for successor in request.successors]),
            fates=[(successor.wait_ms, successor.dead) for successor in request.successors],
            renewals=_columns(request.renewals),
            claims=request.claims,
            lease_ms=request.lease_ms,
            token=str(request.token),
            **self._notices(request.soonest()),
        )
        claimed = list(answer["claimed"])  # Lua writes an empty list as an empty object.
        return Reply(
            lost=list(set(request.renewals) - _chosen(request.renewals, answer["renewed"])),
            claimed=[
                Copy(Lease(int(id), request.token), int(handouts), record)
                for id, handouts, record in zip(claimed[::2], claimed[1::2], records, strict=True)
            ],
            wait_ms=answer.get("wait"),
            groups=frozenset(answer["groups"]),
        )

    async def undo_claim(self, request: Request) -> None:
        await self._run("undo_claim", **request.inbox._asdict(), token=str(request.token))

    async def leased_copy(self, inbox: Inbox, copy: int) -> Copy | None:
        token, records = await self._run("leased_copy", **inbox._asdict(), id=f"{copy:016}")
        return Copy(Lease(copy, int(token)), 0, records[0]) if token else None

    async def holds(self, leases: Sequence[Lease]) -> set[Lease]:
        positions, _ = await self._run("holds", leases=_columns(leases))
        return _chosen(leases, positions)

    async def check_wake_ups(self) -> None:
        await self._wake_ups.check()

    async def listen(self, notify: Notify) -> None:
        await self._wake_ups.listen(notify)

    async def inboxes(self) -> Sequence[Inbox]:
        inboxes, _ = await self._run("inboxes")
        return [Inbox(*inbox) for inbox in inboxes]

    async def count_messages(self, estimate: bool = False) -> StoreCounts:
        total, after = StoreCounts(), ""
        groups = {inbox: GroupStats(*inbox, 0, 0) for inbox in await self.inboxes()}
        limits: dict[str, Any] = {"bounds": TIME_LEFT_BOUNDS_MS, "unattended_ms": UNATTENDED_MS}
        while counts := (await self._run("count_topic", after=after, **limits))[0]:
            topic = counts["topic"]
            bands = zip(TIME_LEFT_BOUNDS_MS, counts["waiting"], strict=True)
            total.waiting += [(topic, bound, count) for bound, count in bands]
            total.parked[topic] = counts["parked"]
            for group, (ready, dead, unattended) in counts["groups"].items():
                groups[Inbox(group, topic)] = GroupStats(group, topic, ready, dead, 0 if unattended else None)
            after = f"{topic}/~"  # Past every group's name.
        total.groups = list(groups.values())
        return total

    async def dead_letters(
        self, inbox: Inbox, after: tuple[int, int], until_ms: int
    ) -> Sequence[tuple[int, Copy]]:
        letters, records = await self._run(
            "dead_letters",
            **inbox._asdict(),
            after_ms=after[0],
            after_id=f"{after[1]:016}",
            until_ms=until_ms,
        )
        return [
            (died_ms, Copy(Lease(int(id), int(token)), 0, record))
            for (died_ms, id, token), record in zip(letters, records, strict=True)
        ]

    async def remove_some(self, inbox: Inbox) -> bool:
        gone, _ = await self._run("remove_some", **inbox._asdict(), **self._notices({inbox.topic: 0}))
        return bool(gone)

    async def move_some(self, inbox: Inbox, group: str) -> bool:
        gone, _ = await self._run("move_some", **inbox._asdict(), to=group, **self._notices({inbox.topic: 0}))
        return bool(gone)

    async def now_ms(self) -> int:
        seconds, microseconds = await self._server.call("TIME")
        return int(seconds) * 1000 + int(microseconds) // 1000

    async def diagnose(self) -> Sequence[Finding]:
        return [*await diagnose(self._server), *await self._wake_ups.diagnose()]

    async def close(self) -> None:
        await self._server.close()

    def _notices(self, waits: Mapping[str, int]) -> dict[str, Any]:
        return {"soonest": list(waits.items()), "channel": self._wake_ups.channel, "notice_ms": NOTICE_MS}

    async def _run(
        self, verb: str, *, records: Sequence[bytes] = (), alarms: Iterable[str] = (), **request: object
    ) -> tuple[Any, list[bytes]]:
        keys = [*self._keys, *self._wake_ups.alarm_keys(alarms)]
        request |= {"batch_size": BATCH_SIZE, "batch_bytes": BATCH_BYTES}
        answer, *found = await self._server.evaluate(_SCRIPT, keys, [verb, to_json(request), *records])
        return from_json(answer), found


def _columns(leases: Sequence[Lease]) -> dict[str, list[str]]:
    """As text, since Lua's numbers are too small for these."""
    return {"ids": [str(copy).zfill(16) for copy, _ in leases], "tokens": [str(token) for _, token in leases]}


def _chosen(leases: Sequence[Lease], positions: Iterable[int]) -> set[Lease]:
    return {leases[position - 1] for position in positions}


def _stored(places: Iterable[tuple[int, str]], records: Sequence[bytes]) -> list[Stored]:
    return [Stored(wake_ms, int(id), record) for (wake_ms, id), record in zip(places, records, strict=True)]
