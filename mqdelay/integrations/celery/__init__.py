"""Celery's `countdown`, `eta` and retries, waiting in RabbitMQ rather than in a worker's memory."""

from mqdelay._model.durations import Duration, to_timeout
from mqdelay._model.errors import ConfigurationError, InvalidArgument
from mqdelay._model.limits import check_namespace

try:
    from celery import Celery
except ModuleNotFoundError as error:
    raise ConfigurationError(
        f"this integration needs {error.name}: install mqdelay with its extra, mqdelay[celery]"
    ) from error

from mqdelay.integrations.celery._app import divert
from mqdelay.integrations.celery._producer import Options

__all__ = ["install"]


def install(app: Celery, *, namespace: str = "mqdelay", timeout: Duration = "10s") -> None:
    """Make every task that `app` sends for a later time wait in RabbitMQ until then.

    Call it once, in the module that creates `app`, so that web processes, workers and beat all get it.
    It reads no configuration and opens no connection, so the app may be configured afterwards. Tasks
    without a `countdown`, and those whose `eta` has passed, are sent as before.

    The broker must be RabbitMQ, through Celery's default library. On any other, sending a delayed task
    raises `ConfigurationError`. The exception is `memory://`, which is left to Celery for your tests.

    `namespace` begins the names of the queues in which tasks wait. Apps can share one.

    `timeout` is how long one try to store a task may take. Celery then tries again as its
    `task_publish_retry_policy` says, and in the end raises its usual `OperationalError`. During a memory
    or disk alarm there is only one try, since the broker would store each of them afterwards.
    """
    if not isinstance(app, Celery):
        raise InvalidArgument(f"install takes your Celery app, not a {type(app).__name__}")
    divert(app, Options(check_namespace(namespace), to_timeout(timeout)))
