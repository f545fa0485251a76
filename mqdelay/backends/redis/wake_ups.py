"""What wakes a worker besides its own timer: a publisher's notice and, if asked for, a key that expires.

Either can be lost or late, so neither carries a message.
"""

from collections.abc import Iterable

from mqdelay._errors import ConfigurationError
from mqdelay.backends.admin import Finding
from mqdelay.backends.leases.pool import deadline
from mqdelay.backends.leases.store import LONGEST_SLEEP_MS, Notify, pass_on
from mqdelay.backends.redis.diagnosis import read_setting
from mqdelay.backends.redis.server import Connection, Server

_EVENTS_OFF = "?wake=expiry needs the server's expiry events, which are off"
_TURN_EVENTS_ON = "Add Kx to notify-keyspace-events, in redis.conf or with CONFIG SET; or remove ?wake=expiry"


class WakeUps:
    def __init__(self, server: Server, by_expiry: bool) -> None:
        self.channel = f"{server.prefix}wake:{server.database}"  # Databases share their channels.
        self._server = server
        self._by_expiry = by_expiry
        self._alarm = f"{server.prefix}alarm:"

    def alarm_keys(self, topics: Iterable[str]) -> list[str]:
        return [self._alarm + topic for topic in topics] if self._by_expiry else []

    async def check(self) -> None:
        if self._by_expiry and await self._event_kinds() == "":
            raise ConfigurationError(f"{_EVENTS_OFF}. {_TURN_EVENTS_ON}")

    async def diagnose(self) -> list[Finding]:
        if not self._by_expiry:
            return []
        kinds = await self._event_kinds()
        if kinds is None:
            return [
                Finding("unknown", "The server does not say whether expiry events are on", _TURN_EVENTS_ON)
            ]
        return [
            Finding("ok", "Expiry events are on") if kinds else Finding("fault", _EVENTS_OFF, _TURN_EVENTS_ON)
        ]

    async def listen(self, notify: Notify) -> None:
        commands = await self._subscriptions()
        async with deadline(self._server.timeout, self._server.address):
            connection = await self._server.open()
        try:
            for command in commands:
                await self._ask(connection, command, notify)
            notify(None, 0)
            while True:
                while event := await connection.receive(LONGEST_SLEEP_MS / 1000):
                    self._read(event, notify)
                await self._ask(connection, ("PING",), notify)
        finally:
            await connection.close()

    async def _event_kinds(self) -> str | None:
        """K if expiries are announced key by key, E if on one channel. None if the server does not say."""
        flags = await read_setting(self._server, "notify-keyspace-events")
        if flags is None:
            return None
        return "".join(kind for kind in "KE" if kind in flags and ("x" in flags or "A" in flags))

    async def _subscriptions(self) -> list[tuple[str, ...]]:
        commands: list[tuple[str, ...]] = [("SUBSCRIBE", self.channel)]
        if self._by_expiry:
            database = self._server.database
            commands.append(("PSUBSCRIBE", f"__keyspace@{database}__:{self._alarm}*"))
            if "K" not in (await self._event_kinds() or ""):  # This one brings everyone's keys.
                commands.append(("SUBSCRIBE", f"__keyevent@{database}__:expired"))
        return commands

    async def _ask(self, connection: Connection, command: tuple[str, ...], notify: Notify) -> None:
        async with deadline(self._server.timeout, self._server.address):
            await connection.send(*command)
            while (event := await connection.receive())[0].endswith(b"message"):
                self._read(event, notify)

    def _read(self, event: list[bytes], notify: Notify) -> None:
        channel, payload = (part.decode(errors="replace") for part in event[-2:])
        if channel == self.channel:
            pass_on(payload, notify)
            return
        key = channel.partition(":")[2] if payload == "expired" else payload
        if key.startswith(self._alarm):
            notify(key.removeprefix(self._alarm), 0)
