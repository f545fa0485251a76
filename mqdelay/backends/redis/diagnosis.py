"""The server's settings that weaken the promises."""

from mqdelay._contract.admin import Finding
from mqdelay._model.errors import ConfigurationError
from mqdelay.backends.leases.store import Declined
from mqdelay.backends.redis.server import Server

_OLDEST_MAJOR_VERSION = 6
# Hosted servers often hide CONFIG, and a user may lack the right to it.
_HIDDEN = (Declined, ConfigurationError)


async def read_setting(server: Server, name: str) -> str | None:
    await server.connect()
    try:
        found = await server.call("CONFIG", "GET", name)
    except _HIDDEN:
        return None
    return found[1].decode() if found else None


async def diagnose(server: Server) -> list[Finding]:
    fsync = await read_setting(server, "appendfsync")
    try:
        lines = (await server.call("INFO")).decode(errors="replace").splitlines()
    except _HIDDEN:
        fix = (
            "Let this user run INFO. Or check, in the server's configuration or its provider's console, "
            "that it persists every write and that its eviction policy is noeviction"
        )
        return [Finding("unknown", "The server does not show its version and settings", fix)]
    info = dict(line.split(":", 1) for line in lines if ":" in line)
    return [_version(info), _persistence(info, fsync), _eviction(info, is_hosted=fsync is None)]


def _version(info: dict[str, str]) -> Finding:
    if "valkey_version" in info:
        return Finding("ok", f"Valkey {info['valkey_version']}")
    version = info["redis_version"]
    if int(version.partition(".")[0]) < _OLDEST_MAJOR_VERSION:
        return Finding("fault", f"Redis {version} is too old", f"Upgrade to {_OLDEST_MAJOR_VERSION} or later")
    return Finding("ok", f"Redis {version}")


def _persistence(info: dict[str, str], fsync: str | None) -> Finding:
    if "aof_enabled" not in info:
        fix = "Check in its provider's console that it persists every write, or has a replica that takes over"
        return Finding("unknown", "The server does not show whether it persists its data", fix)
    if info["aof_enabled"] != "1" and fsync is None:
        return _hosted_without_persistence(has_replica=info.get("connected_slaves", "0") != "0")
    if info["aof_enabled"] != "1":
        text = "The append-only file is off: a crash loses every message since the last snapshot"
        return Finding("fault", text, "Set appendonly yes")
    if info.get("aof_last_write_status") != "ok":
        return Finding("fault", "The server cannot write its append-only file", "Check its disk")
    if fsync == "no":
        text = "appendfsync is no: a power cut loses whatever the system had not yet written"
        return Finding("warning", text, "Set appendfsync everysec, or always")
    risk = "; a power cut can lose about a second of messages" if fsync == "everysec" else ""
    return Finding("ok", f"The append-only file is on{risk}")


def _hosted_without_persistence(has_replica: bool) -> Finding:
    """Some providers offer no append-only file, so a replica is the best that their users can do."""
    turn_on = "Turn on persistence (appendonly yes) in the provider's console or the server's configuration"
    elsewhere = "keep messages that must survive in PostgreSQL or RabbitMQ"
    if has_replica:
        text = "The append-only file is off, but there is a replica: a failover loses the last messages"
        return Finding("warning", text, f"{turn_on}. If that is not offered, {elsewhere}")
    text = "The append-only file is off, and there is no replica: a crash can lose every message"
    fix = f"{turn_on}. If that is not offered, add a replica with automatic failover, or {elsewhere}"
    return Finding("fault", text, fix)


def _eviction(info: dict[str, str], is_hosted: bool) -> Finding:
    where = ", in the provider's console or the server's configuration" if is_hosted else ""
    policy, fix = info.get("maxmemory_policy", ""), f"Set maxmemory-policy noeviction{where}"
    if not policy:
        return Finding("unknown", "The server does not show its eviction policy", fix)
    if policy.startswith("allkeys"):
        text = f"maxmemory-policy is {policy}: on reaching maxmemory, the server deletes waiting messages"
        return Finding("warning" if info.get("maxmemory") == "0" else "fault", text, fix)
    return Finding("ok", f"maxmemory-policy is {policy}, which never evicts messages")
