import logging
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import partial

from mqdelay._client import capture
from mqdelay._client.client import Client, session_of
from mqdelay._contract.address import PasswordSource
from mqdelay._contract.admin import Finding
from mqdelay._contract.urls import Url
from mqdelay._model.durations import Duration, to_timeout
from mqdelay._model.errors import InvalidArgument, MqdelayError
from mqdelay._runtime.tasks import see_through
from mqdelay.outbox._backlog import Backlog
from mqdelay.outbox._doctor import examine
from mqdelay.outbox._flow import Flow
from mqdelay.outbox._sources import open_source

_log = logging.getLogger("mqdelay")


class Relay:
    """Forwards the outbox at a `postgresql://`, `mysql://` or `sqlite://` URL. Any number may run at once.

    `timeout` is the deadline of each call to that database. `password` is as for `Client`.
    """

    def __init__(
        self, url: Url, *, password: PasswordSource | None = None, timeout: Duration = "10s"
    ) -> None:
        self._open_source = partial(open_source, url, to_timeout(timeout), password)
        self._address = self._open_source().address
        self._flows: set[Flow] = set()

    def __repr__(self) -> str:
        return f"<Relay {self._address}>"

    @property
    def healthy(self) -> bool:
        """Whether it is running, and neither side failed when last tried."""
        return bool(self._flows or capture.active) and all(flow.healthy for flow in self._flows)

    async def backlog(self) -> Backlog:
        """Count the rows that wait, whether or not this relay is running. It changes nothing."""
        if capture.active:
            return Backlog()
        # On a connection of its own, so that counting does not hold up the sending.
        async with aclosing(self._open_source()) as source:
            try:
                return await source.backlog()
            except MqdelayError:
                return Backlog()

    async def doctor(self) -> list[Finding]:
        """Look for rows that cannot be sent, and for rows that no relay takes. It changes nothing."""
        async with aclosing(self._open_source()) as source:
            return await examine(source)

    @asynccontextmanager
    async def running(self, client: Client) -> AsyncIterator[None]:
        """Forward to `client` while the block runs, through outages of either side.

        Entering raises only if the set-up is wrong. On exit, what is on its way gets to arrive.
        """
        if not isinstance(client, Client):
            raise InvalidArgument(f"a relay runs on a Client, not on a {type(client).__name__}")
        if capture.active:  # The test is handed each commit, and the database may be production's.
            yield
            return
        session = session_of(client)
        session.use()
        flow = Flow(self._open_source(), session)
        self._flows.add(flow)
        try:
            await flow.start()
            _log.info("Relaying from %s to %s", self._address, session.address)
            yield
        finally:
            self._flows.discard(flow)
            await see_through(flow.stop())
