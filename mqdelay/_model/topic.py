"""Topics, and the bytes that their payloads travel as."""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Generic, TypeAlias, TypeVar, cast, overload

from pydantic_core import ValidationError, from_json, to_json

from mqdelay._model.errors import InvalidArgument
from mqdelay._model.limits import check_body_size, check_name
from mqdelay._model.round_trip import find_change, find_loss

T = TypeVar("T")
Upgrade: TypeAlias = Callable[[Any], Any]

_BINARY = (bytes, bytearray, memoryview)
_FLAT = (*_BINARY, str)


class Topic(Generic[T]):
    """A name, and the type of the payloads that are published under it.

    `name` is 1 to 100 ASCII letters, digits, '.', '_' and '-'. It is matched exactly: there are no
    wildcards. Making a topic does no I/O, so define it once in a module that publishers and workers both
    import.

    `type` is anything that pydantic validates, which travels as JSON, or `bytes`, which travels as it is.
    Publishing refuses a payload that a handler would not get back as it was sent. With no type, a handler
    gets the payload's JSON form, such as a dict for a model, and only what that form loses is refused.

    A message may wait longer than your code stays the same. Give a new field a default, because a waiting
    payload that no longer fits the type becomes a dead letter. For any other change, give `upgrade`. It gets
    the parsed JSON of each stored payload, old or new, and returns the JSON that is validated in its place.
    Publishing never calls it.
    """

    @overload
    def __init__(self, name: str, type: type[T], *, upgrade: Upgrade | None = None) -> None: ...
    @overload
    def __init__(
        self: "Topic[Any]", name: str, type: Any = Any, *, upgrade: Upgrade | None = None
    ) -> None: ...
    def __init__(self, name: str, type: Any = Any, *, upgrade: Upgrade | None = None) -> None:
        self.name = check_name("topic", name)
        if upgrade is not None and (not callable(upgrade) or inspect.iscoroutinefunction(upgrade)):
            raise InvalidArgument("upgrade= takes a plain function, from the stored JSON to today's")
        if upgrade is not None and type is bytes:
            raise InvalidArgument(
                "upgrade= works on JSON, and a topic of bytes has none: convert in the handler"
            )
        self._upgrade = upgrade
        self.type = type
        self.content_type = "application/octet-stream" if type is bytes else "application/json"
        if type not in (bytes, Any):
            # Imported here because it would double the start-up time of the command.
            from pydantic import PydanticUserError, TypeAdapter

            try:
                self._adapter: TypeAdapter[T] = TypeAdapter(type)
            except PydanticUserError as error:
                raise InvalidArgument(f"topic {name!r} cannot carry {type!r}: {error.message}") from error

    def __repr__(self) -> str:
        return f"Topic({self.name!r}, {getattr(self.type, '__name__', self.type)})"

    def encode(self, body: T) -> bytes:
        """The bytes that `body` is stored as. Publishing calls this for you.

        Raises `InvalidArgument` if they would be over 1 MiB, or if they would not give this body back.
        """
        if isinstance(body, _FLAT) and self.type in (bytes, str, Any):
            check_body_size(len(body))  # Before it is copied.
        is_typed = self.type not in (bytes, Any)
        try:
            if is_typed:
                body = self._validate(body)
            data = self._serialize(body)
        except ValueError as error:
            raise self._misfit(error) from error
        check_body_size(len(data))
        # What no worker could read back, such as NaN, is better refused now than found dead later.
        arrived = self._parse(data)
        # Untyped JSON is read as built-in types, whose `==` can be trusted and is much faster.
        try:
            if not is_typed and (isinstance(body, _BINARY) or arrived == body):
                return data
        except (AttributeError, TypeError):  # A model's own `==` may expect its own kind.
            pass
        if change := (find_change(body, arrived) if is_typed else find_loss(body, arrived, self._read_back)):
            raise InvalidArgument(f"the body does not fit topic {self.name!r}: {change}")
        return data

    def decode(self, data: bytes) -> T:
        """The payload that `data` holds, such as the `body` of a dead letter, after any `upgrade`.

        Raises `InvalidArgument` if it does not fit the topic's type, or if `upgrade` fails.
        """
        return self._parse(data if self._upgrade is None else self._upgraded(self._upgrade, data))

    def _upgraded(self, upgrade: Upgrade, data: bytes) -> bytes:
        """As JSON again, since a strict type takes a date as text only from JSON."""
        try:
            stored = from_json(data)
        except ValueError as error:
            raise self._misfit(error) from error
        try:
            upgraded = upgrade(stored)
            if upgraded is None and stored is not None:
                raise ValueError("it returned None: return the payload, even if it is unchanged")
            return to_json(upgraded)
        except Exception as error:
            reason = f"{error.__class__.__name__}: {error}"
            raise InvalidArgument(f"upgrade= of topic {self.name!r} failed with {reason}") from error

    def _parse(self, data: bytes) -> T:
        try:
            if self.type is bytes:
                return cast(T, data)
            if self.type is Any:
                return cast(T, from_json(data, allow_inf_nan=False))
            return self._adapter.validate_json(data)
        except ValueError as error:
            raise self._misfit(error) from error

    def _read_back(self, record: object) -> object:
        topic = _cached(self.name, cast(Any, type(record)))
        return topic.decode(topic._serialize(record))

    def _validate(self, body: T) -> T:
        valid = self._adapter.validate_python(body)
        # Validation may convert, as from a dict to a model. But it also takes one named tuple for another.
        change = None if valid is body else find_change(body, valid)
        if change and hasattr(change.sent, "_fields") and hasattr(change.arrived, "_fields"):
            raise ValueError(change)
        return valid

    def _serialize(self, body: T) -> bytes:
        if self.type not in (bytes, Any):
            return self._adapter.dump_json(body, by_alias=True, round_trip=True, warnings=False)
        if isinstance(body, _BINARY):
            return bytes(body)
        if self.type is bytes:
            raise ValueError(f"it takes bytes, not {type(body).__name__}")
        return to_json(body)

    def _misfit(self, error: ValueError) -> InvalidArgument:
        if isinstance(error, ValidationError):
            # Pydantic's own text quotes the payload, which does not belong in logs.
            reason = "; ".join(
                f"{'.'.join(map(str, fault['loc'])) or 'body'}: {fault['msg']}"
                for fault in error.errors()[:5]
            )
        elif self.type is Any:
            reason = (
                f"it is not JSON, which has no NaN or infinity either ({error}). "
                f"For other data, use Topic({self.name!r}, bytes)"
            )
        else:
            reason = str(error)
        return InvalidArgument(f"the body does not fit topic {self.name!r}: {reason}")


def as_topic(topic: Topic[T] | str) -> Topic[T]:
    if isinstance(topic, Topic):
        return topic
    return _cached(topic if isinstance(topic, str) else check_name("topic", topic))


@lru_cache(maxsize=1024)
def _cached(name: str, type: Any = Any) -> Topic[Any]:
    return Topic(name, type)
