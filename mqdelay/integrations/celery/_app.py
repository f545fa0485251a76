"""Where a Celery app is made to hand its delayed tasks to our producer."""

from copy import copy
from functools import cache
from typing import Any, cast

from celery import Celery

from mqdelay.integrations.celery._producer import DelayingProducer, Options, future_eta

# Carries `countdown` and `eta` past Celery's routing. Where it sees them and the app has a quorum queue,
# it sends the task to delay queues of its own, and we would never learn the task's real destination.
_TIMING = "mqdelay_timing"
_CELERYS_DELAY_EXCHANGE = "celery_delayed_27"


class _DelayingApp(Celery):  # type: ignore[misc]
    """Goes between the app's own class and `Celery`, so that an override sees the arguments as given."""

    _mqdelay_options: Options

    def send_task(
        self,
        name: str,
        args: Any = None,
        kwargs: Any = None,
        countdown: Any = None,
        eta: Any = None,
        *rest: Any,
        **options: Any,
    ) -> Any:
        options[_TIMING] = countdown, eta
        return super().send_task(name, args, kwargs, None, None, *rest, **options)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """A child that is spawned, not forked, gets a pickled app, which Celery builds anew."""
        build, arguments = cast(Any, self.__reduce__())[:2]
        own_class = type(self).__bases__[0]
        arguments = tuple(own_class if argument is type(self) else argument for argument in arguments)
        return _rebuild, (build, arguments, self._mqdelay_options)


def _rebuild(build: Any, arguments: tuple[Any, ...], options: Options) -> Celery:
    divert(app := build(*arguments), options)
    return app


@cache
def _delaying(own_class: type) -> type:
    if own_class is Celery:
        return _DelayingApp
    return type(own_class.__name__, (own_class, _DelayingApp), {"__module__": own_class.__module__})


def divert(app: Celery, options: Options) -> None:
    app._mqdelay_options = options
    if not isinstance(app, _DelayingApp):
        app.__class__ = _delaying(app.__class__)
        _divert_messages(app)


def _divert_messages(app: _DelayingApp) -> None:
    amqp = app.amqp

    @cache
    def undiverted() -> Any:
        """Made on first use, since Celery's two functions read the configuration as they are built."""
        _ = amqp.queues  # So that the copy shares them.
        original = copy(amqp)
        del original.create_task_message, original.send_task_message
        return original

    def create_task_message(*arguments: Any, **options: Any) -> Any:
        if timing := options.pop(_TIMING, None):
            arguments = (*arguments[:4], *timing, *arguments[6:])  # As for `send_task`, after the task's id.
        return undiverted().create_task_message(*arguments, **options)

    def send_task_message(producer: Any, name: str, message: Any, *rest: Any, **options: Any) -> Any:
        # An override that calls `Celery.send_task` by name skips ours, and Celery may have delayed the task.
        countdown, _ = options.pop(_TIMING, (None, None))
        if (
            future_eta(message)
            and getattr(options.get("exchange"), "name", None) != _CELERYS_DELAY_EXCHANGE
            and producer.connection.transport.driver_type != "memory"
        ):
            producer = DelayingProducer(producer, message, countdown, amqp.app._mqdelay_options)
        return undiverted().send_task_message(producer, name, message, *rest, **options)

    amqp.create_task_message = create_task_message
    amqp.send_task_message = send_task_message
