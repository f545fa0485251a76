"""Celery with a new connection for every task, and its countdowns waiting in mqdelay's ladder."""

from benchmarks.contenders.celery_unpooled import app, sender
from mqdelay.integrations.celery import install

__all__ = ["app", "sender"]

install(app)
