"""The manual's recipe for SQLAlchemy. Django's is in examples/django_billing."""

import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session

from mqdelay.outbox import Outbox


def outbox_in(session: Session) -> Outbox:
    return Outbox(session.connection().connection.driver_connection)


def test_sqlalchemy_commits_and_rolls_back_the_outbox(database):
    engine = create_engine(database.url.replace("postgresql:", "postgresql+psycopg:"))
    database.callback(engine.dispose)

    with pytest.raises(ZeroDivisionError), Session(engine) as session, session.begin():
        outbox_in(session).publish("order", 1)
        session.execute(text("INSERT INTO orders VALUES (1)"))
        raise ZeroDivisionError
    with Session(engine) as session, session.begin():
        receipt = outbox_in(session).publish("order", 2)
        session.execute(text("INSERT INTO orders VALUES (2)"))

    assert database.column("SELECT id FROM orders") == [2]
    assert database.waiting() == [receipt.id]
