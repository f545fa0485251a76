"""The store, in the SQL that SQLite and PostgreSQL share.

A message with an empty `group_name` has not been copied to its topic's inboxes yet. Workers lock a topic in
shared mode. What has to see all of its copies at once, as a cancel does, locks it alone.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain

from mqdelay._contract.admin import Finding
from mqdelay._model.envelope import Inbox
from mqdelay.backends.leases.store import (
    BATCH_BYTES,
    BATCH_SIZE,
    KEY_PAGE_SIZE,
    Copy,
    Lease,
    NewMessage,
    Notify,
    Reply,
    Request,
    StoreCounts,
    Stored,
    Successor,
    soonest,
    topic_key,
)
from mqdelay.backends.sql.counts import count_messages
from mqdelay.backends.sql.database import Database, Statement
from mqdelay.backends.sql.floors import Floors, Position, Range

_UNCOPIED = "topic = :topic AND group_name = '' AND dead = 0"
# It names no topic, so that only the index of keys can serve it.
_WAITS_UNDER_KEY = "topic_key = :topic_key AND group_name = '' AND wake_ms > @now"
_INBOX = "topic = :topic AND group_name = :group"
_UNCOPIED_FROM_FLOOR = f"{_UNCOPIED} AND (wake_ms, id) >= (:uncopied_ms, :uncopied_id)"
_LIVE_FROM_FLOOR = f"{_INBOX} AND dead = 0 AND (wake_ms, id) >= (:own_ms, :own_id)"


class SqlStore:
    waits_for_disk = True

    def __init__(self, database: Database) -> None:
        self._db = database
        self._messages = database.messages
        self._inboxes = database.inboxes
        self._floors: defaultdict[Inbox, Floors] = defaultdict(Floors)
        self._declared = f"EXISTS (SELECT 1 FROM {self._inboxes} WHERE {_INBOX})"
        # SQLite keeps text as text in any column, and an editor may have saved a record so.
        self._record = f"CAST(record AS {database.bytes_type})"

    async def connect(self) -> None:
        await self._db.connect()

    def clone(self) -> "SqlStore":
        return SqlStore(self._db.clone())

    async def declare_some(self, inboxes: Sequence[Inbox]) -> bool:
        has_inboxes = f"EXISTS (SELECT 1 FROM {self._inboxes} WHERE topic = :topic)"
        has_backlog = f"EXISTS (SELECT 1 FROM {self._messages} WHERE {_UNCOPIED} AND wake_ms <= @now)"
        steps = [
            *self._fan_out(f"{has_inboxes} AND NOT {self._declared}"),
            f"""INSERT INTO {self._inboxes} SELECT :topic, :group, 0
                WHERE NOT ({has_inboxes} AND {has_backlog}) ON CONFLICT DO NOTHING""",
        ]
        values = [{**inbox._asdict(), "limit": BATCH_SIZE} for inbox in inboxes]
        topics = dict.fromkeys((inbox.topic for inbox in inboxes), 0)
        statements = [
            *self._db.lock(topics),
            *self._db.announce(topics),
            *(Statement(step, each) for each in values for step in steps),
            *(Statement(f"SELECT {self._declared}", each) for each in values),
        ]
        results = await self._db.run(statements, "durable")
        return all(declared for [(declared,)] in results[-len(inboxes) :])

    async def restore(self, inboxes: Sequence[Inbox]) -> None:
        add = f"INSERT INTO {self._inboxes} VALUES (:topic, :group, 0) ON CONFLICT DO NOTHING"
        locks = self._db.lock(inbox.topic for inbox in inboxes)
        await self._db.run([*locks, *(Statement(add, inbox._asdict()) for inbox in inboxes)], "durable")

    async def write(
        self,
        withdrawals: Sequence[tuple[str, str]],
        messages: Sequence[NewMessage],
        offers: Sequence[NewMessage] = (),
    ) -> Sequence[bytes | None]:
        statements = self._db.lock([*(topic for topic, _ in withdrawals), *(offer.topic for offer in offers)])
        if withdrawals:
            keys = [topic_key(topic, key) for topic, key in withdrawals]
            chosen = f"topic_key IN ({_repeat('?', keys)})"
            statements += [
                Statement(f"DELETE FROM {self._messages} WHERE {chosen} AND dead = 0", keys),
                Statement(
                    f"UPDATE {self._messages} SET withdrawn = 1, topic_key = NULL WHERE {chosen}", keys
                ),
            ]
        if messages:
            insert = f"""
                INSERT INTO {self._messages} (topic, topic_key, wake_ms, record)
                SELECT column1, column2, @now + column3, column4
                FROM (VALUES {_repeat("(?, ?, ?, ?)", messages)}) AS added"""
            statements += [Statement(insert, list(chain(*messages))), *self._db.announce(soonest(messages))]
        if not offers:
            await self._db.run(statements, "durable" if withdrawals else "append")
            return []
        waits = f"FROM {self._messages} WHERE {_WAITS_UNDER_KEY}"
        steps = [
            f"SELECT {self._record} {waits}",
            f"""INSERT INTO {self._messages} (topic, topic_key, wake_ms, record)
                SELECT :topic, :topic_key, @now + :wait_ms, :record
                WHERE NOT EXISTS (SELECT 1 {waits}) RETURNING id""",
        ]
        statements += self._db.announce(soonest(offers))
        statements += (Statement(step, offer._asdict()) for offer in offers for step in steps)
        results = (await self._db.run(statements, "durable"))[-2 * len(offers) :]
        return [
            None if added else found[0][0] for found, added in zip(results[::2], results[1::2], strict=True)
        ]

    async def find(self, topic: str, key: str) -> Stored | None:
        rows = await self._db.read(
            f"SELECT wake_ms, id, {self._record} FROM {self._messages} WHERE {_WAITS_UNDER_KEY}",
            topic_key=topic_key(topic, key),
        )
        return Stored(*rows[0]) if rows else None

    async def keys_starting(self, start: str, cursor: str | None) -> tuple[Sequence[str], str | None]:
        # In the order of their bytes, the keys that start alike are all in a row.
        past = self._db.by_bytes.format(">=" if cursor is None else ">")
        rows = await self._db.read(
            f"""SELECT topic_key FROM {self._messages} WHERE topic_key {past} :after
                ORDER BY topic_key {self._db.byte_order} LIMIT {KEY_PAGE_SIZE}""",
            after=cursor or start,
        )
        keys = [key for (key,) in rows if key.startswith(start)]
        return keys, keys[-1] if len(keys) == KEY_PAGE_SIZE else None

    async def reschedule(self, copy: int, message: NewMessage) -> bool:
        update = f"""UPDATE {self._messages} SET wake_ms = @now + :wait_ms, record = :record
            WHERE id = :copy AND {_WAITS_UNDER_KEY} RETURNING id"""
        statements = [
            *self._db.lock([message.topic]),
            *self._db.announce(soonest([message])),
            Statement(update, {**message._asdict(), "copy": copy}),
        ]
        return bool((await self._db.run(statements, "durable"))[-1])

    async def topics(self) -> Sequence[str]:
        return await self._db.topics_in(self._messages)

    async def waiting(
        self, topic: str, group: str | None, after: tuple[int, int], until_ms: int, limit: int
    ) -> Sequence[Stored]:
        page = f"""{_INBOX} AND dead = 0 AND lease IS NULL
            AND (wake_ms, id) > (:wake, :id) AND wake_ms <= :until"""
        rows = await self._db.read(
            f"""SELECT wake_ms, id, {self._record} FROM {self._messages}
                WHERE id {self._batch(self._first(page))}""",
            topic=topic,
            group=group or "",
            wake=after[0],
            id=after[1],
            until=until_ms,
            limit=limit,
        )
        return sorted(Stored(*row) for row in rows)

    async def exchange(self, request: Request) -> Reply:
        statements = [
            *self._db.lock([request.inbox.topic], shared=True),
            *self._db.announce(request.soonest()),
        ]
        if request.acks:
            statements.append(Statement(f"DELETE FROM {self._messages} WHERE {self._leased(request.acks)}"))
        if request.successors:
            statements += self._replace(request.successors)
        if request.renewals:
            statements.append(self._renew(request.renewals, request.lease_ms))
        renewal = len(statements) - 1
        if request.claims or request.renewals:
            statements.append(
                Statement(f"SELECT group_name FROM {self._inboxes} WHERE topic = ?", [request.inbox.topic])
            )
        floors = self._floors[request.inbox]
        if request.claims:
            statements += self._claim(request, looked := floors.next_range())
        # Losing a claim or an ack to a crash only repeats a delivery.
        results = await self._db.run(statements, "durable" if request.successors else "write")

        reply = Reply()
        if request.renewals:
            reply.lost = list(set(request.renewals).difference(results[renewal]))
        if request.claims or request.renewals:
            reply.groups = frozenset(group for (group,) in results[renewal + 1])
        if request.claims:
            claimed, earliest, [(now_ms, took_ms)] = results[-3:]
            reply.claimed = [
                Copy(Lease(id, token), handouts - 1, record)
                for id, token, handouts, record in sorted(claimed)
            ]
            left = {group: Position(*position) for group, *position in earliest}
            is_shared = len(reply.groups or ()) > 1
            old_copy = min((id for id, *_ in claimed), default=0) if is_shared else None
            floors.note_time(looked, took_ms)
            reply.wait_ms = floors.note_left(
                looked, now_ms, left.get(""), left.get(request.inbox.group), old_copy
            )
        return reply

    async def undo_claim(self, request: Request) -> None:
        undo = f"""UPDATE {self._messages} SET wake_ms = @now, lease = NULL, handouts = handouts - 1
            WHERE {_INBOX} AND dead = 0 AND wake_ms > @now AND wake_ms <= @now + :lease_ms
                AND lease - id = :token"""
        # The lock waits for the claim, if the server is still working on it.
        statements = [*self._db.lock([request.inbox.topic]), Statement(undo, _claim_values(request))]
        await self._db.run(statements, "write")

    async def leased_copy(self, inbox: Inbox, copy: int) -> Copy | None:
        rows = await self._db.read(
            f"SELECT group_name, topic, lease, {self._record} FROM {self._messages} WHERE id = :copy",
            copy=copy,
        )
        for group, topic, token, record in rows:
            if (group, topic) == inbox and token is not None:
                return Copy(Lease(copy, token), 0, record)
        return None

    async def holds(self, leases: Sequence[Lease]) -> set[Lease]:
        held = f"{self._leased(leases)} AND withdrawn = 0"
        rows = await self._db.read(f"SELECT id, lease FROM {self._messages} WHERE {held}")
        return {Lease(*row) for row in rows}

    async def check_wake_ups(self) -> None:
        """They need no set-up."""

    async def listen(self, notify: Notify) -> None:
        await self._db.listen(notify)

    async def inboxes(self) -> Sequence[Inbox]:
        self._db.check_exists()
        return [Inbox(*row) for row in await self._db.read(f"SELECT group_name, topic FROM {self._inboxes}")]

    async def count_messages(self, estimate: bool = False) -> StoreCounts:
        return await count_messages(self._db, await self.inboxes(), estimate)

    async def dead_letters(
        self, inbox: Inbox, after: tuple[int, int], until_ms: int
    ) -> Sequence[tuple[int, Copy]]:
        page = f"{_INBOX} AND dead = 1 AND (wake_ms, id) > (:died, :id) AND wake_ms <= :until"
        rows = await self._db.read(
            f"""SELECT wake_ms, id, lease, {self._record} FROM {self._messages}
                WHERE id {self._batch(self._first(page))}""",
            **inbox._asdict(),
            died=after[0],
            id=after[1],
            until=until_ms,
            limit=BATCH_SIZE,
        )
        return [(died_ms, Copy(Lease(id, token), 0, record)) for died_ms, id, token, record in sorted(rows)]

    async def remove_some(self, inbox: Inbox) -> bool:
        some = self._db.among(f"SELECT id FROM {self._messages} WHERE {_INBOX} LIMIT :limit")
        steps = [
            *self._fan_out(self._declared),
            f"DELETE FROM {self._messages} WHERE id {some} AND {self._declared}",
            f"""DELETE FROM {self._inboxes} WHERE {_INBOX}
                AND NOT EXISTS (SELECT 1 FROM {self._messages} WHERE {_INBOX})
                AND NOT EXISTS (SELECT 1 FROM {self._messages} WHERE {_UNCOPIED} AND wake_ms <= @now)""",
            f"SELECT NOT {self._declared}",
        ]
        return await self._change_inbox(inbox, steps)

    async def move_some(self, inbox: Inbox, group: str) -> bool:
        some = self._db.among(f"SELECT id FROM {self._messages} WHERE {_INBOX} LIMIT :limit")
        is_empty = f"NOT EXISTS (SELECT 1 FROM {self._messages} WHERE {_INBOX})"
        steps = [
            f"UPDATE {self._messages} SET group_name = :to WHERE id {some} AND {self._declared}",
            f"""INSERT INTO {self._inboxes} SELECT :topic, :to, 0
                WHERE {self._declared} AND {is_empty} ON CONFLICT DO NOTHING""",
            f"DELETE FROM {self._inboxes} WHERE {_INBOX} AND {is_empty}",
            f"SELECT NOT {self._declared}",
        ]
        return await self._change_inbox(inbox, steps, to=group)

    async def now_ms(self) -> int:
        return int((await self._db.read("SELECT @now"))[0][0])

    async def diagnose(self) -> Sequence[Finding]:
        self._db.check_exists()
        return await self._db.diagnose()

    async def close(self) -> None:
        await self._db.close()

    async def _change_inbox(self, inbox: Inbox, steps: Sequence[str], **more: str) -> bool:
        """Run the steps with the topic locked, and return the answer of the last one."""
        values = {**inbox._asdict(), "limit": BATCH_SIZE, **more}
        statements = [
            *self._db.lock([inbox.topic]),
            *self._db.announce({inbox.topic: 0}),
            *(Statement(step, values) for step in steps),
        ]
        *_, [(answer,)] = await self._db.run(statements, "durable")
        return bool(answer)

    def _replace(self, successors: Sequence[Successor]) -> list[Statement]:
        """A dead letter keeps its last lease, as the handle to drop or replay it by."""
        statements = []
        if live := [successor.lease for successor in successors if not successor.dead]:
            statements.append(
                Statement(f"DELETE FROM {self._messages} WHERE {self._leased(live)} AND withdrawn = 1")
            )
        leased = self._leased([successor.lease for successor in successors])
        update = f"""
            UPDATE {self._messages} SET wake_ms = @now + column3, dead = column4, record = column5,
                handouts = 0, lease = CASE WHEN column4 = 1 THEN lease END
            FROM (VALUES {_repeat("(?, ?, ?, ?, ?)", successors)}) AS successor
            WHERE id = column1 AND lease = column2 AND {leased}"""
        rows = ((*lease, wait_ms, int(dead), record) for lease, wait_ms, dead, record in successors)
        return [*statements, Statement(update, list(chain(*rows)))]

    def _renew(self, leases: Sequence[Lease], lease_ms: int) -> Statement:
        return Statement(
            f"""UPDATE {self._messages} SET wake_ms = @now + ?
                WHERE {self._leased(leases)} AND dead = 0 RETURNING id, lease""",
            [lease_ms],
        )

    def _claim(self, request: Request, within: Range) -> list[Statement]:
        live, uncopied = _LIVE_FROM_FLOOR, _UNCOPIED_FROM_FLOOR
        shared = f"EXISTS (SELECT 1 FROM {self._inboxes} WHERE topic = :topic AND group_name <> :group)"
        # A topic's only group needs no copy, and takes the message itself.
        due = self._batch(self._due(live), self._due(uncopied, f"{self._declared} AND NOT {shared}"))
        steps = [
            *self._fan_out(f"{self._declared} AND {shared}", uncopied),
            f"""UPDATE {self._messages}
                SET group_name = :group, wake_ms = @now + :lease_ms, lease = :token + id,
                    handouts = handouts + 1
                WHERE id {due}
                RETURNING id, lease, handouts, {self._record}""",
            # In one statement, so that what another worker is copying shows in one place or the other.
            f"{self._earliest(uncopied)} UNION ALL {self._earliest(live)}",
            f"SELECT @now, {self._db.ms_since_now}",
        ]
        values = _claim_values(request) | within._asdict()
        return [Statement(step, values) for step in steps]

    def _earliest(self, condition: str) -> str:
        # Not min(): PostgreSQL reads every row for that if its statistics say that there are few.
        return f"""SELECT * FROM (
            SELECT group_name, wake_ms, id FROM {self._messages}
            WHERE {condition} AND wake_ms <= @now + :ahead_ms ORDER BY wake_ms, id LIMIT 1) AS earliest"""

    def _fan_out(self, provided: str, uncopied: str = _UNCOPIED) -> list[str]:
        due = self._batch(self._due(uncopied, provided))
        copy = f"""
            INSERT INTO {self._messages} (topic, group_name, wake_ms, topic_key, record)
            SELECT i.topic, i.group_name, wake_ms, topic_key, record
            FROM moved CROSS JOIN {self._inboxes} AS i
            WHERE i.topic = :topic ORDER BY wake_ms, id"""
        return self._db.move(f"id {due}", copy)

    def _due(self, condition: str, provided: str = "TRUE") -> str:
        # As a part of WHERE, SQLite would read every row that is due to find that `provided` is false.
        limit = f"CASE WHEN {provided} THEN :limit ELSE 0 END"
        return f"{self._first(f'{condition} AND wake_ms <= @now', limit)} {self._db.skip_locked}"

    def _first(self, condition: str, limit: str = ":limit") -> str:
        return f"""SELECT id, wake_ms, length(record) AS size FROM {self._messages}
            WHERE {condition} ORDER BY wake_ms, id LIMIT {limit}"""

    def _batch(self, *queries: str) -> str:
        """Matches the ids of the earliest that `_first` or `_due` find, up to `:limit` and `BATCH_BYTES`."""
        candidates = " UNION ALL ".join(f"SELECT * FROM ({query}) AS found" for query in queries)
        return self._db.among(f"""
            SELECT id FROM (
                SELECT id, sum(size) OVER (ORDER BY wake_ms, id ROWS UNBOUNDED PRECEDING) - size AS ahead
                FROM ({candidates}) AS candidates ORDER BY wake_ms, id LIMIT :limit
            ) AS summed WHERE ahead < {BATCH_BYTES}""")

    def _leased(self, leases: Sequence[Lease]) -> str:
        """No two copies have the same token, so the two lists need no pairing."""
        ids, tokens = (",".join([f"{number:d}" for number in column]) for column in zip(*leases, strict=True))
        return f"id {self._db.one_of(ids)} AND lease {self._db.one_of(tokens)}"


def _claim_values(request: Request) -> dict[str, object]:
    terms = {"limit": request.claims, "lease_ms": request.lease_ms, "token": request.token}
    return {**request.inbox._asdict(), **terms}


def _repeat(placeholder: str, items: Iterable[object]) -> str:
    return ",".join(placeholder for _ in items)
