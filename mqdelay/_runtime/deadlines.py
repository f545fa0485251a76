"""Deadlines: for one call, and for many publishes in progress on one timer."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from mqdelay._model.errors import ConfigurationError, NotSent, OutcomeUnknown, PublishError, Unavailable

_CLOSED = "the client was closed"


@dataclass(slots=True, eq=False)
class Ticket:
    """One publish in progress. Once `future` is done, the message must not be sent."""

    id: str
    future: asyncio.Future[None]
    expires: float
    failure: type[PublishError] = NotSent
    """What giving up now would mean. Set it to `OutcomeUnknown` before any byte can leave."""

    def succeed(self) -> None:
        if not self.future.done():
            self.future.set_result(None)

    def fail(self, reason: str) -> None:
        if not self.future.done():
            self.future.set_exception(self.failure(self.id, reason))

    def fail_for_set_up(self, error: ConfigurationError) -> None:
        """A wrong set-up is raised as it is, unless an earlier try may have stored the message."""
        if self.failure is OutcomeUnknown:
            self.fail(str(error))
        elif not self.future.done():
            self.future.set_exception(ConfigurationError(str(error)))


class Deadlines:
    """Fails each ticket that is still open after `timeout` seconds, with the reason that `explain` gives."""

    def __init__(self, timeout: float, explain: Callable[[], str]) -> None:
        self._timeout = timeout
        self._explain = explain
        self._tickets: deque[Ticket] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False

    def issue(self, id: str) -> Ticket:
        loop = asyncio.get_running_loop()
        while self._tickets and self._tickets[0].future.done():
            self._tickets.popleft()
        ticket = Ticket(id, loop.create_future(), loop.time() + self._timeout)
        if self._closed:
            ticket.fail(_CLOSED)
            return ticket
        self._tickets.append(ticket)
        if self._timer is None:
            self._timer = loop.call_at(ticket.expires, self._expire)
        return ticket

    def close(self) -> None:
        """Fail every ticket, those still to come included."""
        self._closed = True
        if self._timer:
            self._timer.cancel()
            self._timer = None
        while self._tickets:
            self._tickets.popleft().fail(_CLOSED)

    def _expire(self) -> None:
        loop = asyncio.get_running_loop()
        self._timer = None
        while self._tickets:
            ticket = self._tickets[0]
            if not ticket.future.done():
                if ticket.expires > loop.time():
                    self._timer = loop.call_at(ticket.expires, self._expire)
                    return
                ticket.fail(f"{self._explain()} (gave up after {self._timeout:g}s)")
            self._tickets.popleft()


@asynccontextmanager
async def deadline(seconds: float, server: object) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise Unavailable(f"{server} did not answer within {seconds:g}s") from None


class Timeouts:
    """`asyncio.timeout` for many calls with the same limit. They share one timer, which is far cheaper."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._open: dict[_Timeout, float] = {}
        """In the order in which they expire."""
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> "_Timeout":
        """Use it at once, in a plain `with`."""
        timeout = _Timeout(self._open)
        loop = timeout.task.get_loop()
        self._open[timeout] = expires = loop.time() + self._seconds
        self._timer = self._timer or loop.call_at(expires, self._expire)
        return timeout

    def _expire(self) -> None:
        loop, self._timer = asyncio.get_running_loop(), None
        for timeout, expires in list(self._open.items()):
            if expires > loop.time():
                self._timer = loop.call_at(expires, self._expire)
                return
            del self._open[timeout]
            timeout.task.cancel()


class _Timeout:
    __slots__ = ("_cancelling", "_open", "task")

    def __init__(self, open: dict["_Timeout", float]) -> None:
        task = asyncio.current_task()
        assert task is not None
        self.task, self._open, self._cancelling = task, open, task.cancelling()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        has_expired = self._open.pop(self, None) is None
        if has_expired and self.task.uncancel() <= self._cancelling and kind is asyncio.CancelledError:
            raise TimeoutError from error
