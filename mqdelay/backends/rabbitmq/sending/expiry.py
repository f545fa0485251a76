"""What a client adds to `Renewals`: it reads the policies, and refuses a wait that would outlast one.

It also renews a busy route ahead of time, so that no message waits for that.
"""

import asyncio
import logging
import math
import time

from mqdelay._model.durations import format_ms
from mqdelay._model.errors import MqdelayError
from mqdelay._runtime.tasks import cancel_and_wait, excuse, spawn, start_task
from mqdelay.backends.rabbitmq.inspection.counts import rungs
from mqdelay.backends.rabbitmq.inspection.management import Management, NoManagement
from mqdelay.backends.rabbitmq.inspection.policies import Policies, Setting, policy_advice
from mqdelay.backends.rabbitmq.sending.renewals import Renewals, enters_unread_queue
from mqdelay.backends.rabbitmq.topology.resources import ResourceSet, Topology
from mqdelay.backends.rabbitmq.topology.strategy import Route
from mqdelay.backends.rabbitmq.transport.connection import BrokerRefusal
from mqdelay.backends.rabbitmq.transport.connector import Connector

_log = logging.getLogger("mqdelay")

_REFRESH_SECONDS = 10.0
_REFRESH_AFTER_FAILURE_SECONDS = 300.0  # The broker logs each login that it refuses.
_GUESSED_API_SECONDS = 1.0
_LONGEST_WAIT = 0.9  # Of the policy's time.
_RENEW_AHEAD_SECONDS = 0.5
_PRECAUTION_SECONDS = 1.0


class WouldExpire(MqdelayError):
    """A rung would be deleted before the message is due."""

    def __init__(self, reason: str, longest_ms: int) -> None:
        super().__init__(reason)
        self.longest_ms = longest_ms


class RungExpiry:
    """Where the policies cannot be read, renewing is a precaution, and its failure stops no message."""

    def __init__(self, connector: Connector, management: Management, topology: Topology) -> None:
        self._connector = connector
        self._management = management
        self._topology = topology
        self._expires: dict[str, Setting] = {}
        self._unseen: set[str] = set()
        self._renewals = Renewals(topology)
        self._renewing: dict[str, asyncio.Task[None]] = {}
        self._refresh_at = self._stale_at = -math.inf if management.api_endpoints else math.inf
        self._refreshing: asyncio.Task[None] | None = None

    def is_safe(self, route: Route, wait_ms: int) -> bool:
        """False if `secure` must be called first."""
        if not enters_unread_queue(route):
            return True
        now = time.monotonic()
        if now > self._stale_at:
            return False
        if now > self._refresh_at:
            self._refresh()  # In the background, so that a busy publisher never waits for it.
        if (self._unseen and self._has_unseen(route)) or (self._expires and self._objection(route, wait_ms)):
            return False
        if not (soon := self._renewals.overdue(route, wait_ms, _RENEW_AHEAD_SECONDS)):
            return True
        if self._renewals.overdue(route, wait_ms):
            return False
        for resources in soon:
            self._start_renewing(resources)
        return True

    async def secure(self, route: Route, wait_ms: int) -> None:
        """Make the route's queues, which must be declared, outlast the wait. Or raise `WouldExpire`."""
        if time.monotonic() > self._stale_at or self._has_unseen(route):
            await self._wait_for_policies(route)
        if objection := self._objection(route, wait_ms):
            raise objection
        renewing = {one.name: self._start_renewing(one) for one in self._renewals.overdue(route, wait_ms)}
        if renewing:
            await asyncio.wait(renewing.values(), timeout=None if self._expires else _PRECAUTION_SECONDS)
        for name, task in renewing.items():
            if name in self._expires:
                await task
            elif not task.done() or task.exception():
                self._renewals.pause(name)

    async def close(self) -> None:
        await cancel_and_wait(self._refreshing, *self._renewing.values())

    def _has_unseen(self, route: Route) -> bool:
        return any(resources.name in self._unseen for resources in route.needs)

    def _objection(self, route: Route, wait_ms: int) -> WouldExpire | None:
        for setting in filter(None, (self._expires.get(resources.name) for resources in route.needs)):
            if wait_ms > (longest_ms := int(setting.value * _LONGEST_WAIT)):
                return self._refusal(
                    setting, f"the longest safe delay is {format_ms(longest_ms)}", longest_ms
                )
            if setting.target.name in self._renewals.forbidden:
                return self._refusal(setting, "this user may not read from it to renew it", 0)
        return None

    def _start_renewing(self, resources: ResourceSet) -> asyncio.Task[None]:
        task = self._renewing.get(resources.name)
        if task is None or task.done():
            task = self._renewing[resources.name] = start_task(self._renew(resources), "mqdelay renewal")
            excuse(task)  # `secure` tries again.
        return task

    async def _renew(self, resources: ResourceSet) -> None:
        try:
            await self._renewals.renew(resources, self._connector)
        except BrokerRefusal as refusal:
            if "no queue" not in str(refusal):
                raise
            self._connector.forget_declarations()  # It has expired since it was declared.

    def _refusal(self, setting: Setting, why: str, longest_ms: int) -> WouldExpire:
        return WouldExpire(
            f"{setting} on {setting.target.name}, so the broker could delete that queue with the message "
            f"in it: {why}. {policy_advice(self._topology.namespace)}",
            longest_ms,
        )

    async def _wait_for_policies(self, route: Route) -> None:
        seconds = self._connector.silence_timeout
        if not self._management.is_named:  # A firewall may be dropping what is sent to the usual port.
            seconds = min(seconds, _GUESSED_API_SECONDS)
        if self._refreshing and self._has_unseen(route):  # It may have begun before the rung was declared.
            await cancel_and_wait(self._refreshing)
        answered, _ = await asyncio.wait([self._refresh()], timeout=seconds)
        if not answered:
            self._stale_at = math.inf
        self._unseen.difference_update(resources.name for resources in route.needs)

    def _refresh(self) -> asyncio.Task[None]:
        if self._refreshing is None or self._refreshing.done():
            self._refreshing = spawn(self._read_policies(), "policies")
        return self._refreshing

    async def _read_policies(self) -> None:
        self._refresh_at = time.monotonic() + _REFRESH_SECONDS
        try:
            policies = await Policies.fetch(self._management, rungs(self._topology))
        except NoManagement as reason:
            level = logging.WARNING if self._management.is_named else logging.DEBUG
            _log.log(level, "Cannot look for a policy that would delete waiting messages: %s", reason)
            self._refresh_at, self._stale_at = time.monotonic() + _REFRESH_AFTER_FAILURE_SECONDS, math.inf
            if not self._expires:  # One may come while we cannot look.
                self._renewals.expires_ms = None
            return
        # Where both kinds of policy set it, the lower value holds.
        found = sorted((s for s in policies.settings if s.key == "expires"), key=lambda s: -s.value)
        self._expires, self._unseen = {s.target.name: s for s in found}, set(policies.unseen)
        self._renewals.expires_ms = {name: setting.value for name, setting in self._expires.items()}
        if self._expires:
            self._renewals.forbidden.clear()  # A refusal tells the user to grant the permission.
        self._stale_at = time.monotonic() + 2 * _REFRESH_SECONDS
