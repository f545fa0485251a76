"""Dramatiq's `delay` and retries, waiting in RabbitMQ rather than in a worker's memory."""

import math
import time
from copy import copy
from typing import Any

from pika.exceptions import AMQPError

from mqdelay._model.durations import Duration, to_timeout
from mqdelay._model.errors import ConfigurationError, OutcomeUnknown, PublishError
from mqdelay._model.limits import check_namespace
from mqdelay.adapters._driver import BLOCKED
from mqdelay.adapters.pika import publish_later
from mqdelay.integrations._dramatiq_waiting import find_waiting
from mqdelay.integrations._waits import wait_left

try:
    from dramatiq import ConnectionClosed, Consumer, Message, MessageProxy, QueueJoinTimeout
    from dramatiq.brokers.rabbitmq import MAX_ENQUEUE_ATTEMPTS, RabbitmqBroker
    from dramatiq.common import current_millis, dq_name, q_name
except ModuleNotFoundError as error:
    raise ConfigurationError(
        f"this integration needs {error.name}: install mqdelay with its extra, mqdelay[dramatiq]"
    ) from error

__all__ = ["Broker"]


class Broker(RabbitmqBroker):
    """Dramatiq's `RabbitmqBroker`, except that a delayed message waits in RabbitMQ until it is due.

    Use it in workers too, since it is they that enqueue retries. It takes all of `RabbitmqBroker`'s
    arguments, and two of its own.

    `namespace` begins the names of the queues in which messages wait. Applications can share one.

    `timeout` is how long one try to store a delayed message may take. As in Dramatiq, there are six. During
    a memory or disk alarm there is one, since the broker would store each of them afterwards.

    `join` and `flush` read all the namespace's waiting messages, and raise `Unsupported` if there are over
    10,000. `get_queue_message_counts` does not count a message while it waits.
    """

    def __init__(self, *, namespace: str = "mqdelay", timeout: Duration = "10s", **options: Any) -> None:
        self._seconds = to_timeout(timeout)
        self._namespace, self._timeout = check_namespace(namespace), timeout
        super().__init__(**options)
        self._delaying = RabbitmqBroker(middleware=[])  # Only for its connections.

    @property
    def confirm_delivery(self) -> bool:
        """As given, but always true on a worker's thread that moves due messages to their actor's queue."""
        return self._confirm_delivery or getattr(self.state, "moves_due_messages", False)

    @confirm_delivery.setter
    def confirm_delivery(self, value: bool) -> None:
        self._confirm_delivery = value

    def consume(self, queue_name: str, prefetch: int = 1, timeout: int = 5000) -> Consumer:
        """Dramatiq's workers call it, on a thread for each queue."""
        # That thread acks a due message once it has published it again. Unconfirmed, it could be lost.
        self.state.moves_due_messages = queue_name == dq_name(queue_name)
        return super().consume(queue_name, prefetch, timeout)

    def enqueue(self, message: Message[Any], *, delay: int | None = None) -> Message[Any]:
        """Send `message`, after `delay` milliseconds if that is given.

        A delayed message is always confirmed, whatever `confirm_delivery` says. If it cannot be stored,
        this raises Dramatiq's `ConnectionClosed`. A delay of over 999 days raises `InvalidArgument`.
        A retry that cannot be stored goes to Dramatiq's dead-letter queue.
        """
        if delay is None or delay <= 0:
            return super().enqueue(message, delay=delay)
        # It arrives as Dramatiq would have sent it, only later. So a worker holds it if it is early,
        # and moves it to the actor's queue with its `broker_priority`, which the ladder cannot carry.
        delayed = message.copy(
            queue_name=dq_name(message.queue_name), options={"eta": current_millis() + delay}
        )
        self.declare_queue(message.queue_name)
        self.emit_before("enqueue", delayed, delay)
        try:
            self._store(delayed, delay)
        except Exception:
            if isinstance(message, MessageProxy):  # A retry. Dramatiq would log the error and ack it.
                message.fail()
            raise
        self.emit_after("enqueue", delayed, delay)
        return delayed

    def join(
        self, queue_name: str, min_successes: int = 10, idle_time: int = 100, *, timeout: int | None = None
    ) -> None:
        """Wait until the queue is empty, and none of its delayed messages is left. It is meant for tests."""
        deadline = time.monotonic() + (timeout / 1000 if timeout else math.inf)
        while (left := deadline - time.monotonic()) > 0:
            super().join(queue_name, min_successes, idle_time, timeout=timeout and math.ceil(left * 1000))
            waiting = find_waiting(self.connection, self._namespace, [dq_name(queue_name)])
            if not (waiting or any(self.get_queue_message_counts(queue_name)[:2])):
                return
        raise QueueJoinTimeout(queue_name)  # type: ignore[no-untyped-call]

    def flush(self, queue_name: str) -> None:
        """Drop all the queue's messages, with those that are delayed."""
        self._flush([queue_name])

    def flush_all(self) -> None:
        """Drop all the messages of all declared queues, with those that are delayed."""
        self._flush(list(self.queues))

    def close(self) -> None:
        """Close all connections."""
        self._delaying.close()
        super().close()

    def _flush(self, queue_names: list[str]) -> None:
        delay_queues = {*map(dq_name, queue_names)}
        for _ in range(2):  # The second look finds what was between two rungs during the first.
            find_waiting(self.connection, self._namespace, delay_queues, drop=True)
        for name in queue_names:
            super().flush(name)

    def _delaying_channel(self) -> Any:
        """On a connection that gives up on an alarm. If Dramatiq's own did, it would send six copies."""
        hosts = [*map(copy, self.parameters if isinstance(self.parameters, list) else [self.parameters])]
        for host in hosts:
            host.blocked_connection_timeout = host.blocked_connection_timeout or self._seconds
        self._delaying.parameters = hosts
        return self._delaying.channel

    def _store(self, message: Message[Any], delay_ms: int) -> None:
        queue, body, due = message.queue_name, message.encode(), math.ceil(message.options["eta"])
        for attempt in range(1, MAX_ENQUEUE_ATTEMPTS + 1):
            try:
                self.declare_queue(q_name(queue), ensure=True)
                publish_later(
                    self._delaying_channel(),
                    "",
                    queue,
                    body,
                    delay=wait_left(due, delay_ms),
                    namespace=self._namespace,
                    timeout=self._timeout,
                )
                return
            except (PublishError, AMQPError) as error:
                del self._delaying.connection  # An idle one misses its heartbeats, so this is routine.
                is_in_alarm = isinstance(error, OutcomeUnknown) and error.reason == BLOCKED
                if is_in_alarm or attempt == MAX_ENQUEUE_ATTEMPTS:
                    raise ConnectionClosed(error) from error  # type: ignore[no-untyped-call]
