"""Publish and cancel inside your own database transaction, and forward what was committed."""

from mqdelay.outbox._backlog import Backlog
from mqdelay.outbox._outbox import AsyncOutbox, Outbox
from mqdelay.outbox._relay import Relay

__all__ = ["AsyncOutbox", "Backlog", "Outbox", "Relay"]
