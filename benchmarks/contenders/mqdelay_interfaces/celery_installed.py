"""The Celery contender, with its countdowns waiting in mqdelay's ladder."""

from benchmarks.contenders.celery import app, sender
from mqdelay.integrations.celery import install

__all__ = ["app", "sender"]

install(app)
