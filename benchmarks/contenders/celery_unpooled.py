"""The Celery contender, with a new connection for every task."""

from benchmarks.contenders.celery import app, sender

__all__ = ["app", "sender"]

app.conf.broker_pool_limit = None
