"""The URL table. A backend's module is imported only when a URL chooses it."""

from dataclasses import replace
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

from mqdelay._contract.address import Address
from mqdelay._contract.backend import Backend, Settings
from mqdelay._model.clock import Clock
from mqdelay._model.errors import ConfigurationError


class _Entry(NamedTuple):
    module: str
    extra: str | None = None
    """The one that installs its driver."""
    is_broker: bool = False
    """It cannot take a message back, so `?keys=` may name a store for its key records."""
    lacks_controls: bool = False
    """That store keeps its pauses and leads too."""


_RABBITMQ = _Entry("rabbitmq.backend", is_broker=True)
_POSTGRES = _Entry("sql.postgres", "postgres")
_REDIS = _Entry("redis.backend", "redis")
_BACKENDS = {
    "amqp": _RABBITMQ,
    "amqps": _RABBITMQ,
    "memory": _Entry("memory.backend"),
    "postgres": _POSTGRES,
    "postgresql": _POSTGRES,
    "redis": _REDIS,
    "rediss": _REDIS,
    "rocketmq": _Entry("rocketmq.backend", "rocketmq", is_broker=True, lacks_controls=True),
    "sqlite": _Entry("sql.sqlite"),
}


def is_broker(address: Address) -> bool:
    return _BACKENDS[address.scheme].is_broker


def open_backend(address: Address, timeout: float, clock: Clock) -> Backend:
    module, settings = module_for(address), Settings(address.take_namespace(), timeout, clock)
    if is_broker(address):
        settings = _with_store(address, settings)
    elif address.has("keys"):
        raise ConfigurationError(f"{address.scheme}:// keeps its own keys: remove ?keys= from the URL")
    backend: Backend = module.open_backend(address, settings)
    address.refuse_leftovers()
    return backend


def _with_store(address: Address, settings: Settings) -> Settings:
    url = address.take("keys")
    if url is None:
        return settings
    try:
        store = Address(url)
    except ConfigurationError as error:
        raise ConfigurationError(f"in ?keys=, {error}. A URL inside a URL is percent-encoded twice") from None
    module = module_for(store)
    if not hasattr(module, "open_ledger"):
        raise ConfigurationError(f"?keys= takes a redis://, postgresql:// or sqlite:// URL, not {store}")
    own = replace(settings, namespace=store.take_namespace(settings.namespace))
    settings = replace(settings, ledger=module.open_ledger(store, own))
    store.refuse_leftovers()
    if _BACKENDS[address.scheme].lacks_controls:
        settings = replace(settings, controls=module.open_controls(Address(url), own))
    return settings


def module_for(address: Address) -> ModuleType:
    if address.scheme not in _BACKENDS:
        raise ConfigurationError(f"no backend serves {address.scheme}://; use one of {', '.join(_BACKENDS)}")
    module, extra, *_ = _BACKENDS[address.scheme]
    try:
        return import_module(f"{__package__}.{module}")
    except ModuleNotFoundError as error:
        if extra is None:
            raise
        raise ConfigurationError(
            f"{address.scheme}:// needs {error.name}: install mqdelay with its extra, mqdelay[{extra}]"
        ) from error
