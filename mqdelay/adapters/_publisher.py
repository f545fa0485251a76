"""What both adapters do, written once.

It works on channels of its own on the user's connection. So a refusal never closes the user's channel,
and a publish is confirmed whatever mode that channel is in.
"""

import logging
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache

from mqdelay._model.clock import to_datetime
from mqdelay._model.errors import (
    ConfigurationError,
    InvalidArgument,
    MqdelayError,
    Unavailable,
)
from mqdelay._model.receipt import Receipt
from mqdelay.adapters._arguments import Request, clock, wait_left_ms
from mqdelay.adapters._driver import SILENCE, AmqpMessage, Driver, Progress
from mqdelay.backends.rabbitmq.sending.forwarder_choice import ForwarderChoice
from mqdelay.backends.rabbitmq.sending.refusals import UNEXPLAINED
from mqdelay.backends.rabbitmq.sending.renewals import Renewals
from mqdelay.backends.rabbitmq.topology.forwarder import Forwarder
from mqdelay.backends.rabbitmq.topology.parked import plan_resend
from mqdelay.backends.rabbitmq.topology.pass_through import highest_priority
from mqdelay.backends.rabbitmq.topology.resources import ResourceSet
from mqdelay.backends.rabbitmq.topology.routing import Router
from mqdelay.backends.rabbitmq.topology.strategy import Route
from mqdelay.backends.rabbitmq.transport.connection import (
    ACCESS_REFUSED,
    NOT_FOUND,
    PRECONDITION_FAILED,
    BrokerRefusal,
)
from mqdelay.backends.rabbitmq.transport.declaring import Declarer

_log = logging.getLogger("mqdelay")
_RETRY_PAUSE_SECONDS = 0.1
_SWEEP_EVERY_SECONDS = 5.0
_SWEEP_LIMIT = 200
_TRUST_DECLARATIONS_SECONDS = 60.0


@dataclass
class _Knowledge:
    """What the process has learnt of one broker. Some programs open a connection for every message."""

    declared: set[str] = field(default_factory=set)
    trusted_until: float = 0.0
    next_sweep: dict[Router, float] = field(default_factory=dict)
    choices: dict[tuple[Router, Forwarder], ForwarderChoice] = field(default_factory=dict)
    renewals: dict[Router, Renewals] = field(default_factory=dict)


@lru_cache(maxsize=256)
def _knowledge_of(login: Hashable) -> _Knowledge:
    return _Knowledge()


class AdapterPublisher:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._known = _knowledge_of(driver.login)
        self._declarer = Declarer(driver)
        self._declarer.declared = self._known.declared
        self.highest_priority = highest_priority(driver.broker_version)

    async def publish(self, request: Request, seconds: float) -> Receipt:
        if (request.amqp_message.properties.priority or 0) > self.highest_priority:
            raise InvalidArgument(
                f"a priority over {self.highest_priority} would hold up other delayed messages: "
                "lower it, or upgrade the broker to RabbitMQ 4.3"
            )
        id, progress = str(request.amqp_message.properties.message_id), Progress()
        deadline = time.monotonic() + seconds
        try:
            async with self._driver.turn(seconds):
                wait_ms = wait_left_ms(request.due_ms, request.wait_ms)
                route = request.router.route(await self._choose_forwarder(request, progress), wait_ms)
                await self._send(request.router, route, request.amqp_message, progress)
        except TimeoutError:
            raise progress.failure(id, f"{progress.reason} (gave up after {seconds:g}s)") from None
        except MqdelayError as error:
            if _is_about_the_set_up(error) and not progress.maybe_stored:
                raise ConfigurationError(str(error)) from None
            raise progress.failure(id, str(error)) from None
        if (left := deadline - time.monotonic()) > seconds / 2:  # Otherwise a later call sweeps.
            await self._sweep_if_due(request.router, left)
        return Receipt(id, to_datetime(request.due_ms))

    async def _choose_forwarder(self, request: Request, progress: Progress) -> str:
        key, scope = request.amqp_message.routing_key, (request.router, request.forwarder)
        if (choice := self._known.choices.get(scope)) is None:
            choice = self._known.choices[scope] = ForwarderChoice(request.router.topology, request.forwarder)
        while (to := choice.known(key)) is None:
            try:
                async with self._driver.exclusive():
                    await choice.choose(key, self._driver)
            except Unavailable as error:
                progress.reason = str(error)
                await self._driver.pause(_RETRY_PAUSE_SECONDS)
        return to

    async def _send(
        self, router: Router, route: Route, amqp_message: AmqpMessage, progress: Progress
    ) -> None:
        while True:
            try:
                await self._declare(route.needs)
                await self._renew(router, route)
                if await self._driver.publish(route, amqp_message, progress):
                    return
                # A queue refuses messages for a moment while another client is declaring it.
                progress.refused(UNEXPLAINED)
            except Unavailable as error:
                progress.reason = str(error)
            except BrokerRefusal as refusal:
                progress.refused(str(refusal))
                if refusal.code != NOT_FOUND:
                    raise
                self._declarer.declared.clear()
            await self._driver.pause(_RETRY_PAUSE_SECONDS)

    async def _declare(self, resource_sets: Sequence[ResourceSet]) -> None:
        declared = self._declarer.declared
        if time.monotonic() > self._known.trusted_until:
            self._known.trusted_until = time.monotonic() + _TRUST_DECLARATIONS_SECONDS
            declared.clear()
        if any(resources.name not in declared for resources in resource_sets):
            async with self._driver.exclusive():
                await self._declarer.declare(
                    resources for resources in resource_sets if resources.name not in declared
                )

    async def _renew(self, router: Router, route: Route) -> None:
        if (renewals := self._known.renewals.get(router)) is None:
            renewals = self._known.renewals[router] = Renewals(router.topology)
        if renewals.overdue(route, route.wait_ms):
            async with self._driver.exclusive():
                for resources in renewals.overdue(route, route.wait_ms):
                    await self._driver.renew(renewals, resources)

    async def _sweep_if_due(self, router: Router, seconds: float) -> None:
        """There may be no worker to look after parked messages, and an adapter runs only when called."""
        if time.monotonic() < self._known.next_sweep.get(router, 0):
            return
        self._known.next_sweep[router] = time.monotonic() + _SWEEP_EVERY_SECONDS
        try:
            async with self._driver.turn(seconds):
                await self._sweep(router)
        except (MqdelayError, TimeoutError) as error:
            _log.warning("Cannot look after parked messages: %s", str(error) or SILENCE)
            self._declarer.declared.clear()
            if isinstance(error, BrokerRefusal) and error.code == ACCESS_REFUSED:
                self._known.next_sweep[router] += 600

    async def _sweep(self, router: Router) -> None:
        channel, parked, redeclared = await self._driver.channel(), router.topology.parked, set[ResourceSet]()
        try:
            depth = (await channel.request("queue_declare", queue=parked, passive=True)).message_count
            for _ in range(min(depth, _SWEEP_LIMIT)):
                if (taken := await channel.get(parked)) is None:
                    return
                tag, amqp_message = taken
                # Other publishers' messages too: left at the head of the queue, they would hide the rest.
                if (resend := plan_resend(router, amqp_message.routing_key, amqp_message.properties)) is None:
                    await channel.reject(tag)
                    continue
                to, due_ms, properties, to_redeclare = resend
                self._declarer.declared -= {
                    resources.name for resources in to_redeclare if resources not in redeclared
                }
                redeclared.update(to_redeclare)
                with suppress(ConfigurationError):  # It returns to the queue with the channel's close.
                    await self._declare(to_redeclare)
                    route = router.route(to, clock.wait_until(due_ms))
                    await self._send(router, route, amqp_message._replace(properties=properties), Progress())
                    await channel.ack(tag)
        finally:
            await channel.release()


def _is_about_the_set_up(error: MqdelayError) -> bool:
    """A failed precondition is about the message: a forged `user_id`, say."""
    if isinstance(error, BrokerRefusal):
        return error.code != PRECONDITION_FAILED
    return isinstance(error, ConfigurationError)


def publisher_of(connection: object, new_driver: Callable[[], Driver]) -> AdapterPublisher:
    """It is kept on the connection, so that it lives exactly as long."""
    state = vars(connection)
    publisher: AdapterPublisher = state.get("_mqdelay") or state.setdefault(
        "_mqdelay", AdapterPublisher(new_driver())
    )
    return publisher
