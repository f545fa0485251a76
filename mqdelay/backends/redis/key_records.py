"""A broker's key states, in keys that expire."""

from collections.abc import Mapping, Sequence

from pydantic_core import from_json, to_json

from mqdelay._contract.ledger import HORIZON_MS
from mqdelay.backends.ledger.stores import StoredState, Swap
from mqdelay.backends.redis.server import Script, Server

_EXCHANGE, _ADD_PREFIX, _PAGE = Script("key_records"), Script("key_prefix"), Script("key_page")


class RedisKeyRecords:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._meta, self._by_due, self._prefixes = (
            server.prefix + name for name in ("meta", "bydue", "prefixes")
        )

    async def identity(self) -> str:
        return await self._server.identity()

    async def exchange(
        self, names: Sequence[str], swaps: Mapping[str, Swap], after: int, cuts: Sequence[int]
    ) -> StoredState:
        keys = [f"{self._server.prefix}{kind}:{name}" for name in names for kind in ("key", "entry", "holds")]
        items = to_json([(name, *swaps.get(name, ())) for name in names])
        reply = await self._server.evaluate(
            _EXCHANGE, [self._meta, self._by_due, self._prefixes, *keys], [after, items, HORIZON_MS, *cuts]
        )
        answers, prefixes = map(list, from_json(reply))
        by_name = dict(zip(names, answers, strict=True))
        return StoredState(
            by_name,
            {name for name in swaps if by_name[name] is True},
            list(zip(map(int, prefixes[1::2]), prefixes[::2], strict=True)),
        )

    async def add_prefix(self, name: str) -> None:
        await self._server.evaluate(_ADD_PREFIX, [self._meta, self._prefixes], [name, HORIZON_MS])

    async def soonest(
        self, topic: str, after: tuple[int, str], until_ms: int, limit: int
    ) -> Sequence[tuple[int, str]]:
        page = await self._page(f"({topic} {after[0]:014} {after[1]}", f"({topic} {until_ms + 1:014}", limit)
        return [(int(due_ms), key) for _, due_ms, key in page]

    async def topics(self) -> Sequence[str]:
        topics, start = [], "-"
        while page := await self._page(start, "+", 1):
            topics.append(page[0][0])
            start = f"({topics[-1]} ~"
        return topics

    async def close(self) -> None:
        await self._server.close()

    async def _page(self, start: str, end: str, limit: int) -> list[list[str]]:
        places = await self._server.evaluate(_PAGE, [self._meta, self._by_due], [start, end, limit])
        return [place.split(" ", 2) for place in from_json(places)]
