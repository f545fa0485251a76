"""Choosing the connection of a SQLAlchemy session, which may span several databases."""

from itertools import chain, islice
from typing import Any

from mqdelay._model.errors import InvalidArgument

_OBJECTS_TO_ASK_ABOUT = 100


def connection_of(session: Any, beside: object) -> Any:
    from sqlalchemy import Table, inspect

    if isinstance(beside, Table):
        return session.connection(bind_arguments={"clause": beside})
    if beside is not None:
        if (mapper := getattr(inspect(beside, raiseerr=False), "mapper", None)) is None:
            raise InvalidArgument(f"beside= takes a model, one of its objects or a Table, not {beside!r}")
        return session.connection(bind_arguments={"mapper": mapper})
    binds = {bind.engine: bind for bind in _binds_of(session) if bind is not None}
    if len(binds) > 1:
        raise InvalidArgument(
            "this session uses several databases, and a message is safe only in the one that your own change "
            "goes to: name a model of that one, as in Outbox(session, beside=Order)"
        )
    return session.connection(bind_arguments={"bind": next(iter(binds.values()), None)})


def _binds_of(session: Any) -> list[Any]:
    from sqlalchemy import inspect
    from sqlalchemy.exc import UnboundExecutionError
    from sqlalchemy.orm import Session

    if type(session).get_bind is Session.get_bind:
        # Private before SQLAlchemy 2.1.
        by_model = session.binds if hasattr(session, "binds") else session._Session__binds
        return [*by_model.values(), session.bind]
    # It chooses for itself, as Flask-SQLAlchemy's does. So all that can be done is to ask it.
    models = set(map(type, islice(chain(session.new, session.identity_map.values()), _OBJECTS_TO_ASK_ABOUT)))
    binds = [session.get_bind(mapper=inspect(model)) for model in models]
    try:
        return [*binds, session.get_bind()]
    except UnboundExecutionError:
        return binds
