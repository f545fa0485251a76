"""`amqp[s]://`: RabbitMQ."""

from mqdelay.backends.address import Address
from mqdelay.backends.rabbitmq.backend import RabbitBackend
from mqdelay.backends.seam import Backend, Settings


def open_backend(address: Address, settings: Settings) -> Backend:
    return RabbitBackend(address, settings)
