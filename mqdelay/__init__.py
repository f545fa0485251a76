"""Deliver this message later, on the broker you already run."""

from mqdelay._client.blocking_client import BlockingClient
from mqdelay._client.client import Client
from mqdelay._model.errors import (
    ConfigurationError,
    InvalidArgument,
    MqdelayError,
    NotSent,
    OutcomeUnknown,
    PublishError,
    PublishManyError,
    Refused,
    Unavailable,
    Unsupported,
)
from mqdelay._model.outgoing import Outgoing
from mqdelay._model.pending import Pending
from mqdelay._model.receipt import Receipt
from mqdelay._model.topic import Topic
from mqdelay._runtime import logs as _logging
from mqdelay._worker.limit import Limit
from mqdelay._worker.message import Message
from mqdelay._worker.retries import Reject, Retry, Snooze, Throttled
from mqdelay._worker.retry_waits import Exponential
from mqdelay._worker.worker import Worker

__all__ = [
    "BlockingClient",
    "Client",
    "ConfigurationError",
    "Exponential",
    "InvalidArgument",
    "Limit",
    "Message",
    "MqdelayError",
    "NotSent",
    "OutcomeUnknown",
    "Outgoing",
    "Pending",
    "PublishError",
    "PublishManyError",
    "Receipt",
    "Refused",
    "Reject",
    "Retry",
    "Snooze",
    "Throttled",
    "Topic",
    "Unavailable",
    "Unsupported",
    "Worker",
]

_logging.keep_enabled()
