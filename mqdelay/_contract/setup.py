"""Creating beforehand what clients and workers need: the contract behind `mqdelay setup` and `bridge`."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

from mqdelay._contract.admin import BridgeStats, Finding
from mqdelay._model.envelope import Inbox
from mqdelay._model.errors import Unsupported

NO_FORWARDING = "--from and --to need an amqp:// URL with neither ?delay=plugin nor ?exchange="


class Forwarding(NamedTuple):
    """Delivery to an exchange of the user's, by an adapter or by a bridge."""

    target: str
    unroutable: str
    """Either "keep" or "drop"."""
    source: str | None = None
    """The exchange that a bridge reads."""


@dataclass(frozen=True, slots=True)
class Plan:
    """What is to be set up."""

    inboxes: Sequence[Inbox] = ()
    topics: Sequence[str] = ()
    """Those that are only published to."""
    forwardings: Sequence[Forwarding] = ()
    limited: Sequence[Inbox] = ()
    """Those of `inboxes` whose handlers have a limit."""


class Setup(Protocol):
    """Both methods raise `Unsupported`, with the way out, for a plan that they cannot serve."""

    def script(self, plan: Plan) -> str:
        """What `apply` would create, as input for the server's own tools. Does no I/O."""

    async def apply(self, plan: Plan) -> Sequence[Finding]:
        """Create it all, and return what the operator should know. Safe to repeat."""


class BridgeCount(NamedTuple):
    event: str
    exchange: str
    messages: int


class Bridging(Protocol):
    """Bridges while its `async with` block runs."""

    @property
    def healthy(self) -> bool: ...

    @property
    def backlogs(self) -> Sequence[BridgeStats]:
        """As they were counted a few seconds ago."""

    def counts(self) -> Iterable[BridgeCount]:
        """What this process has done since it started."""

    async def __aenter__(self) -> object: ...

    async def __aexit__(self, *exc_info: object) -> None: ...


@runtime_checkable
class Bridges(Protocol):
    """A backend that can honour the `x-delay` header of other publishers' messages."""

    def bridge(self, *forwardings: Forwarding) -> Bridging:
        """Checks the arguments at once. A forwarding with no source only delivers."""


@dataclass(frozen=True, slots=True)
class DeclaringSetup:
    """The `Setup` of a backend that needs no more than its own `declare`."""

    declare: Callable[[Sequence[Inbox]], Awaitable[None]]

    def script(self, plan: Plan) -> str:
        refuse_forwarding(plan)
        raise Unsupported("this backend has nothing to print: leave out --print")

    async def apply(self, plan: Plan) -> Sequence[Finding]:
        refuse_forwarding(plan)
        await self.declare(plan.inboxes)
        return []


def refuse_forwarding(plan: Plan) -> None:
    if plan.forwardings:
        raise Unsupported(NO_FORWARDING)
