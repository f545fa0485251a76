from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from mqdelay._client.blocking_calls import BlockingCalls, call_through
from mqdelay._client.client import Client, session_of
from mqdelay._client.session import Session
from mqdelay._contract.admin import Finding, GroupPause, GroupStats, KeepsUnroutable, KeptTally, Stats
from mqdelay._model.durations import Duration
from mqdelay._model.errors import InvalidArgument, Unsupported
from mqdelay._model.limits import Key
from mqdelay._model.topic import Topic
from mqdelay._worker.worker import Worker
from mqdelay.admin._doctor import examine
from mqdelay.admin._groups import rename_group, unsubscribe_group
from mqdelay.admin._letters import DeadLetter, Selection, Tally
from mqdelay.admin._pauses import count_with_pauses, list_pauses, pause_group, resume_group
from mqdelay.admin._scope import AnyGroup, AnyTopic, Scope
from mqdelay.admin._waiting import PendingList, list_waiting
from mqdelay.backends.registry import is_broker

P = ParamSpec("P")
T = TypeVar("T")


class Admin:
    """Looks into a client's backend, and repairs it.

    `group` is a name, or a `Worker`, which stands for its group and its topics. None means all. Where a
    backend cannot list its groups, give a worker, or both names.
    """

    def __init__(self, client: Client) -> None:
        if not isinstance(client, Client):
            raise InvalidArgument("Admin takes a Client; for a BlockingClient, use BlockingAdmin")
        self._session = session_of(client)

    @classmethod
    def _on(cls, session: Session) -> Self:
        admin = cls.__new__(cls)
        admin._session = session
        return admin

    @property
    def namespace(self) -> str:
        """The namespace that the client's URL chooses."""
        return self._session.address.namespace

    @property
    def is_broker(self) -> bool:
        """True on RabbitMQ and RocketMQ, which cannot show a waiting message or take one back.

        Their counts include cancelled messages, and they hand dead letters over to show them.
        """
        return is_broker(self._session.address)

    async def stats(self, group: AnyGroup = None, topic: AnyTopic = None, *, estimate: bool = False) -> Stats:
        """Count, and change nothing. `group` and `topic` narrow `Stats.groups` and `Stats.pauses` only.

        PostgreSQL reads every waiting message to count it. With `estimate`, it takes numbers of 10,000 or
        more from a sample, which costs the same however many wait. `Stats.estimated` says if it did.
        """
        return await count_with_pauses(self._session, Scope(group, topic), estimate)

    async def topics(self) -> list[str]:
        """The names of the topics that `waiting` looks at, sorted. Some may have nothing waiting just now.

        On RabbitMQ without `?keys=`, this raises `Unsupported` unless there is a management API.
        """
        return sorted(await self._session.use().schedule.topics())

    async def waiting(
        self,
        topic: AnyTopic | Sequence[str | Topic[Any]] = None,
        *,
        within: Duration | None = None,
        limit: int | None = 100,
        after: str | None = None,
        progress: Callable[[int], object] | None = None,
    ) -> PendingList:
        """The messages that are not yet due, soonest first. They stay where they are.

        `within` keeps only those that fall due in that long from now. A `limit` of None reads them all into
        memory. Memory, SQL and Redis list every message with its body, and each group's pending retries.
        A broker lists only the messages that have a key, with no bodies, and the list's `note` says so.

        `topic` may be a list of topics. For the next page, pass a list's `next` as `after`. Pages are
        found by time, so messages that come and go meanwhile do not shift the others.

        On RabbitMQ without `?keys=`, a client's first look at a topic reads all of its key records, however
        long that takes. `progress` is called now and then with the number of records read since the last
        call. Leaving `topic` out there needs the management API.
        """
        return await list_waiting(self._session, topic, within, limit, after, progress)

    async def dead_letters(
        self,
        group: AnyGroup = None,
        topic: AnyTopic = None,
        *,
        id: str | Iterable[str] | None = None,
        key: Key | Iterable[Key] | None = None,
        prefix: str | None = None,
        where: Callable[[DeadLetter], bool] | None = None,
        limit: int | None = 100,
    ) -> list[DeadLetter]:
        """List dead letters, by group and topic, oldest first. They stay where they are.

        `id` and `key` each take one value or several, and a letter must match both if both are given.
        `prefix` keeps those whose key starts with that text. None of them is indexed, so a search reads the
        group's letters. `where` narrows it further: it is given each letter, and returns whether to take it.
        `limit=None` lists them all.
        """
        return await Selection(self._session, Scope(group, topic), id, key, limit, where, prefix).read()

    async def scan_dead_letters(
        self,
        each: Callable[[DeadLetter], object],
        group: AnyGroup = None,
        topic: AnyTopic = None,
        *,
        id: str | Iterable[str] | None = None,
        key: Key | Iterable[Key] | None = None,
        prefix: str | None = None,
        limit: int | None = None,
    ) -> None:
        """Call `each` with every dead letter, up to `limit`, where a list of them might not fit in memory.

        They stay where they are. Keep `each` quick, since on a broker other readers wait their turn.
        """
        selection = Selection(self._session, Scope(group, topic), id, key, limit, prefix=prefix)
        await selection.process("list", each)

    async def replay(
        self,
        group: AnyGroup = None,
        topic: AnyTopic = None,
        *,
        id: str | Iterable[str] | None = None,
        key: Key | Iterable[Key] | None = None,
        prefix: str | None = None,
        where: Callable[[DeadLetter], bool] | None = None,
        limit: int | None = None,
        dry_run: bool = False,
        progress: Callable[[DeadLetter], object] | None = None,
    ) -> Tally:
        """Give dead letters back to the group that failed, due now, at attempt 1.

        `id`, `key`, `prefix`, `where` and `limit` choose them as in `dead_letters`; with none, all are
        replayed. Each is stored again before it is deleted, so an interruption loses none. `progress` is
        called with each. With `dry_run`, they are only counted. A `withdrawn` letter is left as it is.
        """
        selection = Selection(self._session, Scope(group, topic), id, key, limit, where, prefix)
        return await selection.process("replay", progress, dry_run)

    async def drop(
        self,
        group: AnyGroup = None,
        topic: AnyTopic = None,
        *,
        id: str | Iterable[str] | None = None,
        key: Key | Iterable[Key] | None = None,
        prefix: str | None = None,
        where: Callable[[DeadLetter], bool] | None = None,
        limit: int | None = None,
        dry_run: bool = False,
        progress: Callable[[DeadLetter], object] | None = None,
    ) -> Tally:
        """Delete dead letters for good. The arguments are those of `replay`."""
        selection = Selection(self._session, Scope(group, topic), id, key, limit, where, prefix)
        return await selection.process("drop", progress, dry_run)

    async def pause(
        self, group: str | Worker, topic: AnyTopic = None, *, duration: Duration | None = None
    ) -> GroupPause:
        """Keep a group from starting messages, of one topic or of all, for `duration` or until `resume`.

        It takes hold within 5 seconds, and outlasts restarts. Running handlers finish, and publishing goes
        on. It replaces an earlier pause of the same group and topic. A `Worker` stands for its whole group.
        """
        return await pause_group(self._session, group, topic, duration)

    async def resume(self, group: str | Worker, topic: AnyTopic = None) -> list[GroupPause]:
        """End the pauses and throttles of one topic, or all of a group's. Returns those that it ended.

        If the whole group is paused and you name a topic, its other topics each stay paused.
        """
        return await resume_group(self._session, group, topic)

    async def pauses(self, group: AnyGroup = None, topic: AnyTopic = None) -> list[GroupPause]:
        """The pauses and throttles in force. The pause of a whole group is listed for any topic."""
        scope = Scope(group, topic)
        inboxes = [] if scope.group else await self._session.use().admin.inboxes()
        return await list_pauses(self._session, scope, [inbox.group for inbox in inboxes if inbox in scope])

    async def unsubscribe(
        self, group: str | Worker, topic: AnyTopic = None, *, dry_run: bool = False
    ) -> list[GroupStats]:
        """Retire a group, discarding its backlog, retries, dead letters and pauses. Returns what it had."""
        return await unsubscribe_group(self._session, group, topic, dry_run)

    async def rename(
        self, group: str | Worker, to: str | Worker, topic: AnyTopic = None, *, dry_run: bool = False
    ) -> list[GroupStats]:
        """Move a group's backlog, pending retries and dead letters to its new name. Returns what it had.

        Stop the workers of `group` first, and start those of `to` afterwards. If `to` is already
        subscribed, the groups are merged, and a message that both were given runs twice. `topic` moves
        only that topic; if `to` is a `Worker`, only its topics move. With `dry_run`, nothing changes.

        What was paused stays paused.

        Periodic jobs stay behind, since the new group starts its own: `unsubscribe` the old name to end them.
        An interruption loses nothing: call it again to finish. RocketMQ raises `Unsupported`.
        """
        return await rename_group(self._session, group, to, topic, dry_run)

    async def release_kept(self, exchange: str, *, keys: str = "*") -> KeptTally:
        """RabbitMQ: deliver the messages kept for an exchange of yours, if a queue now takes them.

        The rest are set aside, where they hold nothing up and wait for the next release. `keys` is a
        shell-style pattern for their routing keys, such as `shop.*.idle`. This sets a policy on the exchange
        for a few seconds, so it needs the management API and the `policymaker` tag: see `KeptTally.note`.
        """
        return await self._settle_kept(exchange, keys, discard=False)

    async def discard_kept(self, exchange: str, *, keys: str = "*") -> KeptTally:
        """RabbitMQ: delete the messages kept for an exchange of yours, for good.

        Routable messages that they were holding up are delivered. The arguments and the rights that it
        needs are those of `release_kept`.
        """
        return await self._settle_kept(exchange, keys, discard=True)

    async def _settle_kept(self, exchange: str, keys: str, *, discard: bool) -> KeptTally:
        if not isinstance(exchange, str) or not isinstance(keys, str):
            raise InvalidArgument("give the exchange's name, and keys= as text such as 'shop.*.idle'")
        admin = self._session.use().admin
        if not isinstance(admin, KeepsUnroutable):
            raise Unsupported("only RabbitMQ delivers to exchanges of yours, so nothing is kept here")
        return await admin.settle_kept(exchange, keys, discard=discard)

    async def doctor(self, group: AnyGroup = None, topic: AnyTopic = None) -> list[Finding]:
        """Check the server, the topology and the backlogs, and send a delayed canary.

        Trouble, an unreachable server included, is returned as findings, each with its fix.
        """
        return await examine(self._session, Scope(group, topic))


def _blocking(
    method: Callable[Concatenate[Admin, P], Awaitable[T]],
) -> Callable[Concatenate["BlockingAdmin", P], T]:
    @wraps(method)
    def call(self: "BlockingAdmin", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return call_through(self._client, lambda session: method(Admin._on(session), *args, **kwargs))

    return call


class BlockingAdmin:
    """`Admin` for plain code, on a `BlockingClient` or on `client.blocking`."""

    def __init__(self, client: BlockingCalls) -> None:
        if not isinstance(client, BlockingCalls):
            raise InvalidArgument("BlockingAdmin takes a BlockingClient; for a Client, use Admin")
        self._client = client

    stats = _blocking(Admin.stats)
    topics = _blocking(Admin.topics)
    waiting = _blocking(Admin.waiting)
    dead_letters = _blocking(Admin.dead_letters)
    scan_dead_letters = _blocking(Admin.scan_dead_letters)
    replay = _blocking(Admin.replay)
    drop = _blocking(Admin.drop)
    pause = _blocking(Admin.pause)
    resume = _blocking(Admin.resume)
    pauses = _blocking(Admin.pauses)
    unsubscribe = _blocking(Admin.unsubscribe)
    rename = _blocking(Admin.rename)
    release_kept = _blocking(Admin.release_kept)
    discard_kept = _blocking(Admin.discard_kept)
    doctor = _blocking(Admin.doctor)
